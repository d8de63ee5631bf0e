"""`toolcell disable`: disables a tool or a caller."""

import click

from toolcell.v1 import admin_pb2 as api
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell_cli.operator_api import operator_stub, subject
from toolcell_cli.output import json_option, print_rows, utc_time


@click.command()
@click.argument("kind", type=click.Choice(["tool", "caller"]), required=False)
@click.argument("name", required=False)
@click.option("--reason", default="", help="Why, for other operators and the ledger.")
@json_option
def command(kind: str | None, name: str | None, reason: str, as_json: bool) -> None:
    """Disable a tool or a caller, and cancel its running calls.

    It then lists everything that is disabled. With no arguments, it only lists.
    """
    with operator_stub(AdminStub, sandboxes=kind == "tool") as stub:
        if kind:
            stub.Disable(api.DisableRequest(subject=subject(kind, name), reason=reason))
        disabled = stub.ListDisabled(api.ListDisabledRequest()).disabled
    rows = [
        {
            "kind": entry.subject.WhichOneof("kind"),
            "name": entry.subject.tool or entry.subject.caller,
            "actor": entry.actor,
            "since": utc_time(entry.time_unix_nano),
            "reason": entry.reason,
        }
        for entry in disabled
    ]
    print_rows(("DISABLED", "NAME", "BY", "SINCE", "REASON"), rows, as_json)
