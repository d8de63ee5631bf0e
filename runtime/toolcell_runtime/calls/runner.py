"""The path of every call, whichever RPC brought it. `_serve` reads top to bottom."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls.admission import Admission, ConcurrencyLimits, Ticket
from toolcell_runtime.calls.checks import approve, authorise, validate
from toolcell_runtime.calls.execution import Execution
from toolcell_runtime.calls.flight import CallRejected, Flight, stamp
from toolcell_runtime.calls.recording import Recorder, no_longer_pending
from toolcell_runtime.calls.registry import CallRegistry, CallTask
from toolcell_runtime.calls.repeats import validated_fingerprint
from toolcell_runtime.calls.workspaces import Workspaces, holder
from toolcell_runtime.catalog import Catalog, Tool
from toolcell_runtime.contracts import Values, redact
from toolcell_runtime.core.errors import ErrorCode, RequestError, unavailable
from toolcell_runtime.core.files import Files
from toolcell_runtime.policy.authentication import REVOKED
from toolcell_runtime.policy.policy import Policy
from toolcell_runtime.sandbox import Pool
from toolcell_runtime.store import RequestExists, Store, Stored
from toolcell_runtime.telemetry import Telemetry, Timeline

if TYPE_CHECKING:
    from toolcell_runtime.cluster.peers import Peers

log = logging.getLogger(__name__)

_REFUSED = (
    call_pb2.OUTCOME_UNKNOWN_TOOL,
    call_pb2.OUTCOME_INVALID_ARGUMENTS,
    call_pb2.OUTCOME_DENIED,
)


@dataclass
class CallRunner:
    catalog: Catalog
    policy: Policy
    store: Store
    pool: Pool
    admission: Admission
    workspaces: Workspaces
    telemetry: Telemetry
    peers: "Peers"
    draining: bool = False
    directory: CallRegistry = field(init=False)

    def __post_init__(self) -> None:
        self.directory = CallRegistry(self.store.ledger)
        self._record = Recorder(self.store.ledger, self.policy)
        self.store.ledger.on_lost(
            lambda lost: self.cancel_matching(lambda intent: intent.call_id == lost, "Lease lost.")
        )

    async def execute(self, flight: Flight) -> call_pb2.Call:
        request_id = flight.request.request_id
        try:
            while True:
                # Raised when another instance has claimed the request id since it was looked up.
                with contextlib.suppress(RequestExists):
                    first = await self._repeat(flight) if request_id else None
                    return first or await asyncio.shield(self._launch(flight))
        except asyncio.CancelledError:
            if not request_id:
                flight.cancel("The caller hung up.")
            raise
        finally:
            if flight.intent.call_id not in self.directory.flights:
                flight.timeline.finish(flight.intent, None)

    async def resume(self, stored: Stored, approval: record_pb2.Approval) -> call_pb2.Call:
        """Run an approved call. Returns once it has started, or has been refused after all."""
        intent = stored.intent
        if peer := await self.peers.find(holder(intent.workspace_id)):
            return await peer.resume(intent.call_id, approval)
        if intent.call_id in self.directory.flights or not stored.body:
            raise no_longer_pending(intent.call_id)
        request = stored.body.request
        files = Files.taken_from(request)
        caller = self.policy.caller_of(intent)
        flight = Flight(request, caller, self._after_approval(intent), files)
        flight.intent, flight.approval = intent, approval
        flight.known_sensitive = list(stored.body.sensitive)
        flight.fingerprint = stored.body.fingerprint
        task = self._launch(flight)
        started = asyncio.create_task(flight.recorded.wait())
        try:
            await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
        finally:
            started.cancel()
        return task.result() if task.done() else flight.stamp(call_pb2.Call())

    async def end_pending(
        self,
        intent: record_pb2.Intent,
        decision: record_pb2.Approval,
        outcome: call_pb2.Outcome.ValueType,
        why: str,
    ) -> bool:
        """End a call that waits for approval, unrun. False if it no longer waits."""
        call = stamp(call_pb2.Call(outcome=outcome, error=why), intent)
        if ended := await self.store.ledger.decide(intent.call_id, decision, call):
            self._after_approval(intent).finish(intent, call)
        return ended

    async def cancel(self, call_id: str, reason: str) -> None:
        """End the call wherever it is. One that has ended is left as it is."""
        if call_id in self.directory.flights:
            flight, task = self.directory.flights[call_id]
            flight.cancel(reason)
            await asyncio.wait([task])
        if not (stored := await self.store.ledger.get(call_id)):
            return
        if stored.call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
            withdrawal = record_pb2.Approval(comment=reason, time_unix_nano=time.time_ns())
            if not await self.end_pending(
                stored.intent, withdrawal, call_pb2.OUTCOME_CANCELLED, reason
            ):
                await self.cancel(call_id, reason)
        elif stored.call.fallback_call_id:  # It answers for this call, and may await approval.
            await self.cancel(stored.call.fallback_call_id, reason)
        elif not stored.call.outcome and (peer := await self.peers.find(stored.instance_id)):
            await peer.cancel(call_id, reason)

    def cancel_matching(self, matches: Callable[[record_pb2.Intent], bool], reason: str) -> None:
        for flight, _ in self.directory.flights.values():
            if matches(flight.intent):
                flight.cancel(reason)

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuse new calls, and give the rest until the drain time has passed or `hurry` is set."""
        self.draining = True
        deadline = time.monotonic() + self.admission.config.drain_seconds
        while self.directory.flights:
            if hurry.is_set() or time.monotonic() >= deadline:
                self.cancel_matching(lambda _: True, "The runtime was stopped.")
            await asyncio.sleep(0.02)
        await self._record.close()

    def check_open(self) -> None:
        if self.draining:
            raise unavailable("DRAINING", "This runtime is stopping. Try again.")

    async def _repeat(self, flight: Flight) -> call_pb2.Call | None:
        """The answer to the first call with this one's request id, if there was one."""
        request_id = flight.request.request_id
        if not (first := await self.directory.find_request(flight.caller, request_id)):
            return None
        call_id = first.intent.call_id
        try:
            if not await self._is_repeat(flight, first):
                raise _request_id_used(request_id, first)
        except RequestError as refusal:
            flight.sensitive_arguments = [""]
            await self._record.refusal(flight, refusal)
            flight.timeline.finish(flight.intent, None, status=refusal.code.name)
            raise
        if flight.listener:
            flight.listener.started(call_id)
        return await self.directory.wait(call_id, through_approval=False)

    async def _is_repeat(self, flight: Flight, first: Flight | Stored) -> bool:
        if isinstance(first, Flight):
            seen, earlier = first.fingerprint, (first.request, first.message, first.file_hashes())
        elif body := first.body:
            seen, earlier = body.fingerprint, (body.request, None, list(body.request.files))
        else:
            return False
        if seen == flight.fingerprint:
            return True
        tool = self.catalog.tools.get(flight.request.tool)
        if not tool or tool.name != first.intent.tool or not flight.caller.may_call(tool.name):
            return False
        self.policy.throttle(flight.caller)  # Validation has a cost.
        now = await validated_fingerprint(
            tool.contract, flight.request, flight.message, flight.file_hashes()
        )
        return now is not None and now == await validated_fingerprint(tool.contract, *earlier)

    def _launch(self, flight: Flight) -> CallTask:
        self.check_open()
        if flight.listener:
            flight.listener.started(flight.intent.call_id)
        return self.directory.launch(flight, self._live(flight))

    async def _live(self, flight: Flight) -> call_pb2.Call:
        """However the call ends, the ledger and then the trace hear of it."""
        # Until a contract says which arguments are sensitive, any of them may be.
        flight.mark_sensitive([""] if self.catalog.any_sensitive else [])
        answer: call_pb2.Call | None = None
        try:
            try:
                call, answer = await self._serve(flight)
            except CallRejected as not_run:
                call = not_run.call
            except RequestError as refusal:
                await self._record.refusal(flight, refusal)
                raise
            except RequestExists:
                raise
            except Exception:
                log.exception("Call %s met a fault in the runtime", flight.intent.call_id)
                message = "The runtime met a fault of its own. The tool may have run."
                call = call_pb2.Call(outcome=call_pb2.OUTCOME_UNKNOWN, error=message)
            await self._record.outcome(flight, flight.stamp(call))
        except RequestError as refusal:
            flight.timeline.finish(flight.intent, None, status=refusal.code.name)
            raise
        if call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
            self.policy.announce(flight.intent)
        flight.timeline.finish(flight.intent, call, content=lambda: _content(flight, call))
        return answer or call

    async def _serve(self, flight: Flight) -> tuple[call_pb2.Call, call_pb2.Call | None]:
        """The call as it ended, and a fallback's answer if one stands in for it."""
        if not flight.approval:
            self.policy.throttle(flight.caller)
        if flight.request.tool not in self.catalog.tools:
            await self.catalog.refresh()  # It may have been written a moment ago.
        tool, arguments = await self._clear(flight)
        with self.workspaces.using(flight) as workspace:
            async with self._turn(flight, tool):
                if self.catalog.tools.get(tool.name) is not tool:  # Reloaded during the wait.
                    tool, arguments = await self._clear(flight)
                if not workspace:
                    self.pool.expect(tool.spec)  # Its check of a sandbox overlaps the commit.
                await self._record.intent(flight)
                self.store.restores.refuse_if_holding()  # That write may be the first to notice.
                execution = Execution(flight, tool, arguments, self.pool)
                call = await execution.run(workspace)
        if execution.transient and tool.grant.fallback and not flight.intent.fallback_for:
            return call, await self._fall_back(flight, tool.grant.fallback, call)
        return call, None

    async def _clear(self, flight: Flight) -> tuple[Tool, Values]:
        if flight.request.request_id:
            _ = flight.fingerprint  # Of the request as it came, before validation rewrites it.
        with flight.timeline.phase("authorise"):
            if await self.policy.revoked(flight.caller.token_ids):
                raise CallRejected(call_pb2.OUTCOME_DENIED, REVOKED)
            if flight.caller.roster is not self.policy.gate.roster:
                flight.caller = self.policy.caller_of(flight.intent)
            tool = await authorise(flight, self.catalog, self.store.ledger)
        with flight.timeline.phase("validate"):
            arguments = await validate(flight, tool)
        with flight.timeline.phase("policy"):
            approve(flight, tool, arguments, self.policy)
        return tool, arguments

    @contextlib.asynccontextmanager
    async def _turn(self, flight: Flight, tool: Tool) -> AsyncIterator[None]:
        lanes: ConcurrencyLimits = (
            ((tool.name, cap),) if (cap := tool.grant.max_concurrency) else ()
        )
        memory = tool.spec.limits.memory_mib
        if workspace_id := flight.request.workspace_id:
            lanes, memory = (*lanes, (workspace_id, 1)), 0
        size = len(flight.request.arguments_json) + (flight.files_in.size if flight.files_in else 0)
        ticket = Ticket(flight.caller.name, memory, lanes, size)
        with flight.timeline.phase("queue"), flight.interruptible():
            await self.admission.enter(ticket)
        try:
            yield
        finally:
            self.admission.leave(ticket)

    async def _fall_back(
        self, failed: Flight, tool: str, call: call_pb2.Call
    ) -> call_pb2.Call | None:
        """The failed call stays open meanwhile, so that a repeat of it gets this answer too."""
        request = runtime_pb2.ExecuteRequest()
        request.CopyFrom(failed.request)
        request.tool, request.request_id, request.workspace_id = tool, "", ""
        timeline = self._continue(failed.intent)
        flight = Flight(request, failed.caller, timeline, failed.files_in)
        flight.intent.fallback_for = failed.intent.call_id
        flight.known_sensitive = failed.sensitive_arguments
        failed.cancelled.add_done_callback(lambda reason: flight.cancel(reason.result()))
        try:
            answer = await self._launch(flight)
        except RequestError:
            return None
        if answer.outcome in _REFUSED:
            # As the answer, it would say that nothing ran and hide the tool's own error.
            outcome = call_pb2.Outcome.Name(answer.outcome).removeprefix("OUTCOME_")
            call.error += f"\nIts fallback was refused as {outcome}, in call {answer.call_id}."
            return None
        call.fallback_call_id = answer.call_id
        return answer

    def _after_approval(self, intent: record_pb2.Intent) -> Timeline:
        timeline = self._continue(intent)
        timeline.add("approval", intent.time_unix_nano, time.time_ns())
        return timeline

    def _continue(self, intent: record_pb2.Intent) -> Timeline:
        parent = f"00-{intent.trace_id}-{intent.span_id}-01"
        return self.telemetry.timeline("", {"traceparent": parent})


def _request_id_used(request_id: str, first: Flight | Stored) -> RequestError:
    call_id = first.intent.call_id
    erased = isinstance(first, Stored) and not first.body
    how = "whose arguments are erased" if erased else "which has another tool, arguments or files"
    message = (
        f"request_id {request_id!r} belongs to call {call_id}, {how}. That call may have run, and "
        "GetCall gives its outcome. Use a new request_id only for a call that should run as well."
    )
    return RequestError(ErrorCode.ALREADY_EXISTS, "REQUEST_ID_USED", message, call_id=call_id)


def _content(flight: Flight, call: call_pb2.Call) -> tuple[bytes, bytes]:
    return (
        redact(flight.request.arguments_json.encode(), flight.sensitive_arguments),
        redact(call.result_json.encode(), flight.result.sensitive if flight.result else []),
    )
