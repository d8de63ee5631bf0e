import sys

import click

from toolcell.v1 import admin_pb2, call_pb2
from toolcell.v1 import approvals_pb2 as api
from toolcell.v1.approvals_pb2_grpc import ApprovalsStub
from toolcell_cli.connection import connect
from toolcell_cli.operating import admin, keep_stdout_private, pages
from toolcell_cli.output import json_option, plain, print_json, progress
from toolcell_cli.review import pending_json, print_pending, summary


@click.group()
def command() -> None:
    """Review, approve and deny the calls that wait for a person."""


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show each waiting call with its exact arguments."""
    with connect(operator=True, sandboxes=False) as client:
        listing = pages(client.service(ApprovalsStub).ListApprovals, api.ListApprovalsRequest())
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
    with connect(operator=True, sandboxes=False) as client:
        request = api.GetApprovalRequest(call_id=call_id)
        call = client.service(ApprovalsStub).GetApproval(request).call
    if as_json:
        print_json(pending_json(call))
    else:
        print_pending(call)


@command.command()
@click.argument("call_id")
@click.option("--comment", default="", help="For the record.")
@click.option("--yes", "-y", is_flag=True, help="On a terminal, do not show the call and ask.")
def approve(call_id: str, comment: str, yes: bool) -> None:
    """Let a waiting call run, once."""
    with connect(operator=True) as client:
        approvals = client.service(ApprovalsStub)
        if sys.stdin.isatty() and not yes:
            call = approvals.GetApproval(api.GetApprovalRequest(call_id=call_id)).call
            print_pending(call)
            click.confirm(f"Approve {summary(call)}?", abort=True)
        # It waits, since a runtime started for this command would take the call down with it.
        request = api.ApproveCallRequest(call_id=call_id, comment=comment, wait=True)
        with progress("Running the call"):
            reply = approvals.ApproveCall(request)
    if reply.error:
        raise click.ClickException(f"The call did not run. {plain(reply.error)}")
    outcome = call_pb2.Outcome.Name(reply.outcome).removeprefix("OUTCOME_")
    click.echo(f"Approved. Its outcome is {outcome}, and the result goes to its caller.")


@command.command()
@click.argument("call_id")
@click.option("--comment", default="", help="For the record, and for the model that asked.")
def deny(call_id: str, comment: str) -> None:
    """End a waiting call without running it."""
    with connect(operator=True, sandboxes=False) as client:
        request = api.DenyCallRequest(call_id=call_id, comment=comment)
        client.service(ApprovalsStub).DenyCall(request)
    click.echo("Denied.")


@command.command("webhook-secret")
def webhook_secret() -> None:
    """Print the secret with which a receiver checks the webhook's signatures."""
    with admin() as stub:
        reply = stub.GetWebhookSecret(admin_pb2.GetWebhookSecretRequest())
    keep_stdout_private()
    click.echo(reply.secret)
