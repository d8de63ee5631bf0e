"""Runs a recorded call in a sandbox, and turns what comes back into its outcome."""

import asyncio

from toolcell.backoff import backoff_seconds
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.calls.recording import RecordedCall
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.calls.scripts.script import Script
from toolcell_runtime.calls.workspaces.workspace import Workspace
from toolcell_runtime.contracts import Invalid, Values
from toolcell_runtime.contracts.validation.redaction import replace, spellings
from toolcell_runtime.core import offload
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import (
    MAX_INLINE_FILE_BYTES,
    MAX_STREAMED_FILE_BYTES,
    MIB,
    SCRIPT_PORT,
)
from toolcell_runtime.sandbox import (
    BrokenTool,
    Changes,
    ExecutionResult,
    Job,
    Pool,
    Sandbox,
    Stream,
    Tunnel,
)
from toolcell_runtime.store.ledger.redaction import redact_requests

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 10.0
_STDERR_CHARACTERS_IN_ERROR = 1000
# A secret can be printed with each byte as an escape, such as \u00e9.
_SECRET_SPELLING_FACTOR = 6
_STATE_RESET = "The tool's process was restarted, so its variables were reset. Files were kept."
_STATE_KEPT = "The workspace's files and variables were kept."
_STOPPED = (call_pb2.OUTCOME_TIMEOUT, call_pb2.OUTCOME_OUT_OF_MEMORY, call_pb2.OUTCOME_CANCELLED)


class Execution:
    """One call's attempts, each in a sandbox from the pool or in the call's workspace.

    Nothing that it returns or streams holds one of the tool's secrets.
    """

    def __init__(
        self,
        recorded: RecordedCall,
        control: CallControl,
        pool: Pool,
        memory: MemoryBudget,
        workspace: Workspace | None,
        script: Script | None = None,
    ) -> None:
        self._script = script
        self._request = recorded.checked.request
        self._tool = tool = recorded.checked.tool
        self._hidden: set[str] = set()
        """The spellings of the call's sensitive arguments."""
        self._memory = memory
        self._control = control
        self._pool = pool
        self._workspace = workspace
        # A workspace's files may hold the secrets of its grant, whichever tool reads them.
        self._egress = egress = (workspace.tool if workspace else tool).egress
        self._broker = egress.open(control.timeline.traceparent, control.timeline.tracestate)
        self._call = call_pb2.Call()
        self._files: Files | None = None
        self._maskers = {"stdout": egress.masker(), "stderr": egress.masker()}
        self._output = {"stdout": bytearray(), "stderr": bytearray()}
        self._to_skip = {"stdout": 0, "stderr": 0}
        self._earlier_stderr_bytes = 0
        self._output_left = self._request.intent.limits.output_bytes

    async def run(self) -> CallResult:
        """Raises CallRejected or RequestError only if no tool code ran."""
        if sensitive := self._request.sensitive:
            text = self._request.arguments.text
            self._hidden = await offload.run_on_json(spellings, text.encode(), sensitive)
        last, cancelled = await self._attempt(), self._control.cancelled
        while self._may_retry(last):
            retries = self._call.attempts - 1
            delay = backoff_seconds(retries, _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, 0.5)
            try:
                with self._control.interruptible():
                    await asyncio.sleep(delay)
                last = await self._attempt()
            except (CallRejected, RequestError):
                if cancelled.done():
                    last = ExecutionResult(call_pb2.OUTCOME_CANCELLED, error=cancelled.result())
                break
        await self._wait_for_memory(last)
        return await self._result(last)

    async def _wait_for_memory(self, last: ExecutionResult) -> None:
        """The turn lasts while the result is checked, recorded and sent to the caller."""
        size = len(last.result) + sum(map(len, self._output.values()))
        if self._files and not self._control.sink:
            size += self._files.size
        control, caller = self._control, self._request.caller.name
        control.end_reply_turn = await self._memory.turn_to_reply(caller, size, control.replying)

    def _may_retry(self, last: ExecutionResult) -> bool:
        tries_left = self._call.attempts <= self._tool.grant.retries
        return last.transient and tries_left and self._output_left > 0

    async def _attempt(self) -> ExecutionResult:
        call, usage, phase = self._call, self._call.usage, self._control.timeline.phase
        self._earlier_stderr_bytes = len(self._output["stderr"])
        if workspace := self._workspace:
            workspace.connections.hide(self._hidden)
            with phase("run"):
                job = self._job()
                attempt = await workspace.run(self._tool, job, self._broker, self._without_secrets)
            usage.warm = True
            if held := workspace.sandbox:
                call.sandbox_id, usage.engine = held.id, held.taken.container.engine
        else:
            sandbox = await self._take_sandbox()
            try:
                with phase("run"):
                    attempt = await sandbox.run(self._job())
            finally:
                self._pool.retire(sandbox)
            call.sandbox_id, usage.warm = sandbox.id, sandbox.warm
            usage.engine = attempt.usage.engine
        call.attempts += 1
        attempt.transient &= not self._script  # A retry or a fallback would repeat its calls.
        call.state_reset |= attempt.changes.state_reset
        usage.wall_seconds += attempt.usage.wall_seconds
        usage.cpu_seconds += attempt.usage.cpu_seconds
        usage.peak_memory_bytes = max(usage.peak_memory_bytes, attempt.usage.peak_memory_bytes)
        return attempt

    async def _take_sandbox(self) -> Sandbox:
        try:
            with self._control.timeline.phase("take_sandbox"), self._control.interruptible():
                return await self._pool.take(self._tool.spec, self._request.caller.name)
        except BrokenTool as broken:
            raise CallRejected(call_pb2.OUTCOME_TOOL_ERROR, str(broken)) from None

    def _job(self) -> Job:
        control, intent = self._control, self._request.intent
        self._files = Files(MAX_STREAMED_FILE_BYTES if control.sink else MAX_INLINE_FILE_BYTES)
        return Job(
            arguments=self._request.arguments.text,
            context={
                "call_id": intent.call_id,
                "tool": intent.tool,
                "caller": intent.caller,
                "end_user": intent.end_user,
                "traceparent": control.timeline.traceparent,
            },
            secrets=self._broker.secrets,
            time_seconds=intent.limits.time_seconds,
            output_bytes=self._output_left,
            files_in=self._request.files,
            files_out=self._files,
            on_output=self._on_output,
            on_output_cut=self._on_output_cut,
            on_connection=self._serve,
            cancelled=self._script.stopped if self._script else control.cancelled,
        )

    async def _serve(self, port: int, tunnel: Tunnel) -> None:
        if port != SCRIPT_PORT:
            await self._broker.serve(port, tunnel)
        elif self._script:
            await self._script.serve(tunnel)

    def _on_output(self, stream: Stream, data: bytes) -> None:
        self._output_left -= len(data)
        self._keep_output(stream, self._maskers[stream].feed(data))

    def _on_output_cut(self, stream: Stream, marker: bytes) -> None:
        """The cut may split a secret, so as much as one could take is dropped on both sides."""
        self._call.output_truncated = True
        self._maskers[stream] = self._egress.masker()
        self._keep_output(stream, self._egress.mask(marker))
        longest = max((len(value.encode()) for value in self._broker.secrets.values()), default=0)
        self._to_skip[stream] = longest * _SECRET_SPELLING_FACTOR

    def _keep_output(self, stream: Stream, data: bytes) -> None:
        if skip := self._to_skip[stream]:
            self._to_skip[stream], data = max(skip - len(data), 0), data[skip:]
        if data:
            self._output[stream] += data
            if self._control.sink:
                self._control.sink.output(stream, data)

    async def _result(self, last: ExecutionResult) -> CallResult:
        call, files, values = self._call, self._files, None
        # Where the output was cut, what a masker still holds may be the first part of a secret.
        if last.limit != "output_bytes":
            self._keep_output("stdout", self._maskers["stdout"].flush())
            self._keep_output("stderr", self._maskers["stderr"].flush())
        call.stdout, call.stderr = (bytes(self._output.pop(name)) for name in ("stdout", "stderr"))
        call.outcome, call.limit = last.outcome, last.limit
        if last.exit_code is not None:
            call.exit_code = last.exit_code
        call.connections.extend(self._broker.connections)
        self._control.timeline.add_requests(self._broker.requests)
        if files and self._broker.secrets:
            files = await self._masked(files)
        if files:
            call.files.extend(files.describe(content=False))
        lost = self._workspace.loss_message() if self._workspace else ""
        call.workspace_ended = bool(lost and self._workspace and not self._workspace.can_come_back)
        self._add_changes(last.changes)
        state = lost or self._state_message()
        call.state_reset |= last.changes.reset_before
        if call.outcome == call_pb2.OUTCOME_OK:
            call.notes.extend(filter(None, [state]))
            values = await self._validate_result(last.result)
        else:
            lines = last.error, self._how_to_raise(last.limit), self._broker.refusals(), state
            call.error = self._without_secrets("\n".join(filter(None, lines)))
            if last.unexplained and self._tool.contract.options.command:
                call.error += self._end_of_stderr()
        self._control.http = await self._http_requests(values)
        return CallResult(call, values, files, last.transient)

    async def _masked(self, files: Files) -> Files:
        if files.size <= MIB:
            return files.filtered(self._egress.masker)
        return await asyncio.to_thread(files.filtered, self._egress.masker)

    async def _http_requests(self, result: Values | None) -> record_pb2.HttpRequests | None:
        """Without the sensitive values of this call, or of the earlier ones in its workspace."""
        workspace, hidden = self._workspace, set[str]()
        if not workspace and self._broker.http.empty:
            return None
        if result and result.sensitive:
            hidden = await offload.run_on_json(spellings, result.json, result.sensitive)
        if workspace:
            workspace.connections.hide(hidden)
            if self._broker.http.empty:
                return None
            hidden = hidden | workspace.connections.hidden
        redact_requests(http := self._broker.http.copy(), hidden | self._hidden)
        return http

    def _add_changes(self, changes: Changes) -> None:
        def masked(text: str) -> str:
            return self._egress.mask(text.encode()).decode(errors="replace")

        for path, target in changes.links.items():
            self._call.links.add(path=masked(path), target=masked(target))
        self._call.removed_paths.extend(map(masked, changes.removed_paths))
        self._call.notes.extend(map(self._without_secrets, changes.notes))

    def _state_message(self) -> str:
        """What the call has cost its workspace, if it has one."""
        if self._call.state_reset:
            return _STATE_RESET
        was_stopped = (
            self._call.outcome in _STOPPED and self._call.limit != "workspaces.cpu_seconds"
        )
        return _STATE_KEPT if self._workspace and was_stopped else ""

    async def _validate_result(self, data: bytes) -> Values | None:
        call, contract = self._call, self._tool.contract
        with self._control.timeline.phase("validate_result"):
            try:
                data = self._egress.mask(data)
                values = await contract.checked(len(data), contract.check_result, data)
            except Invalid as invalid:
                call.outcome = call_pb2.OUTCOME_INVALID_RESULT
                for violation in invalid.violations:
                    message = self._without_secrets(violation.message)
                    call.violations.add(path=violation.path, message=message)
                call.error = self._without_secrets(str(invalid))
                return None
            call.result_json = values.json.decode()
            return values

    def _end_of_stderr(self) -> str:
        """The last attempt's. It is redacted before it is cut, so that no part of a value stays."""
        stderr = self._call.stderr[self._earlier_stderr_bytes :].decode(errors="backslashreplace")
        text = self._without_secrets(stderr).strip()[-_STDERR_CHARACTERS_IN_ERROR:]
        return f"\nIts stderr ends with:\n{text}" if text else ""

    def _how_to_raise(self, limit: str) -> str:
        """Advice for a call that met a limit, if its caller had asked for more than is allowed."""
        envelope, tool = self._request.envelope, self._tool.name
        match limit:
            case "time_seconds" | "cpu_seconds":
                asked, unit = envelope.timeout_seconds, "s"
            case "output_bytes":
                asked, unit = envelope.output_bytes, "bytes"
            case _:
                return ""
        if asked <= (allowed := getattr(self._tool.spec.limits, limit)):
            return ""
        return (
            f"The call asked for {asked:,.12g} {unit}, but {tool} is allowed {allowed:,.12g} "
            f"{unit}. An operator can raise limits.{limit} under [grants.{tool}] in toolcell.toml."
        )

    def _without_secrets(self, error: str) -> str:
        """Masks the tool's secrets, and redacts the call's sensitive arguments."""
        error = self._egress.mask(error.encode(errors="replace")).decode(errors="replace")
        return replace(error, self._hidden)
