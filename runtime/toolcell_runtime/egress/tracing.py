"""Carries a call's trace on into its upstream requests, and keeps a record of each for its span."""

import contextlib
import random
import time
from collections.abc import Iterator

import msgspec

from toolcell_runtime.egress.addresses import HostPort
from toolcell_runtime.egress.messages import Headers

MAX_TRACED_REQUESTS = 1000


class UpstreamRequest(msgspec.Struct, gc=False):
    """One request, without its path or query, which may hold sensitive arguments.

    Stored by field name: a later release may add fields with defaults, and must rename none.
    """

    span_id: str
    upstream: str
    host: str
    port: int
    method: str
    template: str
    start: int
    end: int = 0
    status: int = 0
    """Zero if no response arrived."""
    complete: bool = False


class RequestTracer:
    """Owned by one call's broker. With no `traceparent`, it adds no header."""

    def __init__(self, traceparent: str = "", tracestate: str = "") -> None:
        self.requests: list[UpstreamRequest] = []
        self._traceparent = traceparent
        self._tracestate = tracestate

    def new_span(self) -> tuple[str, Headers]:
        """An id for a request's span, and the headers that make it the parent of the server's."""
        if not self._traceparent:
            return "", []
        version, trace_id, span_id, flags = self._traceparent.split("-")
        # Past the limit a request has no span of its own, so the call's span stands for it.
        if len(self.requests) < MAX_TRACED_REQUESTS:
            span_id = f"{random.getrandbits(64) or 1:016x}"
        headers = [(b"traceparent", f"{version}-{trace_id}-{span_id}-{flags}".encode())]
        state = self._tracestate.strip()
        if state and state.isascii() and state.isprintable():
            headers.append((b"tracestate", state.encode()))
        return span_id, headers

    @contextlib.contextmanager
    def timing(
        self, span_id: str, upstream: str, endpoint: HostPort, method: str, template: str
    ) -> Iterator[UpstreamRequest]:
        request = UpstreamRequest(
            span_id, upstream, endpoint.host, endpoint.port, method, template, time.time_ns()
        )
        if span_id and len(self.requests) < MAX_TRACED_REQUESTS:
            self.requests.append(request)
        try:
            yield request
            request.complete = True
        finally:
            request.end = time.time_ns()
