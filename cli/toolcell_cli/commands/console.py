"""`toolcell console`: opens the web console."""

import socket
from contextlib import suppress

import click

from toolcell_cli.connection import operator_token, runtime_address


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The port to listen on, at 127.0.0.1. Default: any free port.",
)
@click.option("--no-browser", is_flag=True, help="Print the link without opening a browser.")
def command(port: int, no_browser: bool) -> None:
    """Open traces, calls, approvals and pool health in a browser."""

    import uvloop

    from toolcell_cli.console.server import serve

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
        ) from None
    with listener, runtime_address() as address, suppress(KeyboardInterrupt):
        # Unlike asyncio, uvloop turns off Nagle's delay on a socket that it is handed.
        uvloop.run(serve(listener, address, operator_token(), open_browser=not no_browser))
