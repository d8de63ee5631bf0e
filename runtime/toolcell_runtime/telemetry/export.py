"""Sends calls' spans to the exporters that OTEL_* names, through bounded queues and threads."""

import time
from collections.abc import Iterator, Sequence

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

from toolcell_runtime.telemetry.call_trace import CallTrace

_SCOPE = InstrumentationScope("toolcell.runtime")
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_STATUS = {False: Status(StatusCode.UNSET), True: Status(StatusCode.ERROR)}


class SpanExport:
    """Builds the SDK's spans from finished calls, following the configured sampler."""

    def __init__(self, resource: Resource, exporters: Sequence[SpanExporter]) -> None:
        self._resource = resource
        self._sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler
        self._processors = [BatchSpanProcessor(_Paced(exporter)) for exporter in exporters]

    def send(self, trace: CallTrace, content: Sequence[bytes] = ()) -> None:
        """`content` is the arguments and the result, if they were asked for."""
        trace_id = int(trace.trace_id, 16)
        state = TraceState.from_header([trace.tracestate]) if trace.tracestate else None
        parent = None
        if trace.parent_id:
            flags = TraceFlags(int(trace.flags, 16))
            remote = bool(trace.rpc_method)
            parent = SpanContext(trace_id, int(trace.parent_id, 16), remote, flags, state)
        # Whether a call was sampled is not stored, so on resuming, the trace id decides.
        context = (
            set_span_in_context(NonRecordingSpan(parent)) if parent and parent.is_remote else None
        )
        sampled = self._sampler.should_sample(context, trace_id, trace.rpc_method)
        if sampled.decision is not Decision.RECORD_AND_SAMPLE:
            return

        spans = trace.spans()
        for key, value in zip(("arguments", "result"), content, strict=False):
            if value:
                text = value.decode(errors="replace")
                spans[0].attributes[f"gen_ai.tool.call.{key}"] = text
        contexts = {trace.parent_id: parent}
        for span in spans:
            own = SpanContext(trace_id, int(span.span_id, 16), False, _SAMPLED, state)
            contexts[span.span_id] = own
            readable = ReadableSpan(
                span.name,
                own,
                contexts[span.parent_id],
                self._resource,
                span.attributes,
                kind=SpanKind[span.kind],
                status=_STATUS[span.error],
                start_time=span.start,
                end_time=span.end,
                instrumentation_scope=_SCOPE,
            )
            for processor in self._processors:
                processor.on_end(readable)

    def send_checkpoint(self, line: str) -> None:
        """Always exported, since the collector's copy is safe from whoever can edit the store."""
        now, ids = time.time_ns(), RandomIdGenerator()
        span = ReadableSpan(
            "toolcell.ledger.checkpoint",
            SpanContext(ids.generate_trace_id(), ids.generate_span_id(), False, _SAMPLED),
            resource=self._resource,
            attributes={"toolcell.checkpoint": line},
            start_time=now,
            end_time=now,
            instrumentation_scope=_SCOPE,
        )
        for processor in self._processors:
            processor.on_end(span)

    def shutdown(self) -> None:
        for processor in self._processors:
            processor.shutdown()  # type: ignore[no-untyped-call]


class _Paced(SpanExporter):
    """Makes an exporter release the GIL as it encodes, or the loop would stall 5 ms at a time."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export(_Yielding(spans))

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _Yielding(list[ReadableSpan]):
    def __iter__(self) -> Iterator[ReadableSpan]:
        for index, span in enumerate(super().__iter__()):
            if index % 16 == 0:
                time.sleep(0)  # Lets go of the GIL.
            yield span
