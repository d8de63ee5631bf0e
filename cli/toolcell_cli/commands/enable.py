"""`toolcell enable`: enables a disabled tool or caller."""

import click

from toolcell.v1 import admin_pb2 as api
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell_cli.operator_api import operator_stub, subject


@click.command()
@click.argument("kind", type=click.Choice(["tool", "caller"]))
@click.argument("name")
def command(kind: str, name: str) -> None:
    """Enable a tool or a caller that was disabled."""
    with operator_stub(AdminStub) as stub:
        stub.Enable(api.EnableRequest(subject=subject(kind, name)))
    click.echo("Enabled.")
