"""Connects a command to the serving runtime, or starts a temporary one if none is serving."""

import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from toolcell import Client, configuration, home
from toolcell.endpoint import default_token
from toolcell.locations import default_socket, socket_folder

_MODEL_KEYS = {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"}


@contextmanager
def connect(
    operator: bool = False, sandboxes: bool = True, end_user: str | None = None
) -> Iterator[Client]:
    with runtime_address(sandboxes) as address:
        token = operator_token() if operator else None
        with Client(address, token=token, end_user=end_user) as client:
            yield client


def operator_token() -> str | None:
    """The local operator's token, unless the environment gives one. It never crosses a network."""
    if default_token():
        return None  # The client finds that one itself.
    path = home() / "operator.token"
    return path.read_text().strip() if runtime_is_local() and path.exists() else None


def runtime_is_local() -> bool:
    return (os.environ.get("TOOLCELL_ADDRESS") or "unix:").startswith("unix:")


@contextmanager
def runtime_address(sandboxes: bool = True) -> Iterator[str]:
    if named := os.environ.get("TOOLCELL_ADDRESS"):
        yield named
    elif _accepts_connections(path := default_socket(home())):
        configuration.require_served()
        yield f"unix:{path}"
    else:
        with temporary_runtime(*() if sandboxes else ["--no-sandboxes"]) as (address, started):
            if not started():
                raise click.exceptions.Exit(1)  # The runtime printed the cause on stderr.
            yield address


def is_serving() -> bool:
    """Whether a command would use a serving runtime, rather than start one of its own."""
    return bool(os.environ.get("TOOLCELL_ADDRESS")) or _accepts_connections(default_socket(home()))


def _accepts_connections(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@contextmanager
def temporary_runtime(*options: str) -> Iterator[tuple[str, Callable[[], bool]]]:
    """A runtime that stops when its stdin closes, so that it cannot outlive this process.

    Gives its address, and a function that waits for it to start and says whether it did.
    """
    import subprocess

    path = socket_folder(home()) / f"{secrets.token_hex(4)}.sock"
    # -P: a file in the current folder, which may be a tool's, must not be imported on the host.
    command = [sys.executable, "-P", "-m", "toolcell_cli", "serve", "--private", str(path)]
    with subprocess.Popen(
        [*command, *options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if name not in _MODEL_KEYS},
        # Ctrl-C reaches this process alone, which then lets the runtime clean up in order.
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout
        announcement = process.stdout.readline
        try:
            yield f"unix:{path}", lambda: bool(announcement())
        finally:
            process.stdin.close()
            process.wait()
