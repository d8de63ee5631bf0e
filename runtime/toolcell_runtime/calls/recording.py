"""Writes each step of a call to the ledger: no record, no run, and no reply."""

import asyncio
import logging
from collections import defaultdict

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.flight import Flight
from toolcell_runtime.calls.floods import FloodCounter
from toolcell_runtime.core.errors import ErrorCode, RequestError, overloaded
from toolcell_runtime.policy.policy import Policy
from toolcell_runtime.store import Ledger

log = logging.getLogger(__name__)

_MAX_REFUSED_ARGUMENTS = 4096
_OUTCOME_PATIENCE_SECONDS = 5


def no_longer_pending(call_id: str) -> RequestError:
    message = f"Call {call_id} no longer waits for approval."
    return RequestError(ErrorCode.FAILED_PRECONDITION, "NOT_PENDING", message)


class Recorder:
    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self._ledger = ledger
        self._policy = policy
        self._parking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._late: set[asyncio.Task[None]] = set()
        self._floods = FloodCounter(ledger)

    async def close(self) -> None:
        await self._floods.close()

    async def intent(self, flight: Flight) -> None:
        with flight.timeline.phase("record_intent"):
            if flight.approval:
                await self._decide(flight, flight.approval, None)
            else:
                await self._ledger.begin(flight.intent, _body(flight))
        flight.recorded.set()

    async def outcome(self, flight: Flight, call: call_pb2.Call) -> None:
        with flight.timeline.phase("record_outcome"):
            if flight.recorded.is_set():
                await self._finish(flight, call)
            elif flight.approval:
                await self._decide(flight, flight.approval, call)
            elif call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
                await self._park(flight, call)
            else:
                # The tool may be served a moment later, so its absence uses up no request id.
                claim = call.outcome != call_pb2.OUTCOME_UNKNOWN_TOOL
                body = _body(flight, content=False)
                await self._ledger.settle(flight.intent, body, call, claim=claim)

    async def refusal(self, flight: Flight, refusal: RequestError) -> None:
        """Nothing ran and the caller gets an error, so the request id stays free."""
        overload = refusal.code == ErrorCode.RESOURCE_EXHAUSTED
        outcome = call_pb2.OUTCOME_OVERLOADED if overload else call_pb2.OUTCOME_REJECTED
        call = flight.stamp(call_pb2.Call(outcome=outcome, error=str(refusal)))
        if flight.recorded.is_set():
            await self._finish(flight, call, release=not flight.approval)
        elif flight.approval:
            return  # It goes on waiting, and the approver gets the error.
        elif self._floods.count(flight.intent.caller, refusal.reason):
            flight.timeline.count_only()
        else:
            body = _body(flight, content=False)
            if len(body.request.arguments_json) > _MAX_REFUSED_ARGUMENTS:
                body.request.arguments_json = ""
                body.sensitive[:] = [""]
            await self._ledger.settle(flight.intent, body, call, claim=False)

    async def _park(self, flight: Flight, call: call_pb2.Call) -> None:
        """Up to a cap, so that one caller cannot bury the others' calls under its own."""
        caller, most = flight.intent.caller, self._policy.config.approvals.max_per_caller
        async with self._parking[caller]:
            if await self._ledger.count_pending(caller) < most:
                return await self._ledger.settle(flight.intent, _body(flight), call)
        message = (
            f"{most:,} calls of this caller already wait for approval (approvals.max_per_caller). "
            "Cancel one, or retry once some are decided."
        )
        refusal = overloaded("TOO_MANY_PENDING", message)
        await self.refusal(flight, refusal)
        raise refusal

    async def _decide(
        self, flight: Flight, approval: record_pb2.Approval, call: call_pb2.Call | None
    ) -> None:
        if not await self._ledger.decide(flight.intent.call_id, approval, call):
            raise no_longer_pending(flight.intent.call_id)

    async def _finish(self, flight: Flight, call: call_pb2.Call, release: bool = False) -> None:
        async def write() -> None:
            sensitive = flight.result.sensitive if flight.result else ()
            if not await self._ledger.finish(call, sensitive=sensitive, release=release):
                # The reply must say what the ledger says.
                message = "The runtime lost its lease mid-call. The tool may have run."
                unknown = call_pb2.Call(outcome=call_pb2.OUTCOME_UNKNOWN, error=message)
                call.CopyFrom(flight.stamp(unknown))

        async def keep_trying() -> None:
            while True:
                await asyncio.sleep(0.5)
                try:
                    return await write()
                except RequestError:
                    continue

        try:
            await write()
        except RequestError as refusal:
            log.error("The outcome of call %s is not recorded yet: %s", call.call_id, refusal)
            late = asyncio.create_task(keep_trying())
            self._late.add(late)
            late.add_done_callback(self._late.discard)
            await asyncio.wait([late], timeout=_OUTCOME_PATIENCE_SECONDS)
            if not late.done():
                # Not UNAVAILABLE, which would tell the caller that nothing ran.
                raise RequestError(
                    ErrorCode.INTERNAL,
                    "OUTCOME_NOT_RECORDED",
                    f"Call {call.call_id} has ended, but its outcome cannot be recorded yet. "
                    f"WaitCall returns it once it is. {refusal}",
                    call_id=call.call_id,
                ) from None
            late.result()


def _body(flight: Flight, content: bool = True) -> record_pb2.RequestBody:
    body = record_pb2.RequestBody(request=flight.request, sensitive=flight.sensitive_arguments)
    if flight.files_in:
        body.request.files.extend(flight.files_in.describe(content=content and flight.inline_files))
    if flight.request.request_id:
        body.fingerprint = flight.fingerprint
    return body
