"""Lays a trace out as a waterfall, for the terminal and the console alike."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from toolcell.v1.traces_pb2 import Span

Kind = Literal["agent", "model", "tool", "call", "phase", "connection", "other"]

MAX_DEPTH = 12

_OPERATIONS: dict[str, Kind] = {"invoke_agent": "agent", "chat": "model", "execute_tool": "tool"}


@dataclass(frozen=True)
class Step:
    """One row of the waterfall: a span, its indentation and the position of its bar."""

    span: Span
    depth: int
    kind: Kind
    label: str
    note: str
    offset: float
    """Where the bar starts, as a share of the whole trace. `width` is a share too."""
    width: float

    @property
    def duration(self) -> str:
        return duration(self.span.end_unix_nano - self.span.start_unix_nano)


def duration(nanoseconds: int) -> str:
    seconds = max(0, nanoseconds) / 1e9
    if seconds < 0.01:
        return f"{seconds * 1000:.2f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def extent(spans: Sequence[Span]) -> tuple[int, int]:
    """When the trace began, and how many nanoseconds it lasted."""
    start = min(span.start_unix_nano for span in spans)
    return start, max(1, max(span.end_unix_nano for span in spans) - start)


def lay_out(spans: Sequence[Span]) -> list[Step]:
    """Every span once, each below its parent, siblings in order of their start."""
    if not spans:
        return []
    start, length = extent(spans)
    steps = []
    for span, depth in _tree(sorted(spans, key=_order)):
        kind = _kind(span)
        steps.append(
            Step(
                span,
                min(depth, MAX_DEPTH),
                kind,
                _label(span, kind),
                ", ".join(filter(None, _notes(span, kind))),
                (span.start_unix_nano - start) / length,
                (span.end_unix_nano - span.start_unix_nano) / length,
            )
        )
    return steps


def _order(span: Span) -> tuple[bool, int]:
    """Sorts by start, but puts a call's "continue" span last: it starts when the call arrived."""
    return span.name == "continue" and not span.reporter, span.start_unix_nano


def _tree(spans: Sequence[Span]) -> Iterable[tuple[Span, int]]:
    # Reporters choose their ids. So no span nests under another caller's, and where two share an
    # id, the one that the runtime measured gets the children.
    by_id: dict[tuple[str, str], int] = {}
    for index, span in enumerate(spans):
        if not span.reporter or (span.caller, span.span_id) not in by_id:
            by_id[span.caller, span.span_id] = index
    children: dict[int | None, list[int]] = defaultdict(list)
    for index, span in enumerate(spans):
        children[by_id.get((span.caller, span.parent_span_id))].append(index)
    seen = set()
    # After the roots come any spans whose parents form a cycle.
    for root in [*children[None], *range(len(spans))]:
        stack = [(root, 0)]
        while stack:
            index, depth = stack.pop()
            if index not in seen:
                seen.add(index)
                yield spans[index], depth
                stack += [(child, depth + 1) for child in reversed(children[index])]


def _kind(span: Span) -> Kind:
    if span.reporter:
        return _OPERATIONS.get(span.attributes.get("gen_ai.operation.name", ""), "other")
    if span.name == "connect" or "http.request.method" in span.attributes:
        return "connection"
    return "call" if span.attributes else "phase"


def _label(span: Span, kind: Kind) -> str:
    get = span.attributes.get
    if kind == "call":
        return f"{span.name.rpartition('/')[2]} {get('toolcell.tool.name', '')}".rstrip()
    if kind == "connection":
        return f"{span.name} {get('server.address', '')}:{get('server.port', '')}"
    return span.name


def _notes(span: Span, kind: Kind) -> Iterable[str | None]:
    get = span.attributes.get
    if kind == "call":
        yield get("toolcell.outcome") or get("rpc.status_code")
        yield get("toolcell.limit")
        yield {"true": "warm", "false": "cold"}.get(get("toolcell.sandbox.warm", ""))
        return
    yield get("error.type") or ("failed" if span.error else None)
    if kind == "model" and (tokens := get("gen_ai.usage.input_tokens")):
        yield f"{tokens} → {get('gen_ai.usage.output_tokens', '?')} tokens"
