"""Sends this process's spans to the runtime, from a thread that sleeps until there are some."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.trace import StatusCode, format_span_id, format_trace_id

import toolcell
from toolcell.telemetry import environment, wire
from toolcell.v1 import traces_pb2, traces_pb2_grpc

log = logging.getLogger(__name__)

MAX_WAITING = 8192
BATCH_SECONDS = 0.5
REPORT_SECONDS = 10

_Served = tuple[str | None, str | None]
Owner = Callable[[], _Served]
"""Gives the token and the end user that this process is serving at the moment, if any."""


@contextmanager
def attached(service_name: str, connection: dict[str, Any], owner: Owner) -> Iterator[None]:
    """Adds a reporter to the process's tracer provider until the block ends."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(_own_provider(service_name))
    provider = trace.get_tracer_provider()
    if not isinstance(provider, TracerProvider):
        log.warning("Spans are not reported: the tracer provider is not the OpenTelemetry SDK's.")
        yield
        return
    reporter = _Reporter(connection, owner)
    provider.add_span_processor(reporter)
    try:
        yield
    finally:
        reporter.shutdown()
        environment.flush_briefly(provider.force_flush)


def _own_provider(service_name: str) -> TracerProvider:
    provider = TracerProvider(resource=environment.resource(service_name), shutdown_on_exit=False)
    provider.sampler = _RecordAll(provider.sampler)
    for exporter in environment.span_exporters():
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


class _RecordAll(Sampler):
    """Records even the spans that are not sampled, since token metrics count every span."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: trace.SpanKind | None = None,
        attributes: Any = None,
        *rest: Any,
        **named: Any,
    ) -> SamplingResult:
        result = self._sampler.should_sample(
            parent_context, trace_id, name, kind, attributes, *rest, **named
        )
        if result.decision is Decision.DROP:
            return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state)
        return result

    def get_description(self) -> str:
        return f"RecordAll{{{self._sampler.get_description()}}}"


class _Reporter(SpanProcessor):
    """Queues finished spans, and sends them in batches as the caller that each belongs to."""

    def __init__(self, connection: dict[str, Any], owner: Owner) -> None:
        self._owner = owner
        self._connection = connection
        self._owners: dict[int, _Served] = {}
        self._waiting: deque[tuple[_Served, ReadableSpan]] = deque(maxlen=MAX_WAITING)
        self._any_waiting = threading.Event()
        self._send_now = threading.Event()
        self._closed = False
        self._failing = False
        self._thread = threading.Thread(target=self._run, name="toolcell-spans", daemon=True)
        self._thread.start()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not self._closed and any(owner := self._owner()):
            self._owners[span.context.span_id] = owner

    def on_end(self, span: ReadableSpan) -> None:
        if self._closed or span.context is None:
            return
        self._waiting.append((self._owners.pop(span.context.span_id, (None, None)), span))
        # When a run ends, somebody may be about to look at its trace.
        if span.parent is None or span.parent.is_remote:
            self._send_now.set()
        self._any_waiting.set()

    def shutdown(self) -> None:
        self._closed = True
        self._send_now.set()
        self._any_waiting.set()
        self._thread.join(REPORT_SECONDS)

    def _run(self) -> None:
        while not self._closed or self._waiting:
            if not self._closed:
                self._any_waiting.wait()
                self._send_now.wait(BATCH_SECONDS)
            self._any_waiting.clear()
            self._send_now.clear()
            by_owner = defaultdict(list)
            while self._waiting:
                owner, span = self._waiting.popleft()
                by_owner[owner].append(span)
            for owner, spans in by_owner.items():
                self._send(owner, spans)

    def _send(self, owner: _Served, spans: list[ReadableSpan]) -> None:
        token, end_user = owner
        connection = self._connection | ({"end_user": end_user} if end_user else {})
        try:
            with closing(toolcell.Client(**connection, acting_for=token)) as client:
                stub = client.service(traces_pb2_grpc.TracesStub)
                for start in range(0, len(spans), wire.MAX_SPANS):
                    batch = map(_message, spans[start : start + wire.MAX_SPANS])
                    stub.ReportSpans(traces_pb2.ReportSpansRequest(spans=batch), REPORT_SECONDS)
        except Exception as error:  # Tracing must never end the work that it describes.
            if not self._failing:
                log.warning("Spans could not be reported to the runtime: %s", error)
            self._failing = True
        else:
            self._failing = False


def _message(span: ReadableSpan) -> traces_pb2.Span:
    """Converts a span, truncated to the runtime's limits so that it cannot fail its batch."""
    assert span.context and span.start_time and span.end_time
    message = traces_pb2.Span(
        trace_id=format_trace_id(span.context.trace_id),
        span_id=format_span_id(span.context.span_id),
        parent_span_id=format_span_id(span.parent.span_id) if span.parent else "",
        name=_truncate(span.name) or "unnamed",
        start_unix_nano=span.start_time,
        end_unix_nano=max(span.start_time, span.end_time),
        error=span.status.status_code is StatusCode.ERROR,
    )
    wanted = {
        key: value for key, value in (span.attributes or {}).items() if key not in wire.CONTENT
    }
    for key, value in wire.as_text(wanted).items():
        message.attributes[_truncate(key)] = _truncate(value)
        if message.ByteSize() > wire.MAX_SPAN_BYTES:
            del message.attributes[_truncate(key)]
    return message


def _truncate(text: str) -> str:
    # A model can write a lone surrogate, which protobuf refuses.
    return text[: wire.MAX_TEXT].encode(errors="replace").decode()
