"""The bounds of a reported span, and fitting an OpenTelemetry span inside them."""

import json
from collections.abc import Mapping

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode, format_span_id, format_trace_id

from toolcell.v1 import traces_pb2

MAX_SPANS = 256
MAX_SPAN_BYTES = 4096
MAX_TEXT = 256

CONTENT = frozenset(
    {
        "gen_ai.input.messages",
        "gen_ai.output.messages",
        "gen_ai.system_instructions",
        "gen_ai.tool.definitions",
        "gen_ai.tool.call.arguments",
        "gen_ai.tool.call.result",
    }
)
"""Never kept by the runtime, where they would escape the ledger's redaction and erasure."""


def as_text(attributes: Mapping[str, object]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=repr)
        for key, value in attributes.items()
    }


def to_message(span: ReadableSpan) -> traces_pb2.Span:
    assert span.context and span.start_time and span.end_time
    message = traces_pb2.Span(
        trace_id=format_trace_id(span.context.trace_id),
        span_id=format_span_id(span.context.span_id),
        parent_span_id=format_span_id(span.parent.span_id) if span.parent else "",
        name=_short(span.name) or "unnamed",
        start_unix_nano=span.start_time,
        end_unix_nano=max(span.start_time, span.end_time),
        error=span.status.status_code is StatusCode.ERROR,
    )
    wanted = {key: value for key, value in (span.attributes or {}).items() if key not in CONTENT}
    for key, value in as_text(wanted).items():
        message.attributes[_short(key)] = _short(value)
        if message.ByteSize() > MAX_SPAN_BYTES:
            del message.attributes[_short(key)]
    return message


def _short(text: str) -> str:
    # A model can write a lone surrogate, which protobuf refuses.
    return text[:MAX_TEXT].encode(errors="replace").decode()
