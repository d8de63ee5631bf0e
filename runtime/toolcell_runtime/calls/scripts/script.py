"""One run of a script: serves its requests, and starts, replays and ends its calls."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from toolcell.v1 import call_pb2, runtime_pb2
from toolcell_runtime.calls.checks import CheckedCall
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.registry import CallRegistry
from toolcell_runtime.calls.request import Arguments, CallRequest, check_envelope
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.calls.scripts import messages
from toolcell_runtime.calls.scripts.functions import Functions
from toolcell_runtime.calls.scripts.pauses import SCRIPT_ENDED
from toolcell_runtime.calls.scripts.replay import Replay
from toolcell_runtime.contracts import redact
from toolcell_runtime.core import inner_calls, offload
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed
from toolcell_runtime.core.files import BadPath, Files, TooLarge
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES, MAX_REQUEST_BYTES, MIB
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.sandbox import Tunnel
from toolcell_runtime.store import Ledger, StoredCall
from toolcell_runtime.telemetry import Telemetry

_LARGE_REQUESTS_AT_ONCE = 4
_PATIENCE_SECONDS = 3
_SHOWN_ARGUMENT_BYTES = 200
_ANOTHER_PATH = (
    "After the approval the script ran again and did not make the same calls as before, so it was "
    "stopped and no new call ran. Its calls may depend on the time, on random values or on the "
    "order of a set. Write a script that does only what is left."
)
_NOT_REPLAYABLE = (
    "The script cannot go on, since the results of its earlier calls are no longer stored."
)
_TURNED_AWAY_BEFORE = "This call was turned away before the script paused. Nothing ran."


class Script:
    """Every call that it starts has the script's caller, and has ended before the script does."""

    def __init__(
        self,
        checked: CheckedCall,
        control: CallControl,
        start_call: Callable[[CallControl], Awaitable[CallResult]],
        registry: CallRegistry,
        ledger: Ledger,
        telemetry: Telemetry,
    ) -> None:
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Done, with the reason, once the script's code must stop and no call may begin."""
        self._request = checked.request
        self._catalog = checked.snapshot.catalog
        self._config = checked.snapshot.config.scripts
        self._control = control
        self._start_call = start_call
        self._registry = registry
        self._ledger = ledger
        self._telemetry = telemetry
        self._earlier = self._request.paused or call_pb2.Call()
        self._calls: list[call_pb2.InnerCall] = []
        self._shown_arguments: dict[str, str] = {}
        self._replay = Replay((), ())
        self._functions: Functions | None = None
        self._turns = asyncio.Semaphore(self._config.max_concurrency)
        self._large_requests = asyncio.Semaphore(_LARGE_REQUESTS_AT_ONCE)
        self._connections: set[asyncio.Task[None]] = set()
        self._tasks = TaskSet()
        self._running: set[CallControl] = set()
        self._pausing = self._met_limit = False
        self._failure = ""
        control.cancelled.add_done_callback(lambda reason: self._abort(reason.result()))

    async def run(self, execute: Callable[[], Awaitable[CallResult]]) -> CallResult:
        """`execute` runs the code in a sandbox, whose connections come to `serve`."""
        await self._load_earlier_calls()
        deadline = time.monotonic() + self._request.intent.limits.time_seconds
        try:
            result = await execute()
            if self._pausing and self._tasks:  # Cut short, they could not be made again.
                await asyncio.wait(self._tasks, timeout=max(deadline - time.monotonic(), 0))
        finally:
            self._abort(SCRIPT_ENDED)
            for connection in self._connections:
                connection.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)
        return self._conclude(result)

    async def serve(self, tunnel: Tunnel) -> None:
        """Answers one connection's requests, until it closes or the script stops."""
        reader, task = messages.Reader(tunnel), asyncio.current_task()
        assert task
        self._connections.add(task)
        try:
            while not self.stopped.done():
                if (size := await reader.next_length()) > MAX_REQUEST_BYTES:
                    return
                async with self._large_requests if size > MIB else contextlib.nullcontext():
                    await self._answer(await reader.read(size), tunnel)
        finally:
            self._connections.discard(task)

    async def _answer(self, data: bytes, tunnel: Tunnel) -> None:
        reply: object
        try:
            match request := messages.decode(data):
                case messages.CallTool():
                    await self._answer_call(request, tunnel)
                    return
                case messages.DescribeTool():
                    reply = self._described().describe(request.name)
                case messages.SearchTools():
                    reply = await self._described().search(request.text, request.limit)
                case messages.ListTools():
                    reply = self._described().names()
                case messages.GetLimits():
                    reply = {"max_concurrency": self._config.max_concurrency}
        except RequestError as error:
            reply = messages.call_reply(_refusal(error))
        await tunnel.write(messages.encode(reply))

    def _described(self) -> Functions:
        if not self._functions:
            tools = self._catalog.tools.values()
            self._functions = Functions(t for t in tools if self._request.lets_script_call(t.name))
        return self._functions

    async def _answer_call(self, asked: messages.CallTool, tunnel: Tunnel) -> None:
        envelope, files = self._envelope(asked)
        hashes = files.describe(content=False) if files else []
        fingerprint = await Arguments(envelope.arguments_json).fingerprint(asked.tool, "", hashes)
        earlier_id = self._replay.take(fingerprint)
        if not earlier_id:
            if self._replay.was_turned_away(asked.tool):
                raise RequestError(ErrorCode.RESOURCE_EXHAUSTED, "REPLAYED", _TURNED_AWAY_BEFORE)
            patience = _PATIENCE_SECONDS + self._earlier.usage.wall_seconds
            if not await self._replay.catch_up(patience):
                self._fail(_ANOTHER_PATH)
        # The turn is held until the reply is taken, which bounds the results that are in memory.
        async with self._turns:
            if earlier_id:
                result = await self._recorded_result(earlier_id)
            elif not self.stopped.done():
                result = await self._new_call(envelope, files, fingerprint)
            if not self.stopped.done():
                await tunnel.write(messages.encode(messages.call_reply(*result)))
                return
        # The script gets no answer that it could act on. The end of its run cancels this wait.
        await asyncio.Future()

    def _envelope(
        self, asked: messages.CallTool
    ) -> tuple[runtime_pb2.ExecuteRequest, Files | None]:
        envelope = runtime_pb2.ExecuteRequest(
            tool=asked.tool,
            arguments_json=bytes(asked.arguments).decode(),
            conversation_id=self._request.envelope.conversation_id,
            model_call_id=self._request.envelope.model_call_id,
        )
        # A call that waits for approval runs later, when the script is not there to end it.
        seconds, tool = self._request.intent.limits.time_seconds, self._catalog.find(asked.tool)
        if tool and seconds < tool.spec.limits.time_seconds:
            envelope.timeout_seconds = seconds
        check_envelope(envelope)
        files = Files(MAX_INLINE_FILE_BYTES)
        try:
            for path, content in asked.files.items():
                files.add(path, content)
        except (BadPath, TooLarge) as error:
            raise malformed(str(error)) from None
        return envelope, files or None

    async def _new_call(
        self, envelope: runtime_pb2.ExecuteRequest, files: Files | None, fingerprint: bytes
    ) -> tuple[call_pb2.Call, Files | None]:
        if len(self._calls) >= self._config.max_calls:
            self._met_limit = True
            return call_pb2.Call(outcome=call_pb2.OUTCOME_DENIED, error=self._limit_message()), None
        parent = self._control.timeline
        headers = {"traceparent": parent.traceparent, "tracestate": parent.tracestate}
        timeline = self._telemetry.timeline("", headers)
        request = CallRequest.new(envelope, self._request.caller, timeline, files)
        control = CallControl(request.made_by(self._request, fingerprint), timeline)
        control.script_ticket = self._control.ticket
        entry = call_pb2.InnerCall(call_id=request.intent.call_id, tool=envelope.tool)
        self._calls.append(entry)
        self._running.add(control)
        # A task of its own, so that the call is seen to its end even if the script hangs up.
        return await asyncio.shield(self._tasks.start(self._follow(control, entry)))

    async def _follow(
        self, control: CallControl, entry: call_pb2.InnerCall
    ) -> tuple[call_pb2.Call, Files | None]:
        try:
            result = (await self._start_call(control)).final
        except RequestError as error:
            result = CallResult(_refusal(error))
            if result.call.outcome != call_pb2.OUTCOME_UNKNOWN:
                entry.call_id = ""
        finally:
            self._running.discard(control)
        entry.outcome = result.call.outcome
        if entry.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
            entry.call_id = result.call.call_id  # It differs if a fallback is what waits.
            self._pausing = True
            self._stop("The script waits for approval.")
        await self._remember_arguments(
            entry, control.request.arguments.text, control.request.sensitive
        )
        return result.call, result.files

    async def _remember_arguments(
        self, entry: call_pb2.InnerCall, text: str, sensitive: tuple[str, ...]
    ) -> None:
        """For the report of a failure, which lists the calls that may have had effects."""
        tool = self._catalog.find(entry.tool)
        if tool and not tool.contract.options.read_only:
            shown = text.encode()
            if sensitive:
                shown = await offload.run_on_json(redact, shown, sensitive)
            rest = "..." * (len(shown) > _SHOWN_ARGUMENT_BYTES)
            shown = shown[:_SHOWN_ARGUMENT_BYTES]
            self._shown_arguments[entry.call_id] = shown.decode(errors="ignore") + rest

    async def _load_earlier_calls(self) -> None:
        earlier = []
        for each in self._earlier.inner_calls:
            entry = call_pb2.InnerCall(call_id=each.call_id, tool=each.tool, outcome=each.outcome)
            self._calls.append(entry)
            if not entry.call_id:
                continue
            stored = await self._ledger.get(entry.call_id)
            if not stored or not stored.body or stored.erased:
                raise CallRejected(call_pb2.OUTCOME_TOOL_ERROR, _NOT_REPLAYABLE)
            entry.outcome = (await self._answering(stored)).call.outcome
            body = stored.body
            await self._remember_arguments(
                entry, body.request.arguments_json, tuple(body.sensitive)
            )
            earlier.append((body.fingerprint, entry.call_id))
        self._replay = Replay(earlier, (each.tool for each in self._calls if not each.call_id))

    async def _answering(self, stored: StoredCall) -> StoredCall:
        fallback = stored.call.fallback_call_id
        return (fallback and await self._ledger.get(fallback)) or stored

    async def _recorded_result(self, call_id: str) -> tuple[call_pb2.Call, Files | None]:
        try:
            result = await self._registry.wait_for_result(call_id, False, MAX_INLINE_FILE_BYTES)
        except RequestError as error:  # It must not look to the script as if nothing had run.
            self._fail(f"The script cannot go on, since an earlier result cannot be read: {error}")
            return call_pb2.Call(), None
        call = result.call
        is_erased = call.outcome == call_pb2.OUTCOME_OK and not call.result_json
        if is_erased or (not result.files and any(file.size for file in call.files)):
            self._fail(_NOT_REPLAYABLE)
        elif call.files and not result.files:  # Empty files are not stored.
            files = Files(0)
            for file in call.files:
                files.add(file.path, b"")
            return call, files
        return call, result.files

    def _stop(self, reason: str) -> None:
        if not self.stopped.done():
            self.stopped.set_result(reason)

    def _abort(self, reason: str) -> None:
        self._stop(reason)
        for control in self._running:
            control.cancel(reason)

    def _fail(self, why: str) -> None:
        self._failure = self._failure or why
        self._abort(why)

    def _limit_message(self) -> str:
        return f"A script can make at most {self._config.max_calls:,} calls (scripts.max_calls)."

    def _conclude(self, result: CallResult) -> CallResult:
        call, cancelled = result.call, self._control.cancelled
        call.inner_calls.extend(self._calls)
        call.attempts += self._earlier.attempts
        call.usage.wall_seconds += self._earlier.usage.wall_seconds
        call.usage.cpu_seconds += self._earlier.usage.cpu_seconds
        if self._met_limit:
            call.notes.append(self._limit_message())
        if cancelled.done() and call.outcome == call_pb2.OUTCOME_CANCELLED:
            call.error = cancelled.result()
        elif self._failure or (self._replay.left and call.outcome == call_pb2.OUTCOME_OK):
            call.outcome, call.error = call_pb2.OUTCOME_TOOL_ERROR, self._failure or _ANOTHER_PATH
        elif self._pausing:
            call.outcome = call_pb2.OUTCOME_PENDING_APPROVAL
            call.error = inner_calls.pause_message(call)
            for field in ("result_json", "limit", "exit_code", "files"):
                call.ClearField(field)
            return CallResult(call)
        elif call.outcome == call_pb2.OUTCOME_OK:
            return result
        elif self._replay.left:
            call.error += "\nIt ran again after the approval, and had not yet made any new call."
        effects = inner_calls.effects(self._calls, self._shown_arguments)
        call.error = f"{call.error}\n{effects}".strip()
        call.result_json = ""
        return replace(result, values=None)


def _refusal(error: RequestError) -> call_pb2.Call:
    """How a request that failed looks to the script."""
    outcomes = {
        ErrorCode.RESOURCE_EXHAUSTED: call_pb2.OUTCOME_OVERLOADED,
        ErrorCode.INVALID_ARGUMENT: call_pb2.OUTCOME_INVALID_ARGUMENTS,
        ErrorCode.INTERNAL: call_pb2.OUTCOME_UNKNOWN,
    }
    outcome = outcomes.get(error.code, call_pb2.OUTCOME_REJECTED)
    return call_pb2.Call(outcome=outcome, error=str(error))
