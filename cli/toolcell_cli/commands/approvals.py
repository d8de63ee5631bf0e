"""`toolcell approvals`: lists, approves and denies the calls that wait for a person."""

import sys

import click

from toolcell import Outcome
from toolcell.paging import pages
from toolcell.v1 import admin_pb2
from toolcell.v1 import approvals_pb2 as api
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell.v1.approvals_pb2_grpc import ApprovalsStub
from toolcell_cli.operator_api import make_stdout_private, operator_stub
from toolcell_cli.output import CommandError, json_option, print_json, progress
from toolcell_cli.review import pending_json, print_pending, summary


@click.group()
def command() -> None:
    """Review, approve and deny the calls that wait for a person."""


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show each waiting call with its exact arguments."""
    with operator_stub(ApprovalsStub) as approvals:
        listing = pages(approvals.ListApprovals, api.ListApprovalsRequest())
        calls = [call for page in listing for call in page.calls]
    if as_json:
        print_json([pending_json(call) for call in calls])
        return
    for call in calls:
        print_pending(call)
        click.echo()
    click.echo(f"Calls waiting for approval: {len(calls)}.")


@command.command()
@click.argument("call_id")
@json_option
def show(call_id: str, as_json: bool) -> None:
    """Show one waiting call, with the contents of its files."""
    with operator_stub(ApprovalsStub) as approvals:
        request = api.GetApprovalRequest(call_id=call_id)
        call = approvals.GetApproval(request).call
    if as_json:
        print_json(pending_json(call))
    else:
        print_pending(call)


@command.command()
@click.argument("call_id")
@click.option("--comment", default="", help="A comment to record in the ledger.")
@click.option(
    "--yes", "-y", is_flag=True, help="Do not show the call and ask for confirmation first."
)
def approve(call_id: str, comment: str, yes: bool) -> None:
    """Approve a waiting call, run it once, and print its outcome."""
    with operator_stub(ApprovalsStub, sandboxes=True) as approvals:
        if sys.stdin.isatty() and not yes:
            call = approvals.GetApproval(api.GetApprovalRequest(call_id=call_id)).call
            print_pending(call)
            click.confirm(f"Approve {summary(call)}?", abort=True)
        # Wait for the call: a temporary runtime would cancel it when this command exits.
        request = api.ApproveCallRequest(call_id=call_id, comment=comment, wait=True)
        with progress("Running the call"):
            reply = approvals.ApproveCall(request)
    if reply.error:
        raise CommandError(f"The call did not run. {reply.error}")
    outcome = Outcome.from_proto(reply.outcome)
    click.echo(f"Approved. Its outcome is {outcome}, and the result goes to its caller.")


@command.command()
@click.argument("call_id")
@click.option(
    "--comment", default="", help="A comment for the ledger and for the model that made the call."
)
def deny(call_id: str, comment: str) -> None:
    """Deny a waiting call, so that it never runs."""
    with operator_stub(ApprovalsStub) as approvals:
        request = api.DenyCallRequest(call_id=call_id, comment=comment)
        approvals.DenyCall(request)
    click.echo("Denied.")


@command.command("webhook-secret")
def webhook_secret() -> None:
    """Print the secret that verifies the signatures of the approvals webhook."""
    with operator_stub(AdminStub) as stub:
        reply = stub.GetWebhookSecret(admin_pb2.GetWebhookSecretRequest())
    make_stdout_private()
    click.echo(reply.secret)
