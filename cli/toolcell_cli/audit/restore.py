"""The `toolcell audit` commands to run after restoring the store from a backup."""

import click

from toolcell.v1 import restores_pb2 as api
from toolcell.v1.restores_pb2_grpc import RestoresStub
from toolcell_cli import options
from toolcell_cli.operator_api import operator_stub


@click.command("report-restore")
def report_restore() -> None:
    """Tell the runtime that the store was restored from a disk snapshot.

    A runtime cannot detect that kind of restore itself. Calls that wait for approval are ended, and
    no call is served until `toolcell audit confirm-restore`.
    """
    with operator_stub(RestoresStub) as restores:
        restores.ReportRestore(api.ReportRestoreRequest())
    click.echo("Recorded. No call is served until `toolcell audit confirm-restore`.")


@click.command("confirm-restore")
@click.option("--keep-tokens", is_flag=True, help="Keep the backup's tokens. Default: revoke them.")
@options.yes_option
def confirm_restore(keep_tokens: bool, yes: bool) -> None:
    """Let a store that was restored from a backup or a copy serve calls again."""
    with operator_stub(RestoresStub) as restores:
        restore = restores.GetRestore(api.GetRestoreRequest())
        revocations = (
            "Revoking and disabling done since the backup, as known here, has been done again."
            if restore.reapplied
            else "What was revoked or disabled since the backup is not known here."
        )
        tokens = "stay valid" if keep_tokens else "will be revoked (--keep-tokens keeps them)"
        click.echo(
            f"The store was restored: {', and '.join(restore.signs)}.\n"
            "- Calls that were open in the backup end as UNKNOWN, and never run.\n"
            "- Calls that ran with a request_id after the backup end as UNKNOWN too, if they ran\n"
            "  in the last 7 days and their runtime has started again with its state folder.\n"
            "  Any other will run again if it is sent again. Start every runtime first, and if a\n"
            "  state folder was lost, stop callers that may still retry.\n"
            "- People who were erased since the backup are erased again, if a runtime's state\n"
            "  folder lists them. Repeat `toolcell audit erase` for any others.\n"
            f"- {revocations}\n  `toolcell disable` and `toolcell tokens revoke` work already.\n"
            f"- The tokens from the backup ({len(restore.token_ids)}) {tokens}."
        )
        if not yes:
            click.confirm("Serve calls again?", abort=True)
        reply = restores.ConfirmRestore(api.ConfirmRestoreRequest(keep_tokens=keep_tokens))
    click.echo(f"Confirmed. Tokens revoked: {len(reply.revoked_token_ids)}.")
