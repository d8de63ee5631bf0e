"""Spans as the store keeps them. A row's owner and reporter are the runtime's word alone."""

import msgspec

from toolcell.telemetry import wire
from toolcell.v1 import traces_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.store import SpanRow
from toolcell_runtime.telemetry.call_trace import CallTrace


class _Reported(msgspec.Struct, tag="reported/1"):
    attributes: dict[str, str]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CallTrace | _Reported).decode


def of_call(trace: CallTrace) -> SpanRow:
    return SpanRow(
        trace_id=trace.trace_id,
        span_id=trace.span_id,
        parent_id=trace.parent_id,
        name=trace.title,
        start_ns=trace.start,
        end_ns=trace.end,
        error=bool(trace.error_type) or trace.status != "OK",
        caller=trace.caller,
        reporter="",
        data=_encode(trace),
    )


def of_report(span: traces_pb2.Span, caller: Caller) -> SpanRow:
    kept = {key: value for key, value in span.attributes.items() if key not in wire.CONTENT}
    return SpanRow(
        trace_id=span.trace_id,
        span_id=span.span_id,
        parent_id=span.parent_span_id,
        name=span.name,
        start_ns=span.start_unix_nano,
        end_ns=span.end_unix_nano,
        error=span.error,
        caller=caller.name,
        reporter=caller.service or caller.name,
        data=_encode(_Reported(kept)),
    )


def spans_in(row: SpanRow) -> list[traces_pb2.Span]:
    stored = _decode(row.data)
    if isinstance(stored, _Reported):
        reported = traces_pb2.Span(
            trace_id=row.trace_id,
            span_id=row.span_id,
            parent_span_id=row.parent_id,
            name=row.name,
            start_unix_nano=row.start_ns,
            end_unix_nano=row.end_ns,
            error=row.error,
            attributes=stored.attributes,
            caller=row.caller,
            reporter=row.reporter,
        )
        return [reported]
    return [
        traces_pb2.Span(
            trace_id=row.trace_id,
            span_id=span.span_id,
            parent_span_id=span.parent_id,
            name=span.name,
            start_unix_nano=span.start,
            end_unix_nano=span.end,
            error=span.error,
            attributes=wire.as_text(span.attributes),
            caller=row.caller,
        )
        for span in stored.spans()
    ]
