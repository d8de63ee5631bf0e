import click

from toolcell.v1 import admin_pb2 as api
from toolcell_cli.operating import admin, subject
from toolcell_cli.output import json_option, print_json, print_table
from toolcell_cli.review import moment


@click.command()
@click.argument("kind", type=click.Choice(["tool", "caller"]), required=False)
@click.argument("name", required=False)
@click.option("--reason", default="", help="For operators and the record.")
@json_option
def command(kind: str | None, name: str | None, reason: str, as_json: bool) -> None:
    """Stop a tool or a caller now, running calls included.

    Prints all that is disabled; with no arguments, that is all it does.
    """
    with admin(sandboxes=kind == "tool") as stub:
        if kind:
            stub.Disable(api.DisableRequest(subject=subject(kind, name), reason=reason))
        disabled = stub.ListDisabled(api.ListDisabledRequest()).disabled
    rows = [
        {
            "kind": entry.subject.WhichOneof("kind"),
            "name": entry.subject.tool or entry.subject.caller,
            "actor": entry.actor,
            "since": moment(entry.time_unix_nano),
            "reason": entry.reason,
        }
        for entry in disabled
    ]
    if as_json:
        print_json(rows)
    else:
        print_table(("DISABLED", "NAME", "BY", "SINCE", "REASON"), ([*r.values()] for r in rows))
