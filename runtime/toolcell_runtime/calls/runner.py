"""The path of every call, whichever transport brought it. `CallRunner._run` is all of it."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

from toolcell import Outcome
from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls.admission import Admission
from toolcell_runtime.calls.approvals import PendingCalls, not_pending
from toolcell_runtime.calls.changed_tools import withdraw_changed_tools
from toolcell_runtime.calls.checks import CheckedCall, Checker
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.execution import Execution
from toolcell_runtime.calls.fallback import fall_back_if_needed
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.calls.queueing import admitted
from toolcell_runtime.calls.quotas.meter import Meter
from toolcell_runtime.calls.quotas.quotas import Quotas
from toolcell_runtime.calls.recording import OutcomeNotRecorded, RecordedCall, Recorder
from toolcell_runtime.calls.registry import CallRegistry
from toolcell_runtime.calls.repeats import require_repeat
from toolcell_runtime.calls.request import Arguments, CallRequest, identify, script_tools_in
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.calls.scripts.pauses import Pauses
from toolcell_runtime.calls.scripts.script import Script
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot
from toolcell_runtime.calls.stale import cancel_stale_calls
from toolcell_runtime.calls.workspaces.workspace import Workspace
from toolcell_runtime.calls.workspaces.workspaces import Workspaces
from toolcell_runtime.contracts import redact
from toolcell_runtime.core.budget import Reservation
from toolcell_runtime.core.caller import SCRIPT_TOOL, Caller
from toolcell_runtime.core.errors import (
    ErrorCode,
    RequestError,
    draining,
)
from toolcell_runtime.core.inner_calls import waiting_for
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES, MAX_STREAMED_FILE_BYTES
from toolcell_runtime.sandbox import Pool
from toolcell_runtime.store import RequestExists, Store, StoredCall
from toolcell_runtime.telemetry import Telemetry

log = logging.getLogger(__name__)


class CallRunner:
    """Runs this replica's calls, each as a task of its own.

    A request id runs at most once. However a call ends, the ledger has its outcome before the
    caller does. A RequestError means that nothing ran, unless it is OutcomeNotRecorded.
    """

    def __init__(
        self,
        live: LiveSnapshot,
        store: Store,
        pool: Pool,
        telemetry: Telemetry,
        pending: PendingCalls,
    ) -> None:
        self.memory = MemoryBudget()
        self.registry = CallRegistry(store.ledger, store.blobs, self.memory)
        self.admission = Admission(live.current.config.queue, pool.memory_bytes)
        pool.on_memory_change = self.admission.set_host_memory
        self.quotas = Quotas(Meter(live, store), telemetry)
        self.workspaces = Workspaces(live, store, pool, self.admission, self.quotas)
        self.pauses = Pauses(store.ledger, pending, self.resume)
        self.draining = False
        self._live = live
        self._ledger = store.ledger
        self._pool = pool
        self._telemetry = telemetry
        self._pending = pending
        self._checker = Checker(live, store.ledger, self.workspaces.opened_for)
        self._recorder = Recorder(store, live, self.memory, self.quotas.meter.count_stored)
        live.subscribe(self._on_change)
        store.ledger.on_lost(self._on_lease_lost)

    async def _run(self, control: CallControl) -> CallResult:
        """The whole life of a call. A step that ends it early raises."""
        self.quotas.require_allowance(control.request)
        checked = await self._checker.check(control)
        async with (
            self.quotas.holding_call(control),
            self.workspaces.using(control) as workspace,
            admitted(self.admission, checked, control, workspace),
        ):
            checked = await self._recheck(checked, control, workspace)
            self._wake_sandbox(checked, workspace)
            recorded = await self._recorder.begin(checked, control)
            result = await self._run_tool(recorded, control, workspace)
        result = await fall_back_if_needed(checked, result, control, self._start, self._telemetry)
        return await self._recorder.finish(recorded, result, control)

    async def _recheck(
        self, checked: CheckedCall, control: CallControl, workspace: Workspace | None
    ) -> CheckedCall:
        """The policy, the quotas and the workspace may have changed while the call queued."""
        checked = await self._checker.recheck_if_stale(checked, control)
        self.quotas.require_allowance(checked.request)
        if workspace:
            access = checked.snapshot.policy.access
            workspace.require_may_run(checked.tool, checked.request.caller, access)
        return checked

    def _wake_sandbox(self, checked: CheckedCall, workspace: Workspace | None) -> None:
        """The sandbox then wakes while the intent is being committed."""
        if not workspace:
            self._pool.expect(checked.tool.spec)
        elif workspace.sandbox:
            workspace.sandbox.expect()

    async def _run_tool(
        self, recorded: RecordedCall, control: CallControl, workspace: Workspace | None
    ) -> CallResult:
        checked, script = recorded.checked, None
        if checked.tool.name == SCRIPT_TOOL:
            script = Script(
                checked, control, self._start, self.registry, self._ledger, self._telemetry
            )
        execution = Execution(recorded, control, self._pool, self.memory, workspace, script)
        result = await (script.run(execution.run) if script else execution.run())
        self.quotas.count_call(checked.request, result.call)
        withdraw_changed_tools(self._live, checked.tool, result.call.stdout)
        return result

    async def execute(self, control: CallControl) -> CallResult:
        """Run `control.request`, or join the call that has its request id."""
        intent = control.request.intent
        control.replying = control.replying or asyncio.current_task()
        try:
            while True:
                # Raised when another replica has claimed the request id since it was looked up.
                with contextlib.suppress(RequestExists):
                    if intent.request_id and (first := await self._join(control)):
                        return first
                    return await asyncio.shield(self._start(control))
        except asyncio.CancelledError:
            if not intent.request_id:
                control.cancel("The caller hung up.")
            raise
        finally:
            if intent.call_id not in self.registry.active:
                control.timeline.finish(intent, None)

    async def needs_approval(self, control: CallControl) -> bool:
        """Whether the call would wait for a person. It is checked and counted, but not run."""
        self._refuse_if_draining()
        try:
            with self._holding_arguments(control):
                await self._checker.check(control)
            finding = "ALLOWED"
        except CallRejected as rejected:
            finding = str(Outcome.from_proto(rejected.call.outcome))
        except RequestError as error:
            self._recorder.count_question(control.request.intent, error.reason)
            raise
        self._recorder.count_question(control.request.intent, finding)
        return finding == Outcome.PENDING_APPROVAL

    async def resume(self, stored: StoredCall, approval: record_pb2.Approval) -> call_pb2.Call:
        """Run an approved call or a paused script. Returns once it has started or been rejected."""
        intent = stored.intent
        script = await self.pauses.require_script_open(intent) if intent.parent_call_id else None
        files = await self.registry.files_sent(stored.body) if stored.body else None
        if intent.call_id in self.registry.active or not stored.body:
            raise not_pending()
        caller = self._live.current.policy.caller_of(intent)
        request = CallRequest.stored(intent, stored.body, caller, approval, files)
        request = replace(request, paused=stored.call if stored.is_paused else None)
        if script:  # So that its fallback, too, is among the script's tools.
            request = replace(request, script_tools=script_tools_in(script.request))
        control = CallControl(request, self._pending.timeline_after_wait(intent))
        task = self._start(control)
        started = asyncio.create_task(control.recorded.wait())
        try:
            await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
        finally:
            started.cancel()
        return task.result().final.call if task.done() else identify(call_pb2.Call(), intent)

    async def cancel(self, call_id: str, reason: str) -> StoredCall | None:
        """End a call unless it has ended. If another replica runs it, returns it instead."""
        if active := self.registry.active.get(call_id):
            active.control.cancel(reason)
            await asyncio.wait([active.task])
        if not (stored := await self._ledger.get(call_id)):
            return None
        if stored.is_paused:
            ended = await self.pauses.end(stored, reason, call_pb2.OUTCOME_CANCELLED)
            return None if ended else await self.cancel(call_id, reason)
        if stored.call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
            ended = await self._pending.withdraw(stored.intent, reason)
            return None if ended else await self.cancel(call_id, reason)
        if stored.call.fallback_call_id:  # It answers for this call, and may wait for approval.
            return await self.cancel(stored.call.fallback_call_id, reason)
        return None if stored.call.outcome else stored

    async def open_workspace(self, caller: Caller, tool: str, snapshot_id: str = "") -> Workspace:
        self._refuse_if_draining()
        self._checker.throttle(caller)
        self.quotas.require_store_room()
        return await self.workspaces.open(caller, tool, snapshot_id)

    async def snapshot_workspace(self, caller: Caller, workspace_id: str) -> runtime_pb2.Snapshot:
        self._refuse_if_draining()
        self._checker.throttle(caller)
        self.quotas.require_storage(caller.account)
        return await self.workspaces.snapshot(workspace_id, caller)

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuse new calls, and give the rest until the drain time has passed or `hurry` is set."""
        self.draining = True
        self.workspaces.running.drain()
        deadline = time.monotonic() + self.admission.config.drain_seconds
        while self.registry.active:
            if hurry.is_set() or time.monotonic() >= deadline:
                self.registry.cancel_matching(lambda _: True, "The runtime was stopped.")
            await asyncio.sleep(0.02)
        await self.pauses.close()
        await self.workspaces.running.close_all()
        await self._recorder.close()

    async def _join(self, control: CallControl) -> CallResult | None:
        """The answer to the first call with this request id, if there was one."""
        try:
            with self._holding_arguments(control):
                if not (first_id := await self._find_first(control)):
                    return None
        except RequestError as error:
            if error.code != ErrorCode.UNAVAILABLE:  # Else the ledger itself has failed.
                await self._recorder.turn_away(error, control)
            control.timeline.finish(control.request.intent, None, status=error.code.name)
            raise
        control.request = replace(control.request, arguments=Arguments())  # The wait can be long.
        if control.sink:
            control.sink.started(first_id)
        most = MAX_STREAMED_FILE_BYTES if control.sink else MAX_INLINE_FILE_BYTES
        first = await self.registry.wait_for_result(
            first_id, through_approval=False, max_file_bytes=most
        )
        await self.memory.turn_to_reply(control.request.caller.name, first.answer_bytes)
        return first

    async def _find_first(self, control: CallControl) -> str:
        """The id of the call that this request repeats. Raises RequestError if they differ."""
        if not control.request.fingerprint:
            control.request = await control.request.with_fingerprint()
        request = control.request
        first = await self.registry.find_request(request.caller, request.intent.request_id)
        if not first:
            return ""
        await require_repeat(request, first, self._live.current.catalog, self._checker.throttle)
        return first.intent.call_id

    def _start(self, control: CallControl) -> asyncio.Task[CallResult]:
        """Starts a call's task. It gets only `control`, so that replaced arguments are freed."""
        request = control.request
        if not control.script_ticket:  # A script that is running may finish.
            self._refuse_if_draining()
        if control.sink:
            control.sink.started(request.intent.call_id)
        task = self.registry.start(control, self._run_and_trace(control))
        if request.intent.tool == SCRIPT_TOOL or request.intent.parent_call_id:
            task.add_done_callback(lambda _: self._review_script(control.request, task))
        return task

    def _review_script(self, request: CallRequest, ended: asyncio.Task[CallResult]) -> None:
        """Lets a script go on after its approved call, or looks at the calls it left waiting."""
        if request.approval and request.intent.parent_call_id:
            self.pauses.review_soon(request.intent.parent_call_id)
        elif not (ended.cancelled() or ended.exception()) and waiting_for(ended.result().call):
            self.pauses.review_soon(request.intent.call_id)

    async def _run_and_trace(self, control: CallControl) -> CallResult:
        try:
            result = await self._run_or_record_early_end(control)
        except RequestError as error:
            control.timeline.finish(control.request.intent, None, status=error.code.name)
            raise
        request = control.request
        if result.call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL and not result.call.attempts:
            self._pending.announce(request.intent)
        control.timeline.finish(
            request.intent, result.call, content=lambda: _content(request, result)
        )
        return result

    async def _run_or_record_early_end(self, control: CallControl) -> CallResult:
        try:
            with self._holding_arguments(control):
                return await self._run(control)
        except (RequestExists, OutcomeNotRecorded):
            raise
        except RequestError as error:
            await self._recorder.turn_away(error, control)
            raise
        except CallRejected as rejected:
            call = rejected.call
        except Exception:
            log.exception("Call %s met a fault in the runtime", control.request.intent.call_id)
            message = "The runtime met a fault of its own. The tool may have run."
            call = call_pb2.Call(outcome=call_pb2.OUTCOME_UNKNOWN, error=message)
        return await self._recorder.end_early(call, control)

    def _holding_arguments(self, control: CallControl) -> Reservation:
        return self.memory.holding(control.request.caller.name, control.request.arguments.size)

    def _refuse_if_draining(self) -> None:
        if self.draining:
            raise draining()

    def _on_change(self, old: Snapshot, new: Snapshot) -> None:
        cancel_stale_calls(self.registry, old, new)
        self.workspaces.end_stale(old, new)
        self.admission.configure(new.config.queue)
        if new.catalog is not old.catalog:
            self._pool.serve(new.catalog.specs_by_priority())

    def _on_lease_lost(self, call_id: str) -> None:
        self.registry.cancel_matching(lambda intent: intent.call_id == call_id, "Lease lost.")


def _content(request: CallRequest, result: CallResult) -> tuple[bytes, bytes]:
    """The arguments and the result for a span, redacted."""
    return (
        redact(request.arguments.text.encode(), request.sensitive),
        redact(result.call.result_json.encode(), result.values.sensitive if result.values else ()),
    )
