"""`toolcell mcp`: serves the tools to MCP clients."""

from contextlib import suppress
from pathlib import Path

import click

from toolcell_cli.logs import log_warnings
from toolcell_cli.options import listen_options


@click.command()
@listen_options("Serve HTTP, to callers with a token. Default: stdin and stdout.")
@click.option(
    "--approval-seconds",
    type=click.FloatRange(0),
    default=600,
    show_default=True,
    help="How many seconds a call may wait for approval before it is withdrawn.",
)
def command(
    listen: str | None, certificate: Path | None, key: Path | None, approval_seconds: float
) -> None:
    """Serve the tools to MCP clients.

    Over stdio, calls have your own rights. Over HTTP, each has only the rights that both its
    caller and this process have.
    """
    import uvloop

    from toolcell.telemetry import reporting
    from toolcell_cli.connection import runtime_address
    from toolcell_orchestrator.servers.address import ListenAddress
    from toolcell_orchestrator.servers.mcp import http, stdio

    log_warnings()
    listen_at = ListenAddress.parse(listen, certificate, key)
    with (
        runtime_address() as runtime,
        reporting(runtime, "toolcell-mcp"),
        suppress(KeyboardInterrupt),
    ):
        if listen_at:
            uvloop.run(http.serve(runtime, listen_at, approval_seconds, click.echo))
        else:
            uvloop.run(stdio.serve(runtime, approval_seconds))
