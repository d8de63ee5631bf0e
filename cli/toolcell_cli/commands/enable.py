import click

from toolcell.v1 import admin_pb2 as api
from toolcell_cli.operating import admin, subject


@click.command()
@click.argument("kind", type=click.Choice(["tool", "caller"]))
@click.argument("name")
def command(kind: str, name: str) -> None:
    """Undo `toolcell disable`."""
    with admin() as stub:
        stub.Enable(api.EnableRequest(subject=subject(kind, name)))
    click.echo("Enabled.")
