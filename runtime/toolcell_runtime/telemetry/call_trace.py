"""One call's timings and facts, and the spans that they stand for.

A call is stored as this one small value. Its ten or so spans are built only for a reader or a
collector, and their ids are derived, so both see the same ones.
"""

from typing import Literal, NamedTuple, Self

import msgspec

from toolcell.v1 import call_pb2
from toolcell_runtime.egress.tracing import UpstreamRequest

Attributes = dict[str, str | int | float | bool]

# By the RPC conventions, other codes are the client's fault.
_SERVER_FAULTS = frozenset(
    {"UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"}
)
_NOT_FAILURES = frozenset({"", "OK", "PENDING_APPROVAL", "REPEATED"})
_MAX_TEXT = 256


class Span(NamedTuple):
    span_id: str
    parent_id: str
    name: str
    kind: Literal["SERVER", "INTERNAL", "CLIENT"]
    start: int
    end: int
    attributes: Attributes

    @property
    def error(self) -> bool:
        return "error.type" in self.attributes


class Connection(msgspec.Struct, gc=False):
    host: str
    port: int
    address: str
    upstream: str
    allowed: bool
    cut: bool
    sent: int
    received: int
    start: int
    end: int

    @classmethod
    def of(cls, connection: call_pb2.Connection) -> Self:
        # The reason can quote a tool's request, so it stays in the ledger.
        return cls(
            connection.host[:_MAX_TEXT],
            connection.port,
            connection.address,
            connection.upstream,
            connection.allowed,
            bool(connection.reason),
            connection.bytes_sent,
            connection.bytes_received,
            connection.start_unix_nano,
            connection.end_unix_nano,
        )

    def attributes(self) -> Attributes:
        return _present(
            {
                "server.address": self.host,
                "server.port": self.port,
                "network.peer.address": self.address,
                "toolcell.upstream": self.upstream,
                "toolcell.connection.allowed": self.allowed,
                "toolcell.connection.bytes_sent": self.sent,
                "toolcell.connection.bytes_received": self.received,
                "error.type": "refused" if not self.allowed else "cut" if self.cut else "",
            }
        )


class CallTrace(msgspec.Struct, omit_defaults=True, gc=False, tag="call/1"):
    """Stored by field name: a later release may add fields with defaults, and must rename none."""

    trace_id: str
    span_id: str
    parent_id: str
    flags: str
    tracestate: str
    rpc_method: str
    start: int
    end: int = 0
    phases: list[tuple[str, int, int]] = []
    connections: list[Connection] = []
    status: str = "OK"
    call_id: str = ""
    tool: str = ""
    tool_version: str = ""
    caller: str = ""
    end_user: str = ""
    """Says with whom it is erased. No span shows it."""
    workspace_id: str = ""
    rule: str = ""
    outcome: str = ""
    limit: str = ""
    sandbox_id: str = ""
    warm: bool = False
    cpu_seconds: float = 0
    peak_memory_bytes: int = 0
    count_only: bool = False
    in_script: bool = False
    protocol: str = "grpc"
    requests: list[UpstreamRequest] = []

    @property
    def title(self) -> str:
        return f"call {self.tool}".rstrip()

    @property
    def error_type(self) -> str:
        if self.status in _SERVER_FAULTS:
            return self.status
        return "" if self.outcome in _NOT_FAILURES else self.outcome

    @property
    def rpc_attributes(self) -> Attributes:
        method, status = self.rpc_method, self.status
        return {"rpc.system.name": self.protocol, "rpc.method": method, "rpc.status_code": status}

    def spans(self) -> list[Span]:
        """The call's own span, its phases, and each run's connections and upstream requests."""
        spans = [self._root()]
        for name, start, end in self.phases:
            span_id = self._child_id(len(spans))
            spans.append(Span(span_id, self.span_id, name, "INTERNAL", start, max(start, end), {}))
        runs = [span for span in spans if span.name == "run"]

        def run_at(time: int) -> str:
            return next((run.span_id for run in runs if run.start <= time <= run.end), self.span_id)

        for connection in self.connections:
            start = connection.start or self.start
            spans.append(
                Span(
                    self._child_id(len(spans)),
                    run_at(start),
                    "connect",
                    "CLIENT",
                    start,
                    max(start, connection.end),
                    connection.attributes(),
                )
            )
        return spans + [_request_span(request, run_at(request.start)) for request in self.requests]

    def _root(self) -> Span:
        attributes = _present(
            {
                "toolcell.tool.name": self.tool,
                "toolcell.tool.version": self.tool_version,
                "toolcell.call.id": self.call_id,
                "toolcell.caller": self.caller,
                "toolcell.outcome": self.outcome,
                "toolcell.limit": self.limit,
                "toolcell.policy.rule": self.rule,
                "toolcell.workspace.id": self.workspace_id,
                "error.type": self.error_type,
            }
        )
        if self.sandbox_id:
            attributes["toolcell.sandbox.id"] = self.sandbox_id
            attributes["toolcell.sandbox.warm"] = self.warm
            attributes["toolcell.usage.cpu_seconds"] = self.cpu_seconds
            attributes["toolcell.usage.peak_memory_bytes"] = self.peak_memory_bytes
        end = max(self.start, self.end)
        if not self.rpc_method:
            start = min([self.start, *(start for _, start, _ in self.phases)])
            waited = any(phase == "approval" for phase, _, _ in self.phases)
            name = "call" if self.in_script and not waited else "continue"
            return Span(self.span_id, self.parent_id, name, "INTERNAL", start, end, attributes)
        attributes |= self.rpc_attributes
        return Span(
            self.span_id, self.parent_id, self.rpc_method, "SERVER", self.start, end, attributes
        )

    def _child_id(self, index: int) -> str:
        return f"{(int(self.span_id, 16) + index) % 2**64 or 1:016x}"


def _request_span(request: UpstreamRequest, parent_id: str) -> Span:
    """Follows OpenTelemetry's conventions for HTTP clients, except that it has no `url.full`."""
    failure = str(request.status) if request.status >= 400 else "" if request.complete else "cut"
    attributes = _present(
        {
            "http.request.method": request.method,
            "url.template": request.template,
            "http.response.status_code": request.status or "",
            "server.address": request.host,
            "server.port": request.port,
            "toolcell.upstream": request.upstream,
            "error.type": failure,
        }
    )
    name, end = f"{request.method} {request.template}".rstrip(), max(request.start, request.end)
    return Span(request.span_id, parent_id, name, "CLIENT", request.start, end, attributes)


def _present(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value != ""}
