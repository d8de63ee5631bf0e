"""`toolcell agent-server`: serves the agents over gRPC."""

from pathlib import Path

import click

from toolcell_cli.logs import log_warnings
from toolcell_cli.options import listen_options


@click.command()
@listen_options("Serve on TCP, to callers with a token. Default: a socket that only you can open.")
@click.option(
    "--max-runs",
    type=click.IntRange(1),
    default=64,
    show_default=True,
    help="The most runs in progress at once. Further runs are refused.",
)
@click.option(
    "--drain-seconds",
    type=click.FloatRange(0),
    default=25,
    show_default=True,
    help="How many seconds runs get to finish after SIGTERM.",
)
def command(
    listen: str | None,
    certificate: Path | None,
    key: Path | None,
    max_runs: int,
    drain_seconds: float,
) -> None:
    """Serve the agents of toolcell.toml over gRPC.

    Each run has only the rights that both its caller and this service have. SIGTERM lets runs
    finish; Ctrl-C cancels them.
    """
    import uvloop

    from toolcell.endpoint import Endpoint
    from toolcell.telemetry import reporting
    from toolcell_orchestrator.servers.address import ListenAddress
    from toolcell_orchestrator.servers.agent_service.server import configured_agents, serve

    log_warnings()
    listen_at, agents = ListenAddress.parse(listen, certificate, key), configured_agents()
    # Never a temporary runtime: callers must reach the same one to wait for their approvals.
    runtime = Endpoint(None, {}).address
    with reporting(runtime, "toolcell-agent-server"):
        uvloop.run(
            serve(
                agents,
                runtime,
                listen_at,
                max_runs=max_runs,
                drain_seconds=drain_seconds,
                announce=click.echo,
            )
        )
