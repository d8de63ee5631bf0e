"""`toolcell whoami`: shows whom the runtime takes this command's credential for."""

import click

from toolcell.v1.access_pb2 import Right
from toolcell.v1.identities_pb2 import GetCallerRequest
from toolcell.v1.identities_pb2_grpc import IdentitiesStub
from toolcell_cli.connection import connect
from toolcell_cli.output import plain


@click.command()
def command() -> None:
    """Show the caller, role and rights that your token gives."""
    with connect(sandboxes=False) as client:
        found = client.service(IdentitiesStub).GetCaller(GetCallerRequest())
    rights = ", ".join(Right.Name(right).removeprefix("RIGHT_").lower() for right in found.rights)
    facts = {
        "caller": found.caller,
        "end user": found.end_user,
        "role": found.role,
        "rights": rights,
    }
    for name, value in facts.items():
        if value:
            click.echo(plain(f"{name:10}{value}"))
