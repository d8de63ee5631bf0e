"""Converts spans to and from the store's rows. A reporter cannot choose a row's owner."""

import msgspec

from toolcell.telemetry import wire
from toolcell.v1 import traces_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.store import SpanRow
from toolcell_runtime.telemetry.call_trace import CallTrace, Span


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
        end_user=trace.end_user,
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
        end_user=caller.end_user,
    )


def spans_in(row: SpanRow) -> list[traces_pb2.Span]:
    stored = _decode(row.data)
    if isinstance(stored, CallTrace):
        return [_message(row, s, s.error, wire.as_text(s.attributes)) for s in stored.spans()]
    span = Span(row.span_id, row.parent_id, row.name, "INTERNAL", row.start_ns, row.end_ns, {})
    return [_message(row, span, row.error, stored.attributes)]


def _message(row: SpanRow, span: Span, error: bool, attributes: dict[str, str]) -> traces_pb2.Span:
    return traces_pb2.Span(
        trace_id=row.trace_id,
        span_id=span.span_id,
        parent_span_id=span.parent_id,
        name=span.name,
        start_unix_nano=span.start,
        end_unix_nano=span.end,
        error=error,
        attributes=attributes,
        caller=row.caller,
        reporter=row.reporter,
    )
