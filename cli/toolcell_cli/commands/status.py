import sys

import click

from toolcell_cli import output


@click.command()
@click.option(
    "--preview",
    is_flag=True,
    help="If no runtime is serving, start one for this command and show what it would serve.",
)
@output.json_option
def command(preview: bool, as_json: bool) -> None:
    """Show the queue, the pools, and why any tool is not served.

    Exits 1 if no runtime is serving, or if anything is wrong with the one that is.
    """
    from google.protobuf.json_format import MessageToDict

    from toolcell import home
    from toolcell.v1 import status_pb2, status_pb2_grpc
    from toolcell_cli.connection import connect, is_serving

    if not preview and not is_serving():
        raise click.ClickException(
            f"No runtime is serving from {home()}. Start one with `toolcell serve`. To see what it "
            "would serve, and why any tool would not be, run `toolcell status --preview`."
        )
    with connect(operator=True) as client:
        status = client.service(status_pb2_grpc.StatusStub).GetStatus(status_pb2.GetStatusRequest())
    problems = [
        ("The runtime", "It is stopping, and refuses new calls." if status.stopping else ""),
        ("The engine", status.engine_problem),
        ("The store", status.store_problem),
        ("The configuration", status.config_problem),
        *(("TLS", problem) for problem in status.certificate_problems),
        *sorted(status.problems.items()),
        *((tool.name, tool.problem) for tool in status.tools),
    ]
    problems = [(name, problem) for name, problem in problems if problem]
    if as_json:
        output.print_json(
            MessageToDict(
                status, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
            )
        )
    else:
        click.echo(
            f"{status.running} running, {status.queued} queued, {status.workspaces} workspaces\n"
        )
        output.print_table(
            ["TOOL", "VERSION", "WARM", "STARTING", "BUSY", "HITS", "MISSES"],
            [
                (t.name, t.version[:12], t.warm, t.starting, t.busy, t.hits, t.misses)
                for t in status.tools
            ],
        )
        for name, problem in [*problems, *sorted(status.notices.items())]:
            click.echo(output.plain(f"\n{name}: {problem}"))
        for warning in status.token_warnings:
            click.echo(output.plain(f"\nWarning: {warning}"))
    sys.exit(bool(problems))
