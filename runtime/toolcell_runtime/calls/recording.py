"""Writes a call to the ledger: its intent before it runs, and its outcome before the reply."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NewType
from weakref import WeakValueDictionary

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.approvals import not_pending
from toolcell_runtime.calls.checks import CheckedCall
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.floods import QUESTIONS_EVENT, FloodCounter
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.calls.request import EVERYTHING, Arguments, CallRequest, identify
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, overloaded
from toolcell_runtime.core.inner_calls import add_earlier_calls
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.store import Store

log = logging.getLogger(__name__)

_MAX_TURNED_AWAY_BYTES = 4096
_OUTCOME_WAIT_SECONDS = 5
_FILES_NOT_STORED = (
    "The contents of the returned files could not be stored, so asking for this call again gives "
    "only their names and hashes."
)

_Committed = NewType("_Committed", CheckedCall)


@dataclass(frozen=True, slots=True)
class RecordedCall:
    """A call whose intent is durable. Only `Recorder.begin` makes one, and only one can be run."""

    checked: _Committed


class OutcomeNotRecorded(RequestError):
    """The call has ended, and the ledger cannot be written just now. The write is being retried."""


class Recorder:
    """Records the calls of one runner. Every way in which a call can end has a method here.

    A write that claims a request id raises RequestExists if another replica has claimed it first.
    """

    def __init__(
        self,
        store: Store,
        live: LiveSnapshot,
        memory: MemoryBudget,
        on_stored: Callable[[Caller, int], None],
    ) -> None:
        self._on_stored = on_stored
        self._memory = memory
        self._ledger = store.ledger
        self._blobs = store.blobs
        self._restores = store.restores
        self._live = live
        self._floods = FloodCounter(store.ledger)
        self._questions = FloodCounter(store.ledger, QUESTIONS_EVENT, in_full=0)
        self._pending_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._retries = TaskSet()

    async def close(self) -> None:
        await self._floods.close()
        await self._questions.close()

    def count_question(self, intent: record_pb2.Intent, finding: str) -> None:
        """Counts a question about whether a call needs approval, by tool and by what was found."""
        # Only a tool that was found is named, since a caller can invent any number of names.
        key = f"{intent.tool} {finding}" if intent.tool_version else finding
        self._questions.count(intent.caller, key)

    async def begin(self, checked: CheckedCall, control: CallControl) -> RecordedCall:
        request = checked.request
        with control.timeline.phase("record_intent"):
            if request.approval:
                await self._decide(request, request.approval, None)
            else:
                await self._write_new(request, None, with_files=True)
        control.recorded.set()
        self._restores.refuse_if_holding()  # That write may be the first to notice a restore.
        return RecordedCall(_Committed(checked))

    async def finish(
        self, recorded: RecordedCall, result: CallResult, control: CallControl
    ) -> CallResult:
        call = identify(result.call, recorded.checked.request.intent)
        with control.timeline.phase("record_outcome"):
            try:
                blob_id = await self._blobs.put(recorded.checked.request.caller, result.files)
            except RequestError:  # The tool has run, so its outcome is recorded even without them.
                blob_id = ""
                call.notes.append(_FILES_NOT_STORED)
            sensitive = result.values.sensitive if result.values else ()
            await self._finish(control.request.caller, call, sensitive, blob_id, http=control.http)
        return result

    async def end_early(self, call: call_pb2.Call, control: CallControl) -> CallResult:
        """Records a call that is rejected or must wait for approval, however far it has got."""
        request = control.request
        identify(call, request.intent)
        if request.paused:
            add_earlier_calls(call, request.paused)
        with control.timeline.phase("record_outcome"):
            if control.recorded.is_set():
                await self._finish(request.caller, call)
            elif request.approval:
                await self._decide(request, request.approval, call)
            elif call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
                await self._hold_for_approval(call, control)
            else:
                # The tool may be served a moment later, so its absence uses up no request id.
                claim = call.outcome != call_pb2.OUTCOME_UNKNOWN_TOOL
                await self._write_new(request, call, claim=claim)
        return CallResult(call)

    async def turn_away(self, error: RequestError, control: CallControl) -> None:
        """Records a request that fails before anything ran. Its request id stays free."""
        request = control.request
        overload = error.code == ErrorCode.RESOURCE_EXHAUSTED
        outcome = call_pb2.OUTCOME_OVERLOADED if overload else call_pb2.OUTCOME_REJECTED
        call = identify(call_pb2.Call(outcome=outcome, error=str(error)), request.intent)
        if request.paused:
            add_earlier_calls(call, request.paused)
        if control.recorded.is_set():
            await self._finish(request.caller, call, release=not request.approval)
        elif request.approval:
            return  # It goes on waiting, and the approver gets the error.
        elif self._floods.count(request.intent.caller, error.reason):
            control.timeline.count_only()
        else:
            if request.arguments.size > _MAX_TURNED_AWAY_BYTES:
                control.request = request = replace(
                    request, arguments=Arguments(), sensitive=EVERYTHING
                )
            await self._write_new(request, call, claim=False)

    async def _hold_for_approval(self, call: call_pb2.Call, control: CallControl) -> None:
        """Up to a limit, so that one caller's calls cannot hide the others' from approvers."""
        request, most = control.request, self._live.current.policy.config.approvals.max_per_caller
        async with self._pending_locks.setdefault(request.caller.name, asyncio.Lock()):
            if await self._ledger.count_pending(request.caller.name) < most:
                return await self._write_new(request, call, with_files=True)
        message = (
            f"{most:,} calls of this caller already wait for approval (approvals.max_per_caller). "
            "Cancel one, or retry once some are decided."
        )
        error = overloaded("TOO_MANY_PENDING", message)
        await self.turn_away(error, control)
        raise error

    async def _write_new(
        self,
        request: CallRequest,
        ending: call_pb2.Call | None,
        *,
        with_files: bool = False,
        claim: bool = True,
    ) -> None:
        """Writes a call's intent, and its ending if it does not run now."""
        blob_id = await self._blobs.put(request.caller, request.files) if with_files else ""
        end_turn = await self._memory.turn_to_copy(request.caller.name, request.arguments.size)
        try:
            body = _body(request, blob_id)
            if ending is None:
                await self._ledger.begin(request.intent, body)
            else:
                await self._ledger.settle(request.intent, body, ending, claim=claim)
        finally:
            end_turn()
        self._on_stored(request.caller, request.arguments.size)

    async def _decide(
        self, request: CallRequest, approval: record_pb2.Approval, call: call_pb2.Call | None
    ) -> None:
        intent, runs = request.intent, request.paused.attempts if request.paused else 0
        if not await self._ledger.decide(intent.call_id, approval, call, runs):
            raise not_pending()

    async def _finish(
        self,
        caller: Caller,
        call: call_pb2.Call,
        sensitive: Sequence[str] = (),
        blob_id: str = "",
        release: bool = False,
        http: record_pb2.HttpRequests | None = None,
    ) -> None:
        async def write() -> None:
            if not await self._ledger.finish(
                call,
                sensitive=sensitive,
                release=release,
                blob_id=blob_id,
                http=http,
                on_stored=partial(self._on_stored, caller),
            ):
                # Another replica has marked it UNKNOWN, and the reply must agree with the ledger.
                message = "The runtime lost its lease mid-call. The tool may have run."
                unknown = call_pb2.Call(outcome=call_pb2.OUTCOME_UNKNOWN, error=message)
                call.CopyFrom(identify(unknown, call))

        async def keep_trying() -> None:
            while True:
                await asyncio.sleep(0.5)
                try:
                    return await write()
                except RequestError:
                    continue

        try:
            await write()
        except RequestError as error:
            log.error("The outcome of call %s is not recorded yet: %s", call.call_id, error)
            retry = self._retries.start(keep_trying())
            await asyncio.wait([retry], timeout=_OUTCOME_WAIT_SECONDS)
            if not retry.done():
                # Not UNAVAILABLE, which would tell the caller that nothing ran.
                raise OutcomeNotRecorded(
                    ErrorCode.INTERNAL,
                    "OUTCOME_NOT_RECORDED",
                    f"Call {call.call_id} has ended, but its outcome cannot be recorded yet. "
                    f"WaitCall returns it once it is. {error}",
                    call_id=call.call_id,
                ) from None
            retry.result()


def _body(request: CallRequest, blob_id: str) -> record_pb2.RequestBody:
    """It holds the files' names, sizes and hashes. Their contents are in the blob, if any."""
    body = record_pb2.RequestBody(
        request=request.envelope,
        sensitive=request.sensitive,
        fingerprint=request.fingerprint,
        blob_id=blob_id,
    )
    body.request.arguments_json = request.arguments.text
    body.request.dialect = request.arguments.dialect
    body.request.files.extend(request.file_hashes())
    return body
