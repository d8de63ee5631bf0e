"""What the commands that an operator runs have in common."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from toolcell.v1.admin_pb2 import Subject
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell_cli.connection import connect


@contextmanager
def admin(sandboxes: bool = False) -> Iterator[Any]:
    with connect(operator=True, sandboxes=sandboxes) as client:
        yield client.service(AdminStub)


def pages(rpc: Callable[[Any], Any], request: Any) -> Iterator[Any]:
    while True:
        page = rpc(request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def keep_stdout_private() -> None:
    """The file that a shell makes for `> app.token` is usually readable by everyone."""
    with suppress(OSError):  # It is somebody else's, who chose its mode.
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), 0o600)


def subject(kind: str, name: str | None) -> Subject:
    if not name:
        raise click.UsageError(f"Name the {kind}.")
    return Subject(tool=name) if kind == "tool" else Subject(caller=name)
