"""What the trace page says about a run: where its time went, its model turns and its calls."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from toolcell.v1.traces_pb2 import Span
from toolcell_cli import waterfall
from toolcell_cli.waterfall import Step

MAX_CARDS = 12

_VISIBLE_SHARE = 0.02


@dataclass(frozen=True)
class CallCard:
    step: Step
    phases: list[Step]
    """On the call's own scale: beside a model's turn they would be too short to see."""

    @property
    def call_id(self) -> str:
        return self.step.span.attributes.get("toolcell.call.id", "")


class Run:
    """A summary of one trace, computed once for the template."""

    def __init__(self, spans: Sequence[Span]) -> None:
        steps = waterfall.lay_out(spans)
        self.start, self.length = waterfall.extent(spans)
        self.title = steps[0].label
        self.callers = sorted({span.caller for span in spans})
        self.reporters = sorted({span.reporter for span in spans} - {""})
        self.failed = any(span.error for span in spans)
        self.turns = [step for step in steps if step.kind == "model"]
        self.calls = [step for step in steps if step.kind == "call"]
        self.rows = [s for s in steps if s.kind != "phase" or s.width >= _VISIBLE_SHARE]
        self.model_time = _elapsed(step.span for step in self.turns)
        self.tool_time = _elapsed(step.span for step in self.calls)
        self.input_tokens = self._tokens("gen_ai.usage.input_tokens")
        self.output_tokens = self._tokens("gen_ai.usage.output_tokens")
        phases = defaultdict(list)
        for step in steps:
            if step.kind == "phase":
                phases[step.span.parent_span_id].append(step.span)
        self.cards = [
            CallCard(call, waterfall.lay_out([call.span, *phases[call.span.span_id]])[1:])
            for call in self.calls[:MAX_CARDS]
        ]

    def _tokens(self, key: str) -> int:
        counts = (step.span.attributes.get(key, "") for step in self.turns)
        return sum(int(count) for count in counts if count.isdecimal())


def _elapsed(spans: Iterable[Span]) -> int:
    """Nanoseconds in which any of the spans was under way, so that parallel ones count once."""
    total = reached = 0
    for start, end in sorted((span.start_unix_nano, span.end_unix_nano) for span in spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
