"""`toolcell mcp`: serves the tools to MCP clients."""

from contextlib import suppress
from pathlib import Path

import click

from toolcell_cli.logs import log_warnings
from toolcell_cli.options import (
    EXISTING_PATH,
    listen_options,
    local_files,
    scope_option,
    secure_url,
)


@click.command()
@listen_options("Serve HTTP, to callers with a token. Default: stdin and stdout.")
@click.option(
    "--url",
    metavar="URL",
    callback=secure_url,
    help="The URL that clients are given, for OAuth. Default: /mcp at the --listen address.",
)
@scope_option("An OAuth scope that clients ask for when they sign in. Can be repeated.")
@click.option(
    "--approval-seconds",
    type=click.FloatRange(0),
    default=600,
    show_default=True,
    help="How many seconds a call may wait for approval before it is withdrawn.",
)
@click.option(
    "--workspace",
    is_flag=True,
    help="Give each connection a workspace, in which the code tools keep files and variables.",
)
@click.option(
    "--file",
    "files",
    multiple=True,
    type=EXISTING_PATH,
    help="Start the workspace with this file or folder. Can be repeated. Not with --listen.",
)
@click.option(
    "--code-mode",
    is_flag=True,
    help="Offer run_script, with the other tools as Python functions for scripts to call.",
)
def command(
    listen: str | None,
    certificate: Path | None,
    key: Path | None,
    url: str | None,
    scopes: list[str],
    approval_seconds: float,
    workspace: bool,
    files: tuple[Path, ...],
    code_mode: bool,
) -> None:
    """Serve the tools to MCP clients.

    Over stdio, calls have your own rights. Over HTTP, each has only the rights that both its
    caller and this process have.
    """
    import uvloop

    from toolcell.telemetry import reporting
    from toolcell_cli.mcp_runtime import mcp_runtime
    from toolcell_orchestrator.servers.address import ListenAddress
    from toolcell_orchestrator.servers.mcp import http, stdio
    from toolcell_orchestrator.servers.mcp.connections import Connections

    log_warnings()
    listen_at = ListenAddress.parse(listen, certificate, key)
    if (url or scopes) and not listen_at:
        raise click.UsageError("--url and --scope need --listen.")
    if files and listen_at:
        raise click.UsageError("With --listen, --file would give your files to every caller.")
    given = local_files(files, "--file") if files else None
    connections = Connections(workspace=workspace, files=given)
    with (
        mcp_runtime(wait=bool(listen_at)) as (runtime, starting),
        reporting(runtime, "toolcell-mcp"),
        suppress(KeyboardInterrupt),
    ):
        if listen_at:
            uvloop.run(
                http.serve(
                    runtime,
                    listen_at,
                    approval_seconds,
                    click.echo,
                    connections,
                    code_mode,
                    url,
                    scopes,
                )
            )
        else:
            uvloop.run(stdio.serve(runtime, approval_seconds, connections, code_mode, starting))
