"""Runs the console, and gets its user signed in."""

import socket
import tempfile
import threading
import webbrowser
from pathlib import Path

import click
import uvicorn

from toolcell import AsyncClient
from toolcell_cli.console.login import LoginMiddleware
from toolcell_cli.console.pages import Pages


async def serve(
    listener: socket.socket, address: str, token: str | None, *, open_browser: bool
) -> None:
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def signed_in() -> None:
        click.echo(f"Signed in. For another browser: {origin}{app.login_path}")

    async with AsyncClient(address, token=token) as client:
        app = LoginMiddleware(lambda base: Pages(client, base).app(), signed_in)
        link = origin + app.login_path
        click.echo(f"The console is at {link}\nThe link works once. Ctrl-C stops the console.")
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        with tempfile.TemporaryDirectory(prefix="toolcell-") as folder:
            if open_browser:
                _open(link, Path(folder) / "console.html")
            await uvicorn.Server(config).serve([listener])


def _open(link: str, private_file: Path) -> None:
    """Through a file, since every user of the machine can read a browser's command line."""
    private_file.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={link}">')
    threading.Thread(target=webbrowser.open, args=[private_file.as_uri()], daemon=True).start()
