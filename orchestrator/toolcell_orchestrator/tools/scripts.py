"""Follows a script that has paused, to find the calls that a person must decide on."""

from toolcell import AsyncClient, Call, Outcome
from toolcell_orchestrator.core.events import PendingApproval

_POLL_SECONDS = 0.5


async def follow(
    client: AsyncClient, script: Call, code: str
) -> tuple[Call, list[PendingApproval]]:
    """Waits until the script ends, or has calls that wait for approval, and returns both.

    A script stays paused for a moment after its last call is decided, and then runs again.
    """
    while script.outcome in (Outcome.PENDING_APPROVAL, Outcome.RUNNING):
        calls = [await client.get_call(call_id) for call_id in script.waiting_for]
        if pending := [
            PendingApproval(call.call_id, call.tool, code, call.error or "", script.call_id)
            for call in calls
            if call.outcome is Outcome.PENDING_APPROVAL
        ]:
            return script, pending
        script = await client.wait_call(script.call_id, timeout=_POLL_SECONDS)
    return script, []
