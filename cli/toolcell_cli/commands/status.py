"""`toolcell status`: shows the queue, the pools and any problems."""

import sys

import click

from toolcell import home
from toolcell.v1 import status_pb2, status_pb2_grpc
from toolcell_cli import output
from toolcell_cli.connection import is_serving
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.usage import amount


@click.command()
@click.option(
    "--preview",
    is_flag=True,
    help="If no runtime is serving, start one for this command and show what it would serve.",
)
@output.json_option
def command(preview: bool, as_json: bool) -> None:
    """Show the queue, the pools, and why any tool is not served.

    Exits with 1 if no runtime is serving, or if the runtime reports a problem.
    """
    if not preview and not is_serving():
        raise click.ClickException(
            f"No runtime is serving from {home()}. Start one with `toolcell serve`. To see what it "
            "would serve, and why any tool would not be, run `toolcell status --preview`."
        )
    with operator_stub(status_pb2_grpc.StatusStub, sandboxes=True) as stub:
        status = stub.GetStatus(status_pb2.GetStatusRequest())
    problems = [
        ("The runtime", "It is stopping, and refuses new calls." if status.stopping else ""),
        ("The engine", status.engine_problem),
        ("The store", status.store_problem),
        ("Retention", status.retention_problem),
        ("Files", status.bucket_problem),
        ("The configuration", status.config_problem),
        *(("TLS", problem) for problem in status.certificate_problems),
        *sorted(status.problems.items()),
        *((tool.name, tool.problem) for tool in status.tools),
    ]
    problems = [(name, problem) for name, problem in problems if problem]
    if as_json:
        output.print_json(output.message_to_dict(status, defaults=True))
    else:
        click.echo(
            f"{status.running} running, {status.queued} queued, {status.workspaces} workspaces\n"
        )
        if cap := status.store_cap_bytes:
            held = f"{amount(status.store_bytes / 2**20)} of {amount(cap / 2**20)} MiB"
            click.echo(f"The store holds {held}.\n")
        output.print_table(
            ["TOOL", "VERSION", "WARM", "STARTING", "BUSY", "HITS", "MISSES", "ENGINE"],
            [
                (t.name, t.version[:12], t.warm, t.starting, t.busy, t.hits, t.misses, t.engine)
                for t in status.tools
            ],
        )
        for name, problem in [*problems, *sorted(status.notices.items())]:
            click.echo(output.plain(f"\n{name}: {problem}"))
        warnings = [*status.issuer_problems, *status.token_warnings]
        for warning in filter(None, [*warnings, status.failover_risk, status.advice]):
            click.echo(output.plain(f"\nWarning: {warning}"))
    sys.exit(bool(problems))
