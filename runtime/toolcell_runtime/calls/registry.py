"""Finds a call by its id or its request id, whether it is active here or only in the ledger."""

import asyncio
from collections.abc import Callable, Coroutine
from copy import deepcopy
from typing import Any, NamedTuple

from toolcell.backoff import backoff_seconds
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.approvals import not_pending
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.calls.request import CallRequest, identify
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import not_found
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES
from toolcell_runtime.core.outcomes import OPEN
from toolcell_runtime.core.people import person
from toolcell_runtime.store import BlobStore, Ledger, StoredCall

_FIRST_POLL_SECONDS = 0.02
_SLOWEST_POLL_SECONDS = 0.25


class ActiveCall(NamedTuple):
    control: CallControl
    task: asyncio.Task[CallResult]


class CallRegistry:
    """Holds the task of each call that is queued or running on this replica."""

    def __init__(self, ledger: Ledger, blobs: BlobStore, memory: MemoryBudget) -> None:
        self._memory = memory
        self._ledger = ledger
        self._blobs = blobs
        self.active: dict[str, ActiveCall] = {}
        self._by_request_id: dict[tuple[str, str, str], CallControl] = {}

    def start(
        self, control: CallControl, work: Coroutine[Any, Any, CallResult]
    ) -> asyncio.Task[CallResult]:
        """A task of its own, so that a caller who hangs up cannot leave the record half-made."""
        intent = control.request.intent
        key = intent.caller, person(intent.end_user), intent.request_id
        task = asyncio.create_task(work)
        self.active[intent.call_id] = ActiveCall(control, task)
        if intent.request_id:
            self._by_request_id[key] = control

        def forget(_: object) -> None:
            del self.active[intent.call_id]
            if self._by_request_id.get(key) is control:
                del self._by_request_id[key]
            if not task.cancelled():
                task.exception()  # Or asyncio would log it when nobody waits any longer.

        task.add_done_callback(forget)
        return task

    def cancel_matching(self, matches: Callable[[record_pb2.Intent], bool], reason: str) -> None:
        for control, _ in self.active.values():
            if matches(control.request.intent):
                control.cancel(reason)

    async def find_request(
        self, caller: Caller, request_id: str
    ) -> CallRequest | StoredCall | None:
        """The call that has used this request id."""
        key = caller.name, caller.person, request_id
        if key not in self._by_request_id and (
            stored := await self._ledger.find_request(caller.name, caller.end_user, request_id)
        ):
            return stored
        control = self._by_request_id.get(key)
        return control.request if control else None

    async def is_own(self, call_id: str, caller: Caller) -> bool:
        """Whether the caller made the call. Raises RequestError if there is no such call.

        A service owns the calls of all its end users, unless it names one or is required to.
        """
        active = self.active.get(call_id)
        intent = (active.control.request if active else await self._stored(call_id)).intent
        all_users = not caller.end_user and not caller.lacks_end_user
        same_user = caller.person == person(intent.end_user)
        return intent.caller == caller.name and (all_users or same_user)

    async def require_own(self, call_id: str, caller: Caller) -> None:
        """Somebody else's call is refused in the same words as one that does not exist."""
        if not await self.is_own(call_id, caller):
            raise not_found("call", call_id)

    async def result(self, call_id: str) -> CallResult:
        """How the call stands now."""
        while not (active := self.active.get(call_id)):
            result = await self._read(await self._stored(call_id), MAX_INLINE_FILE_BYTES)
            if not (call_id := result.call.fallback_call_id):
                return result
        return CallResult(identify(call_pb2.Call(), active.control.request.intent))

    async def wait_for_result(
        self, call_id: str, through_approval: bool, max_file_bytes: int = MAX_INLINE_FILE_BYTES
    ) -> CallResult:
        """Files of more than `max_file_bytes` together are not fetched from the store."""
        unfinished = OPEN if through_approval else (call_pb2.OUTCOME_UNSPECIFIED,)
        polls = 0
        while True:
            if active := self.active.get(call_id):
                await asyncio.wait([active.task])
                # A request that was turned away left no call to find, so its error is raised here.
                # An approver's error is not the caller's, whose call goes on waiting.
                if not active.control.request.approval:
                    final = active.task.result().final
                    if final.call.outcome not in unfinished:
                        return CallResult(final.call, files=final.files)
            # Bodies can be large, so a poll reads only how the call stands.
            stored = None if call_id in self.active else await self._stored(call_id)
            if stored and stored.call.outcome not in unfinished:
                result = await self._read(stored, max_file_bytes)
                if not (call_id := result.call.fallback_call_id):
                    return result
                continue
            # Another replica may end it, and the ledger is all that the two share.
            await asyncio.sleep(backoff_seconds(polls, _FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS))
            polls += 1

    async def _read(self, stored: StoredCall, max_file_bytes: int) -> CallResult:
        """Reads the call's bodies in a turn, and its files unless a fallback answers for it."""
        intent = stored.intent
        size = await self._ledger.body_bytes(intent.call_id)
        end_turn = await self._memory.turn_to_copy(intent.caller, size)
        try:
            stored = await self._stored(intent.call_id, bodies=True)
            call, blob_id = stored.call, stored.blob_id
            del stored  # It holds the arguments too.
            fits = sum(file.size for file in call.files) <= max_file_bytes
            if blob_id and fits and not call.fallback_call_id:
                return CallResult(call, files=await self._blobs.load(blob_id, call.files))
            return CallResult(call)
        finally:
            end_turn()

    async def files_sent(self, body: record_pb2.RequestBody) -> Files | None:
        """The files of a call that waits for approval, with their contents."""
        if not body.blob_id:  # They are all empty, or release 0.1.0 kept them in the body.
            return Files.taken_from(deepcopy(body.request))
        if files := await self._blobs.load(body.blob_id, body.request.files):
            return files
        raise not_pending("cannot run, since the key to its files was retired")

    async def _stored(self, call_id: str, bodies: bool = False) -> StoredCall:
        if len(call_id) > 128 or not (stored := await self._ledger.get(call_id, bodies)):
            raise not_found("call", call_id)
        return stored
