"""The only telemetry on a call's path: it makes two ids, and reads the clock."""

import random
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from time import time_ns

from toolcell import Outcome
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.egress.tracing import UpstreamRequest
from toolcell_runtime.telemetry.call_trace import CallTrace, Connection

Content = Callable[[], tuple[bytes, bytes]]
"""Gives a call's arguments and result, redacted."""

current: ContextVar["Timeline | None"] = ContextVar("timeline", default=None)

# Versions after 00 may add fields: https://www.w3.org/TR/trace-context/#versioning-of-traceparent
_TRACEPARENT = re.compile(
    r"(?:00(?=.{53}$)|(?!00|ff)[0-9a-f]{2})"
    r"-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?"
)
_MAX_TRACESTATE = 512
_MAX_NAME = 128

# Trace ids are not secrets, so a fast generator will do.
_random = random.Random()


class _Phase:
    __slots__ = ("_name", "_phases", "_start")

    def __init__(self, name: str, phases: list[tuple[str, int, int]]) -> None:
        self._name = name
        self._phases = phases

    def __enter__(self) -> None:
        self._start = time_ns()

    def __exit__(self, *_: object) -> None:
        self._phases.append((self._name, self._start, time_ns()))


class Timeline:
    """Times one call's phases. `rpc_method` is empty for a script's call, or after approval."""

    __slots__ = ("_deliver", "_trace", "finished", "span_id", "trace_id")

    def __init__(
        self,
        rpc_method: str,
        metadata: Mapping[str, str],
        deliver: Callable[[CallTrace, Content | None], None],
        protocol: str = "grpc",
    ) -> None:
        ids = _random.randbytes(24).hex()
        self.span_id = ids[:16]
        if parent := _TRACEPARENT.fullmatch(metadata.get("traceparent", "")):
            self.trace_id, parent_id, flags = parent.groups()
            state = metadata.get("tracestate", "")
        else:
            self.trace_id, parent_id, flags, state = ids[16:], "", "01", ""
        self._trace = CallTrace(
            self.trace_id,
            self.span_id,
            parent_id,
            flags,
            state if len(state) <= _MAX_TRACESTATE else "",
            rpc_method.lstrip("/"),
            time_ns(),
            protocol=protocol,
        )
        self._deliver = deliver
        self.finished = False
        current.set(self)

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-{self._trace.flags}"

    @property
    def tracestate(self) -> str:
        return self._trace.tracestate

    def phase(self, name: str) -> _Phase:
        return _Phase(name, self._trace.phases)

    def add(self, name: str, start_ns: int, end_ns: int) -> None:
        self._trace.phases.append((name, start_ns, end_ns))

    def add_requests(self, requests: list[UpstreamRequest]) -> None:
        self._trace.requests += requests

    def count_only(self) -> None:
        """The call is one of a flood: metrics count it, and it gets no span or log line."""
        self._trace.count_only = True

    def finish(
        self,
        intent: record_pb2.Intent | None,
        call: call_pb2.Call | None,
        *,
        status: str = "OK",
        content: Content | None = None,
    ) -> None:
        """Copies a few fields, so that the call's output is not held. A repeat does nothing."""
        if self.finished:
            return
        self.finished = True
        trace = self._trace
        trace.end = time_ns()
        trace.status = status
        if intent is not None:
            trace.call_id = intent.call_id
            trace.tool = intent.tool[:_MAX_NAME]
            trace.tool_version = intent.tool_version
            trace.caller, trace.end_user = intent.caller, intent.end_user
            trace.workspace_id = intent.workspace_id[:_MAX_NAME]
            trace.in_script = bool(intent.parent_call_id)
            trace.rule = intent.decision.rule
        if call is None:
            # Answered without a call of its own: it repeated a request_id.
            trace.outcome = "REPEATED" if status == "OK" else ""
        else:
            trace.outcome = Outcome.from_proto(call.outcome).value if call.outcome else ""
            trace.limit = call.limit
            trace.sandbox_id = call.sandbox_id
            if trace.sandbox_id:
                usage = call.usage
                trace.warm = usage.warm
                trace.cpu_seconds = usage.cpu_seconds
                trace.peak_memory_bytes = usage.peak_memory_bytes
            if connections := call.connections:
                trace.connections = [Connection.of(connection) for connection in connections]
        self._deliver(trace, content)
