"""The Traces service: takes spans that clients report, and reads stored traces back."""

import asyncio
import re
import time
from collections import Counter

from toolcell.telemetry import wire
from toolcell.v1 import access_pb2, traces_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import (
    ErrorCode,
    RequestError,
    denied,
    malformed,
    not_found,
)
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.paging import LATEST, Position, from_token, page_size, to_token
from toolcell_runtime.store import Spans
from toolcell_runtime.store.spans import MAX_TRACE_ROWS
from toolcell_runtime.telemetry import Telemetry, rows

MAX_LISTED_TRACES = 200
MAX_REPLY_SPANS = 5000
MAX_REPLY_BYTES = 3 * MIB
MAX_AHEAD_NS = 3600 * 10**9

_TRACE_ID = re.compile(r"(?!0{32})[0-9a-f]{32}")
_SPAN_ID = re.compile(r"(?!0{16})[0-9a-f]{16}")


class Traces:
    descriptor = traces_pb2.DESCRIPTOR.services_by_name["Traces"]

    def __init__(self, telemetry: Telemetry, spans: Spans, spans_per_minute: int) -> None:
        self._telemetry = telemetry
        self._spans = spans
        self._spans_per_minute = spans_per_minute
        self._reported: Counter[str] = Counter()
        self._minute_ends = 0.0

    async def ReportSpans(
        self, request: traces_pb2.ReportSpansRequest, caller: Caller
    ) -> traces_pb2.ReportSpansResponse:
        if len(request.spans) > wire.MAX_SPANS:
            raise malformed(f"Report at most {wire.MAX_SPANS} spans at a time.")
        for index, span in enumerate(request.spans):
            if problem := _span_problem(span):
                raise malformed(f"spans[{index}]: {problem}.")
        self._check_rate(caller.name, len(request.spans))
        await self._telemetry.report(request.spans, caller)
        return traces_pb2.ReportSpansResponse()

    async def ListTraces(
        self, request: traces_pb2.ListTracesRequest, caller: Caller
    ) -> traces_pb2.ListTracesResponse:
        whose = _readable_caller(caller, request.caller)
        size, token = min(page_size(request.page_size), MAX_LISTED_TRACES), request.page_token
        before = from_token(token, tuple[Position])[0] if token else LATEST
        await self._telemetry.flush()
        found = await self._spans.recent(whose, before, size + 1, request.errors_only)
        return traces_pb2.ListTracesResponse(
            traces=[
                traces_pb2.TraceSummary(
                    trace_id=summary.trace_id,
                    caller=summary.caller,
                    signed_in_as=summary.signed_in_as,
                    name=summary.name,
                    start_unix_nano=summary.start_ns,
                    end_unix_nano=summary.end_ns,
                    error=summary.error,
                )
                for summary in found[:size]
            ],
            next_page_token=to_token(found[size - 1].cursor) if len(found) > size else "",
        )

    async def GetTrace(
        self, request: traces_pb2.GetTraceRequest, caller: Caller
    ) -> traces_pb2.GetTraceResponse:
        whose = _readable_caller(caller, request.caller)
        trace_id = request.trace_id.strip().lower()
        if not _TRACE_ID.fullmatch(trace_id):
            raise malformed(f"A trace id is 32 hex digits, not {request.trace_id[:100]!r}.")
        await self._telemetry.flush()
        found = await self._spans.trace(trace_id, caller=whose)
        if not found:
            raise not_found("trace", trace_id)
        reply = traces_pb2.GetTraceResponse(truncated=len(found) >= MAX_TRACE_ROWS)
        size = 0
        for row in found:
            spans = rows.spans_in(row)
            size += sum(span.ByteSize() for span in spans)
            if size > MAX_REPLY_BYTES or len(reply.spans) + len(spans) > MAX_REPLY_SPANS:
                reply.truncated = True
                break
            reply.spans.extend(spans)
            await asyncio.sleep(0)  # A long trace must not hold up calls.
        return reply

    def _check_rate(self, name: str, count: int) -> None:
        now = time.monotonic()
        if now >= self._minute_ends:
            self._reported.clear()
            self._minute_ends = now + 60
        if self._reported[name] + count > self._spans_per_minute:
            raise RequestError(
                ErrorCode.RESOURCE_EXHAUSTED,
                "TOO_MANY_SPANS",
                f"A caller may report {self._spans_per_minute} spans a minute "
                "(telemetry.reported_spans_per_minute).",
                retry_after=self._minute_ends - now,
            )
        self._reported[name] += count


def _readable_caller(caller: Caller, asked: str) -> str | None:
    """Whose spans to read. None is everyone's."""
    if access_pb2.RIGHT_AUDIT in caller.rights:
        return asked or None
    if asked not in ("", caller.name):
        raise denied("MISSING_RIGHT", "Reading another caller's traces requires the audit right.")
    return caller.name


def _span_problem(span: traces_pb2.Span) -> str | None:
    if span.ByteSize() > wire.MAX_SPAN_BYTES:
        return f"a span is at most {wire.MAX_SPAN_BYTES} bytes"
    if not _TRACE_ID.fullmatch(span.trace_id):
        return "trace_id must be 32 lower-case hex digits, not all zero"
    if not _SPAN_ID.fullmatch(span.span_id):
        return "span_id must be 16 lower-case hex digits, not all zero"
    if span.parent_span_id and not _SPAN_ID.fullmatch(span.parent_span_id):
        return "parent_span_id must be empty, or 16 lower-case hex digits, not all zero"
    if not 0 < len(span.name) <= wire.MAX_TEXT:
        return f"name must have 1 to {wire.MAX_TEXT} characters"
    if not 0 < span.start_unix_nano <= span.end_unix_nano <= time.time_ns() + MAX_AHEAD_NS:
        return "it must start before it ends, and end at most an hour from now"
    return None
