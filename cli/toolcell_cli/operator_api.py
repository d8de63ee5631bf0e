"""Calls the runtime's services with the operator's token."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import click

from toolcell.v1.admin_pb2 import Subject
from toolcell_cli.connection import connect

Stub = TypeVar("Stub")


@contextmanager
def operator_stub(stub: Callable[[Any], Stub], sandboxes: bool = False) -> Iterator[Stub]:
    """Connects to one service. `sandboxes` says whether a temporary runtime must load the tools."""
    with connect(operator=True, sandboxes=sandboxes) as client:
        yield client.service(stub)


def make_stdout_private() -> None:
    """If stdout is a file, as with `> app.token`, makes it readable only by its owner."""
    with suppress(OSError):  # Another user owns the file.
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), 0o600)


def subject(kind: str, name: str | None) -> Subject:
    if not name:
        raise click.UsageError(f"Name the {kind}.")
    return Subject(tool=name) if kind == "tool" else Subject(caller=name)
