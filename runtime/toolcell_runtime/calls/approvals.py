"""The calls that wait for a person: announcing them, deciding them, and ending those that lapse.

Only the ledger's compare-and-swap ends a wait. So of any approvals, denials and expiries that race,
on any replicas, exactly one counts.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.request import identify
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot, revoked_between
from toolcell_runtime.calls.webhook import Webhook
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import (
    RequestError,
    denied,
    failed_precondition,
    not_found,
)
from toolcell_runtime.core.inner_calls import add_earlier_calls, waiting_for
from toolcell_runtime.core.people import person
from toolcell_runtime.policy.access import REVOKED
from toolcell_runtime.policy.config import LOCAL_OPERATOR
from toolcell_runtime.store import Ledger, StoredCall
from toolcell_runtime.telemetry import Telemetry, Timeline

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 30


def has_expired(intent: record_pb2.Intent) -> bool:
    return intent.expire_unix_nano <= time.time_ns()


def not_pending(state: str = "no longer waits for approval") -> RequestError:
    return failed_precondition("NOT_PENDING", f"The call {state}.")


def decision(approver: str = "", approved: bool = False, comment: str = "") -> record_pb2.Approval:
    return record_pb2.Approval(
        approver=approver, approved=approved, comment=comment, time_unix_nano=time.time_ns()
    )


class PendingCalls:
    """Looks after the calls that wait in the ledger. An approved one goes back to the runner."""

    def __init__(
        self, ledger: Ledger, live: LiveSnapshot, telemetry: Telemetry, webhook: Webhook
    ) -> None:
        self._ledger = ledger
        self._live = live
        self._telemetry = telemetry
        self._webhook = webhook
        self._next_sweep = 0.0
        self._sweep_moved = asyncio.Event()
        self.on_script_change: Callable[[str, str], None] = lambda script_id, inner_id: None
        """Called when a script, or the call of one, may have nothing more to wait for."""
        live.subscribe(self._on_change)

    def announce(self, intent: record_pb2.Intent) -> None:
        """A call has begun to wait."""
        self._sweep_by(intent.expire_unix_nano)
        self._webhook.announce(self._live.current.webhook, intent)

    async def get(self, call_id: str, approver: Caller) -> StoredCall:
        """A waiting call that this approver may decide."""
        stored = await self._ledger.get(call_id)
        if stored is None or not approver.may_approve(stored.intent.tool):
            raise not_found("call", call_id)
        if stored.call.outcome != call_pb2.OUTCOME_PENDING_APPROVAL:
            raise not_pending("does not wait for approval")
        if stored.is_paused:
            ids = ", ".join(each.call_id for each in waiting_for(stored.call))
            raise not_pending(f"is a script, which waits for calls of its own. Decide these: {ids}")
        if has_expired(stored.intent):
            raise not_pending("has expired")
        return stored

    async def require_other_person(self, approver: Caller, intent: record_pb2.Intent) -> None:
        """A service may know a person by any name in their OIDC token, so each of those counts."""
        names = [approver.name, *approver.other_names]
        parties = intent.caller, intent.acting_service, intent.end_user
        if not set(map(person, names)).isdisjoint(map(person, parties)):
            message = "This call was made by or for you, so someone else must approve it."
            raise denied("OWN_CALL", message)
        # The local operator is exempt: it has the store itself, and is often the only approver.
        if approver.name == LOCAL_OPERATOR or await self._live.is_revoked(intent.token_ids):
            return
        for token in self._live.current.policy.access.tokens_by_hash.values():
            if token["token_id"] in intent.token_ids and token["creator"] == approver.name:
                message = "You created this call's token, so someone else must approve the call."
                raise denied("OWN_CALL", message)

    async def end(
        self,
        intent: record_pb2.Intent,
        approval: record_pb2.Approval,
        error: str,
        outcome: call_pb2.Outcome.ValueType = call_pb2.OUTCOME_DENIED,
        paused: call_pb2.Call | None = None,
    ) -> bool:
        """End a waiting call. False if it no longer waits. `paused` is a script's record."""
        call = identify(call_pb2.Call(outcome=outcome, error=error), intent)
        if paused:
            add_earlier_calls(call, paused)
        if ended := await self._ledger.decide(intent.call_id, approval, call, call.attempts):
            self.timeline_after_wait(intent).finish(intent, call)
            if intent.parent_call_id:
                self.on_script_change(intent.parent_call_id, "")
        return ended

    async def withdraw(self, intent: record_pb2.Intent, why: str) -> bool:
        """Cancel a waiting call. False if it no longer waits."""
        return await self.end(intent, decision(comment=why), why, call_pb2.OUTCOME_CANCELLED)

    def timeline_after_wait(self, intent: record_pb2.Intent) -> Timeline:
        timeline = child_timeline(self._telemetry, intent)
        timeline.add("approval", intent.time_unix_nano, time.time_ns())
        return timeline

    async def expire_forever(self) -> None:
        """Ends calls as they expire, and at intervals those of a replica that has gone."""
        while True:
            self._sweep_moved.clear()
            if time.time() >= self._next_sweep:
                self._next_sweep = time.time() + _SWEEP_SECONDS
                try:
                    await self._sweep()
                except Exception:
                    log.exception("Expired approvals could not be ended. Trying again later.")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._next_sweep - time.time()):
                    await self._sweep_moved.wait()

    async def _sweep(self) -> None:
        async for stored in self._all():
            intent = stored.intent
            if intent.parent_call_id:
                self.on_script_change(intent.parent_call_id, intent.call_id)
            if stored.is_paused:  # It has no expiry of its own, and goes on when its calls end.
                self.on_script_change(intent.call_id, "")
            elif has_expired(intent):
                await self.end(intent, decision(), "Nobody approved this call before it expired.")
            elif await self._live.is_revoked(intent.token_ids):
                await self.end(intent, decision(), REVOKED)
            else:
                self._sweep_by(intent.expire_unix_nano)

    async def _all(self) -> AsyncIterator[StoredCall]:
        after = ""
        while page := await self._ledger.list_open(True, after, 200, bodies=False):
            for stored in page:
                yield stored
            after = page[-1].intent.call_id

    def _sweep_by(self, unix_nano: int) -> None:
        if (due := unix_nano / 1e9) < self._next_sweep:
            self._next_sweep = due
            self._sweep_moved.set()

    def _on_change(self, old: Snapshot, new: Snapshot) -> None:
        if revoked_between(old, new):
            self._sweep_by(0)


def child_timeline(telemetry: Telemetry, parent: record_pb2.Intent) -> Timeline:
    """For work that goes on under a call's span with no request of its own."""
    return telemetry.timeline("", {"traceparent": f"00-{parent.trace_id}-{parent.span_id}-01"})
