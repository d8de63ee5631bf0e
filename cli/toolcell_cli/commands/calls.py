"""`toolcell calls`: lists and cancels unfinished calls."""

import click

from toolcell.paging import pages
from toolcell.v1 import admin_pb2 as api
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell_cli.connection import connect
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import json_option, print_rows, utc_time


@click.group()
def command() -> None:
    """List and cancel the unfinished calls of any caller."""


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the calls that are running or wait for approval, on every replica."""
    with operator_stub(AdminStub) as stub:
        rows = [
            {
                "call_id": intent.call_id,
                "state": state,
                "tool": intent.tool,
                "caller": intent.caller,
                "end_user": intent.end_user,
                "since": utc_time(intent.time_unix_nano),
            }
            for state in ("running", "pending")
            for page in pages(
                stub.ListOpenCalls, api.ListOpenCallsRequest(pending=state == "pending")
            )
            for intent in page.calls
        ]
    print_rows(("CALL", "STATE", "TOOL", "CALLER", "END USER", "SINCE"), rows, as_json)


@command.command()
@click.argument("call_id")
def cancel(call_id: str) -> None:
    """End a call that is running or waits for approval."""
    with connect(operator=True, sandboxes=False) as client:
        call = client.cancel_call(call_id)
    click.echo(f"The call's outcome is {call.outcome}.")
