"""Lets a paused script go on once its calls are decided, and withdraws them if it has ended.

All that this needs is in the ledger, so any replica can do it, and only one succeeds.
"""

import logging
from collections.abc import Awaitable, Callable

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.approvals import PendingCalls, decision, not_pending
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.inner_calls import waiting_for
from toolcell_runtime.core.outcomes import OPEN
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.store import Ledger, StoredCall

log = logging.getLogger(__name__)

SCRIPT_ENDED = "The script that made this call has ended."


class Pauses:
    """A script is looked at when it or one of its calls ends or pauses, and at each sweep."""

    def __init__(
        self,
        ledger: Ledger,
        pending: PendingCalls,
        resume: Callable[[StoredCall, record_pb2.Approval], Awaitable[object]],
    ) -> None:
        self._ledger = ledger
        self._pending = pending
        self._resume = resume
        self._tasks = TaskSet()
        pending.on_script_change = self.review_soon

    def review_soon(self, script_id: str, inner_id: str = "") -> None:
        self._tasks.start(self.review(script_id, inner_id))

    async def close(self) -> None:
        await self._tasks.cancel()

    async def review(self, script_id: str, inner_id: str = "") -> None:
        """`inner_id` is a call of the script that the script's own record may not list."""
        try:
            script = await self._ledger.get(script_id)
            if script and script.is_paused:
                await self._resume_if_ready(script)
            elif not script or script.call.outcome not in OPEN:
                listed = [each.call_id for each in waiting_for(script.call)] if script else []
                for call_id in filter(None, (inner_id, *listed)):
                    await self._withdraw(call_id)
        except RequestError as error:  # Another replica was first, or the next sweep tries again.
            log.debug("The script %s did not go on here: %s", script_id, error)

    async def end(self, script: StoredCall, why: str, outcome: call_pb2.Outcome.ValueType) -> bool:
        """End a paused script, and the calls that it waits for. False if it is no longer paused."""
        await self._update_outcomes(script)
        ending = decision(comment=why)
        if ended := await self._pending.end(script.intent, ending, why, outcome, script.call):
            await self.review(script.intent.call_id)
        return ended

    async def unfinished_calls(self, script_id: str) -> list[str]:
        """The calls that had not ended when a script was cancelled. Empty for any other call."""
        script = await self._ledger.get(script_id)
        if not script or script.call.outcome != call_pb2.OUTCOME_CANCELLED:
            return []
        unfinished = (call_pb2.OUTCOME_PENDING_APPROVAL, call_pb2.OUTCOME_UNKNOWN)
        return [each.call_id for each in script.call.inner_calls if each.outcome in unfinished]

    async def require_script_open(self, intent: record_pb2.Intent) -> record_pb2.RequestBody:
        """The request of the script that made a call. Raises RequestError if it has ended."""
        script = await self._ledger.get(intent.parent_call_id)
        if not (script and script.body) or script.call.outcome not in OPEN:
            await self._withdraw(intent.call_id)
            raise not_pending("was withdrawn, since the script that made it has ended")
        return script.body

    async def _resume_if_ready(self, script: StoredCall) -> None:
        if not script.body or script.erased:
            why = "The script cannot go on, since its record was erased while it was paused."
            await self.end(script, why, call_pb2.OUTCOME_TOOL_ERROR)
        elif await self._update_outcomes(script):
            await self._resume(script, decision(approved=True))

    async def _update_outcomes(self, script: StoredCall) -> bool:
        """Brings the list of its calls up to date. Returns whether all of them have ended."""
        ended = True
        for each in waiting_for(script.call):
            inner = await self._ledger.get(each.call_id)
            if inner and inner.call.fallback_call_id:
                inner = await self._ledger.get(inner.call.fallback_call_id)
            outcome = inner.call.outcome if inner else call_pb2.OUTCOME_UNKNOWN
            each.outcome = outcome or call_pb2.OUTCOME_UNKNOWN
            ended &= outcome not in OPEN
        return ended

    async def _withdraw(self, call_id: str) -> None:
        stored = await self._ledger.get(call_id)
        if stored and stored.call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
            await self._pending.withdraw(stored.intent, SCRIPT_ENDED)
