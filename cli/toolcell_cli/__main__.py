"""Lets `python -m toolcell_cli` run the command."""

from toolcell_cli.main import main

main()
