"""The options and logging that `toolcell mcp` and `toolcell agent-server` share."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from toolcell_cli.output import plain

F = TypeVar("F", bound=Callable[..., Any])

_PEM = click.Path(exists=True, dir_okay=False, path_type=Path)


def listen_options(listen_help: str) -> Callable[[F], F]:
    listen = click.option("--listen", metavar="HOST:PORT", help=listen_help)
    certificate = click.option(
        "--certificate",
        type=_PEM,
        help="The TLS certificate, as a PEM file. Required unless HOST is loopback.",
    )
    key = click.option("--key", type=_PEM, help="The certificate's private key.")
    return lambda command: listen(certificate(key(command)))


class _EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def log_warnings() -> None:
    """Logs warnings to stderr, escaped because they can quote a provider or a caller."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
