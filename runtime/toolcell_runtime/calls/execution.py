"""Runs a cleared call in a sandbox, and turns what comes back into its outcome."""

import asyncio

from toolcell.backoff import backoff_seconds
from toolcell.v1 import call_pb2
from toolcell_runtime.calls.flight import CallRejected, Flight
from toolcell_runtime.calls.workspaces import Workspace
from toolcell_runtime.catalog import Tool
from toolcell_runtime.contracts import Invalid, Values, redact_text
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES, MAX_STREAMED_FILE_BYTES
from toolcell_runtime.sandbox import BrokenTool, ExecutionResult, Job, Pool, Sandbox, Stream

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 10.0


class Execution:
    def __init__(self, flight: Flight, tool: Tool, arguments: Values, pool: Pool) -> None:
        self._flight = flight
        self._tool = tool
        self._arguments = arguments
        self._pool = pool
        self._broker = tool.plan.open()
        self._call = call_pb2.Call()
        self._maskers = {"stdout": tool.plan.masker(), "stderr": tool.plan.masker()}
        self._output = {"stdout": bytearray(), "stderr": bytearray()}
        self._output_left = flight.intent.limits.output_bytes
        self.transient = False
        """Whether the tool's last word was an error that another try might not meet."""

    async def run(self, workspace: Workspace | None) -> call_pb2.Call:
        """Raises CallRejected or RequestError only if no tool code ran."""
        ending = await self._attempt(workspace)
        while self._may_retry(ending):
            retries = self._call.attempts - 1
            delay = backoff_seconds(retries, _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, 0.5)
            try:
                with self._flight.interruptible():
                    await asyncio.sleep(delay)
                ending = await self._attempt(workspace)
            except (CallRejected, RequestError):
                if self._flight.cancelled.done():
                    ending = ExecutionResult(
                        call_pb2.OUTCOME_CANCELLED, error=self._flight.cancelled.result()
                    )
                break
        self.transient = ending.transient
        return await self._conclude(ending, workspace)

    def _may_retry(self, ending: ExecutionResult) -> bool:
        tries_left = self._call.attempts <= self._tool.grant.retries
        return ending.transient and tries_left and self._output_left > 0

    async def _attempt(self, workspace: Workspace | None) -> ExecutionResult:
        sandbox = workspace.sandbox() if workspace else await self._take()
        try:
            with self._flight.timeline.phase("run"):
                ending = await sandbox.run(self._job())
        finally:
            if not workspace:
                self._pool.retire(sandbox)
        call, usage = self._call, self._call.usage
        call.attempts += 1
        call.sandbox_id = sandbox.id
        usage.warm = sandbox.warm or workspace is not None
        usage.wall_seconds += ending.usage.wall_seconds
        usage.cpu_seconds += ending.usage.cpu_seconds
        usage.peak_memory_bytes = max(usage.peak_memory_bytes, ending.usage.peak_memory_bytes)
        return ending

    async def _take(self) -> Sandbox:
        try:
            with self._flight.timeline.phase("take_sandbox"), self._flight.interruptible():
                return await self._pool.take(self._tool.spec)
        except BrokenTool as broken:
            raise CallRejected(call_pb2.OUTCOME_TOOL_ERROR, str(broken)) from None

    def _job(self) -> Job:
        flight, intent = self._flight, self._flight.intent
        flight.files_out = Files(
            MAX_STREAMED_FILE_BYTES if flight.listener else MAX_INLINE_FILE_BYTES
        )
        return Job(
            arguments=self._arguments.json,
            context={
                "call_id": intent.call_id,
                "caller": intent.caller,
                "end_user": intent.end_user,
                "traceparent": flight.timeline.traceparent,
            },
            secrets=self._broker.secrets,
            time_seconds=intent.limits.time_seconds,
            output_bytes=self._output_left,
            files_in=flight.files_in,
            files_out=flight.files_out,
            on_output=self._on_output,
            on_connection=self._broker.serve,
            cancelled=flight.cancelled,
        )

    def _on_output(self, stream: Stream, data: bytes) -> None:
        self._output_left -= len(data)
        self._keep(stream, self._maskers[stream].feed(data))

    def _keep(self, stream: Stream, data: bytes) -> None:
        if data:
            self._output[stream] += data
            if self._flight.listener:
                self._flight.listener.output(stream, data)

    async def _conclude(
        self, ending: ExecutionResult, workspace: Workspace | None
    ) -> call_pb2.Call:
        call = self._call
        # What a masker holds back at a cut may be the first part of a secret.
        if ending.limit != "output_bytes":
            self._keep("stdout", self._maskers["stdout"].flush())
            self._keep("stderr", self._maskers["stderr"].flush())
        call.stdout, call.stderr = bytes(self._output["stdout"]), bytes(self._output["stderr"])
        call.outcome, call.limit = ending.outcome, ending.limit
        if ending.exit_code is not None:
            call.exit_code = ending.exit_code
        call.connections.extend(self._broker.connections)
        if files := self._masked_files():
            call.files.extend(files.describe(content=files.size <= MAX_INLINE_FILE_BYTES))
        lost = workspace.loss() if workspace else ""
        call.workspace_ended = bool(lost)
        if call.outcome == call_pb2.OUTCOME_OK:
            await self._check_result(ending.result)
        else:
            lines = filter(
                None, [ending.error, self._lowered(ending), self._broker.refusals(), lost]
            )
            call.error = self._discreet("\n".join(lines))
        return call

    def _lowered(self, ending: ExecutionResult) -> str:
        """If the call met a limit that its caller had asked to raise, who can raise it."""
        request, limits, tool = self._flight.request, self._tool.spec.limits, self._tool.name
        match ending.limit:
            case "time_seconds" | "cpu_seconds":
                asked, unit = request.timeout_seconds, "s"
            case "output_bytes":
                asked, unit = request.output_bytes, "bytes"
            case _:
                return ""
        if asked <= (allowed := getattr(limits, ending.limit)):
            return ""
        return (
            f"The call asked for {asked:,.12g} {unit}, but {tool} is allowed {allowed:,.12g} "
            f"{unit}. An operator can raise limits.{ending.limit} under [grants.{tool}] in "
            "toolcell.toml."
        )

    async def _check_result(self, data: bytes) -> None:
        call, contract = self._call, self._tool.contract
        with self._flight.timeline.phase("validate_result"):
            try:
                data = self._tool.plan.mask(data)
                result = await contract.checked(len(data), contract.check_result, data)
            except Invalid as invalid:
                call.outcome = call_pb2.OUTCOME_INVALID_RESULT
                for violation in invalid.violations:
                    message = self._discreet(violation.message)
                    call.violations.add(path=violation.path, message=message)
                call.error = self._discreet(str(invalid))
            else:
                call.result_json = result.json.decode()
                self._flight.result = result

    def _discreet(self, error: str) -> str:
        """Without the tool's secrets or the call's sensitive arguments."""
        error = self._tool.plan.mask(error.encode(errors="replace")).decode(errors="replace")
        return redact_text(error, self._arguments.json, self._flight.sensitive_arguments)

    def _masked_files(self) -> Files | None:
        files = self._flight.files_out
        if files and self._broker.secrets:
            files = self._flight.files_out = files.filtered(self._tool.plan.masker)
        return files
