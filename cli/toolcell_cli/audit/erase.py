"""`toolcell audit erase`: remove what the store holds about one person."""

import click

from toolcell.v1 import erasure_pb2 as api
from toolcell.v1.erasure_pb2_grpc import ErasureStub
from toolcell_cli import options
from toolcell_cli.operator_api import operator_stub

_REMAINS = """\
These remain:
- Under a pseudonym: each call's caller, tool, time, outcome, usage, hosts and approver.
- Their name wherever toolcell.toml has had it, as in [callers], [end_users] or a rule.
- Backups, exports, logs, and what tools, webhooks and trace collectors were sent."""


@click.command()
@click.option("--end-user", required=True, metavar="NAME", help="The person, in any letter case.")
@options.yes_option
def erase(end_user: str, yes: bool) -> None:
    """Erase a person's name, arguments, results, files, workspaces, conversations and spans.

    The ledger keeps their calls under a pseudonym, and still verifies. It is refused while they
    have open calls, and is safe to repeat.
    """
    with operator_stub(ErasureStub) as erasure:
        data = erasure.PreviewErasure(api.PreviewErasureRequest(end_user=end_user)).data
        if not data.found:
            click.echo(f"The store holds nothing to erase for {end_user!r}.")
        elif not data.open_call_ids:  # With any, the runtime's refusal says all that is needed.
            click.echo(_plan(end_user, data))
            if not yes:
                click.confirm("Erase them? This cannot be undone.", abort=True)
        elif not yes:
            ids = ", ".join(data.open_call_ids)
            raise click.ClickException(
                f"This person has calls that run or wait for approval: {ids}. Wait for them, or "
                "end them with `toolcell calls cancel`."
            )
        if not (data.found or yes):
            return
        reply = erasure.ErasePerson(api.ErasePersonRequest(end_user=end_user))
    if reply.data.calls_naming_them:
        click.echo(
            f"Erased. They are now {reply.data.pseudonym}, but entries from before pseudonyms "
            "still name them."
        )
    elif reply.data.found:
        click.echo(f"Erased. The ledger now knows them only as {reply.data.pseudonym}.")
    for leftover in reply.leftovers:
        click.echo(leftover)


def _plan(end_user: str, data: api.PersonalData) -> str:
    counts = {
        "Calls, whose arguments and results go": data.calls,
        "Bytes of files": data.file_bytes,
        "Saved workspaces, besides any that run": data.saved_workspaces,
        "Snapshots": data.snapshots,
        "Conversations": data.conversations,
        "Spans": data.spans,
        "Accounts that signed in with this name": data.accounts,
    }
    lines = [f"This erases the name {end_user!r}, for every caller, and:"]
    lines += [f"  {what:<40}{count:>14,}" for what, count in counts.items()]
    lines.append(_REMAINS)
    if data.calls_naming_them:
        lines.append(
            f"- In the entries of calls from before pseudonyms ({data.calls_naming_them:,}): their "
            "name, the request,\n  conversation, model call and workspace ids, the rule's reason "
            "and the approver's comment."
        )
    lines += [
        f"- All that is stored for {name!r}, another name that they have signed in with."
        for name in data.other_names
    ]
    if data.accounts:
        lines.append("- Without their name, the reasons that they gave for denying or disabling.")
    if data.accounts > 1:
        lines.append("Several accounts have this name. If they are several people, all are erased.")
    return "\n".join(lines)
