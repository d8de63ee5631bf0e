"""Option types and groups that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def option_group(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator that adds all the options, in this order."""
    return lambda command: reduce(lambda result, add: add(result), reversed(options), command)


def listen_options(listen_help: str) -> Callable[[F], F]:
    return option_group(
        click.option("--listen", metavar="HOST:PORT", help=listen_help),
        click.option(
            "--certificate",
            type=EXISTING_FILE,
            help="The TLS certificate, as a PEM file. Required unless HOST is loopback.",
        ),
        click.option("--key", type=EXISTING_FILE, help="The certificate's private key."),
    )
