"""What the commands that serve other callers share."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from toolcell_cli.output import plain

F = TypeVar("F", bound=Callable[..., Any])

_PEM = click.Path(exists=True, dir_okay=False, path_type=Path)


def listen_options(instead: str) -> Callable[[F], F]:
    listen = click.option("--listen", metavar="HOST:PORT", help=instead)
    certificate = click.option(
        "--certificate", type=_PEM, help="A PEM file, for TLS. Required unless HOST is loopback."
    )
    key = click.option("--key", type=_PEM, help="The certificate's private key.")
    return lambda command: listen(certificate(key(command)))


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def log_warnings() -> None:
    """To stderr. A warning can quote a provider or a caller."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Plain("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
