"""`toolcell audit events`: what the ledger records besides calls."""

import click

from toolcell.v1.audit_pb2 import ListEventsRequest
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell_cli.audit import sentences
from toolcell_cli.audit.filters import check_text, period_options
from toolcell_cli.audit.listing import limit_option, pages_up_to
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import json_option, message_to_dict, print_json, print_table, utc_time


@click.command()
@click.option(
    "--kind",
    callback=check_text,
    metavar="TEXT",
    help="Events whose kind begins with this, such as token.",
)
@period_options
@limit_option()
@json_option
def events(
    kind: str | None, since: int | None, until: int | None, limit: int, as_json: bool
) -> None:
    """List changes of configuration, credentials and keys, newest first."""
    request = ListEventsRequest(
        kind=kind or "", since_unix_nano=since or 0, until_unix_nano=until or 0
    )
    with operator_stub(AuditStub) as audit:
        found = [
            described
            for page in pages_up_to(audit.ListEvents, request, "entries", limit)
            for described in sentences.of_page(page, utc_time)
        ]
    if as_json:
        return print_json([message_to_dict(entry) for entry, _ in found])
    rows = [
        (utc_time(entry.time_unix_nano), entry.event.kind, entry.event.actor, text)
        for entry, text in found
    ]
    return print_table(["TIME", "EVENT", "BY", "WHAT HAPPENED"], rows)
