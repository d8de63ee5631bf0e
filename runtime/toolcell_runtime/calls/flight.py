"""One call while this instance has it in hand."""

import asyncio
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

from google.protobuf.message import Message

from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls import repeats
from toolcell_runtime.contracts import Values
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import (
    MAX_ARGUMENT_BYTES,
    MAX_INLINE_FILE_BYTES,
    MIB,
    is_too_large,
)
from toolcell_runtime.sandbox import Stream
from toolcell_runtime.telemetry import Timeline

_MAX_TEXT_BYTES = {
    "tool": 256,
    "request_id": 128,
    "workspace_id": 128,
    "conversation_id": 256,
    "model_call_id": 256,
}
_DIALECTS = frozenset(runtime_pb2.Dialect.values())


class OutputSink(Protocol):
    """Hears of a call as it goes, for a streaming RPC."""

    def started(self, call_id: str) -> None: ...

    def output(self, stream: Stream, data: bytes) -> None: ...


class CallRejected(Exception):
    """The call stops here, with an outcome, before any tool code has run."""

    def __init__(self, outcome: call_pb2.Outcome.ValueType, error: str, **fields: Any) -> None:
        self.call = call_pb2.Call(outcome=outcome, error=error, **fields)


def check_envelope(request: runtime_pb2.ExecuteRequest) -> None:
    for name, most in _MAX_TEXT_BYTES.items():
        if len(getattr(request, name).encode()) > most:
            raise malformed(f"{name} is longer than {most} bytes.")
    text = request.arguments_json
    if len(text) > MAX_ARGUMENT_BYTES // 4 and is_too_large(text.encode(), MAX_ARGUMENT_BYTES):
        raise malformed(f"arguments_json is larger than {MAX_ARGUMENT_BYTES // MIB} MiB.")
    if not request.timeout_seconds >= 0:
        raise malformed("timeout_seconds must be above zero, or left out.")
    if request.dialect not in _DIALECTS:
        raise malformed(f"{request.dialect} is not a dialect that this runtime knows.")


def stamp(call: call_pb2.Call, intent: record_pb2.Intent) -> call_pb2.Call:
    call.call_id, call.tool, call.trace_id = intent.call_id, intent.tool, intent.trace_id
    call.fallback_for = intent.fallback_for
    return call


class Flight:
    def __init__(
        self,
        request: runtime_pb2.ExecuteRequest,
        caller: Caller,
        timeline: Timeline,
        files_in: Files | None = None,
        listener: OutputSink | None = None,
    ) -> None:
        self.request = request
        self.caller = caller
        self.timeline = timeline
        self.files_in = files_in
        self.listener = listener
        self.files_out: Files | None = None
        self.message: Message | None = None
        """The arguments of a typed method, until they are validated into the request."""
        self.result: Values | None = None
        self.approval: record_pb2.Approval | None = None
        self.sensitive_arguments: list[str] = []
        self.known_sensitive: list[str] = []
        """What another contract has marked in these arguments, which stays so under any other."""
        now = time.time_ns()
        self.intent = record_pb2.Intent(
            # Time first, so that the ledger's index grows at its end. An id grants nothing.
            call_id=f"{now // 1_000_000:012x}{random.getrandbits(80):020x}",
            tool=request.tool,
            caller=caller.name,
            end_user=caller.end_user,
            acting_service=caller.service,
            token_ids=caller.token_ids,
            time_unix_nano=now,
            trace_id=timeline.trace_id,
            span_id=timeline.span_id,
            request_id=request.request_id,
            conversation_id=request.conversation_id,
            model_call_id=request.model_call_id,
            workspace_id=request.workspace_id,
        )
        loop = asyncio.get_running_loop()
        self.cancelled: asyncio.Future[str] = loop.create_future()
        self.recorded = asyncio.Event()
        """Set once the ledger says that the call runs."""
        self._waiting: asyncio.Task[Any] | None = None

    @cached_property
    def fingerprint(self) -> bytes:
        """Of the request as it first came, before validation rewrote its arguments."""
        return repeats.fingerprint(self.request, self.message, self.file_hashes())

    def file_hashes(self) -> list[call_pb2.File]:
        return self.files_in.describe(content=False) if self.files_in else []

    @property
    def inline_files(self) -> bool:
        return not self.files_in or self.files_in.size <= MAX_INLINE_FILE_BYTES

    def mark_sensitive(self, pointers: Sequence[str]) -> None:
        known = self.known_sensitive
        self.sensitive_arguments = list(dict.fromkeys([*pointers, *known]) if known else pointers)

    def stamp(self, call: call_pb2.Call) -> call_pb2.Call:
        return stamp(call, self.intent)

    def cancel(self, reason: str) -> None:
        if not self.cancelled.done():
            self.cancelled.set_result(reason)
            if self._waiting:
                self._waiting.cancel()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks a wait that `cancel` may cut short. Elsewhere it could lose a ledger entry."""
        if not self.cancelled.done():
            task = self._waiting = asyncio.current_task()
            try:
                yield
                return
            except asyncio.CancelledError:
                if not (task and self.cancelled.done()):
                    raise
                task.uncancel()
            finally:
                self._waiting = None
        raise CallRejected(call_pb2.OUTCOME_CANCELLED, self.cancelled.result())
