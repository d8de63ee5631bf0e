"""Starts the OpenTelemetry GenAI spans: `invoke_agent`, `chat` and `execute_tool`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from toolcell_orchestrator.core.errors import ModelError

_tracer = trace.get_tracer("toolcell.orchestrator")


@contextmanager
def operation(
    name: str,
    subject: str,
    attributes: Mapping[str, str | int | bool | None],
    kind: SpanKind = SpanKind.INTERNAL,
) -> Iterator[Span]:
    known = {key: value for key, value in attributes.items() if value not in (None, "")}
    with _tracer.start_as_current_span(
        f"{name} {subject}",
        kind=kind,
        attributes={"gen_ai.operation.name": name, **known},
        # A provider's error can quote the prompt.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except BaseException as error:
            status = error.status if isinstance(error, ModelError) else None
            mark_failed(span, str(status or type(error).__name__))
            raise


def mark_failed(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
