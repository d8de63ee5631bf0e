"""Finds a call by its id or its request id, whether it is in hand here or only in the ledger."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from toolcell.backoff import backoff_seconds
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.flight import Flight
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import not_found
from toolcell_runtime.core.people import person
from toolcell_runtime.store import Ledger, Stored

_SLOWEST_POLL_SECONDS = 0.25
_OPEN = (call_pb2.OUTCOME_UNSPECIFIED, call_pb2.OUTCOME_PENDING_APPROVAL)

CallTask = asyncio.Task[call_pb2.Call]


def owns(caller: Caller, intent: record_pb2.Intent) -> bool:
    """A service sees the calls of all its end users, unless it names one or ought to."""
    sees_all = not caller.end_user and not caller.lacks_end_user
    return intent.caller == caller.name and (sees_all or caller.person == person(intent.end_user))


class CallRegistry:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.flights: dict[str, tuple[Flight, CallTask]] = {}
        self._requests: dict[tuple[str, str, str], Flight] = {}

    def launch(self, flight: Flight, life: Coroutine[Any, Any, call_pb2.Call]) -> CallTask:
        """A task of its own, so that a caller who hangs up cannot leave the record half-made."""
        intent = flight.intent
        request = intent.caller, person(intent.end_user), intent.request_id
        task = asyncio.create_task(life)
        self.flights[intent.call_id] = flight, task
        if intent.request_id:
            self._requests[request] = flight

        def land(_: CallTask) -> None:
            del self.flights[intent.call_id]
            if self._requests.get(request) is flight:
                del self._requests[request]
            if not task.cancelled():
                task.exception()  # Whoever still waits is told; nobody may be.

        task.add_done_callback(land)
        return task

    async def find_request(self, caller: Caller, request_id: str) -> Flight | Stored | None:
        """The call that has used this request id."""
        key = caller.name, caller.person, request_id
        if key not in self._requests and (
            stored := await self._ledger.find_request(caller.name, caller.end_user, request_id)
        ):
            return stored
        return self._requests.get(key)

    async def intent(
        self, call_id: str, visible: Callable[[record_pb2.Intent], bool]
    ) -> record_pb2.Intent:
        """Somebody else's call is refused in the same words as one that does not exist."""
        found = self.flights[call_id][0] if call_id in self.flights else await self._stored(call_id)
        if not visible(found.intent):
            raise not_found("call", call_id)
        return found.intent

    async def get(self, call_id: str) -> call_pb2.Call:
        if call_id in self.flights:
            return self.flights[call_id][0].stamp(call_pb2.Call())
        call = (await self._stored(call_id)).call
        return await self.get(call.fallback_call_id) if call.fallback_call_id else call

    async def wait(self, call_id: str, *, through_approval: bool) -> call_pb2.Call:
        unfinished = _OPEN if through_approval else _OPEN[:1]
        polls = 0
        while True:
            if call_id in self.flights:
                flight, task = self.flights[call_id]
                await asyncio.wait([task])
                # A first try that was turned away left no call to find, so share its refusal.
                if not flight.approval and (call := task.result()).outcome not in unfinished:
                    return call
            call = await self.get(call_id)
            if call.outcome not in unfinished:
                return call
            # Another instance may end it, and the ledger is all that the two share.
            await asyncio.sleep(backoff_seconds(polls, 0.02, _SLOWEST_POLL_SECONDS))
            polls += 1

    async def _stored(self, call_id: str) -> Stored:
        if len(call_id) > 128 or not (stored := await self._ledger.get(call_id)):
            raise not_found("call", call_id)
        return stored
