from toolcell_cli.main import main

main()
