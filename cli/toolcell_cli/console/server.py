"""Runs the console: for the one user who started it, or for everyone who signs in."""

import tempfile
import threading
import webbrowser
from functools import partial
from pathlib import Path

import click

from toolcell import AsyncClient
from toolcell_cli.console import pages
from toolcell_cli.console.code_flow import CodeFlow
from toolcell_cli.console.login import LoginMiddleware
from toolcell_cli.console.sign_in import CALLBACK_PATH, SignInMiddleware, visitor_token
from toolcell_orchestrator.servers.address import ListenAddress

_DRAIN_SECONDS = 2


async def serve(
    listen: ListenAddress, address: str, token: str | None, *, open_browser: bool
) -> None:
    def signed_in() -> None:
        click.echo(f"Signed in. For another browser: {origin}{app.login_path}")

    with listen.bind() as listener, tempfile.TemporaryDirectory(prefix="toolcell-") as folder:
        async with AsyncClient(address, token=token) as client:
            origin = listen.origin(listener)
            app = LoginMiddleware(partial(pages.make_app, client), signed_in)
            link = origin + app.login_path
            click.echo(f"The console is at {link}\nThe link works once. Ctrl-C stops the console.")
            if open_browser:
                _open(link, Path(folder) / "console.html")
            await listen.serve_http(app, listener, _DRAIN_SECONDS)


async def serve_with_sign_in(
    listen: ListenAddress, address: str, flow: CodeFlow, origin: str | None
) -> None:
    """`origin` is where browsers reach the console, if not at `listen`."""
    with listen.bind() as listener:
        async with AsyncClient(address, token=visitor_token.get) as client:
            origin = origin or listen.origin(listener)
            app = SignInMiddleware(partial(pages.make_app, client), client, flow, origin)
            click.echo(f"The console is at {origin}\nIts redirect URI is {origin}{CALLBACK_PATH}")
            await listen.serve_http(app, listener, _DRAIN_SECONDS)


def _open(link: str, private_file: Path) -> None:
    """Through a file, since every user of the machine can read a browser's command line."""
    private_file.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={link}">')
    threading.Thread(target=webbrowser.open, args=[private_file.as_uri()], daemon=True).start()
