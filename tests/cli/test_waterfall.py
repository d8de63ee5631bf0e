from hypothesis import given
from hypothesis import strategies as st

from toolcell.v1.traces_pb2 import Span
from toolcell_cli import waterfall
from toolcell_cli.commands.trace import draw
from toolcell_cli.console.run import Run


def span(name, span_id, parent="", start=1, end=100, caller="ana", reporter="", **attributes):
    return Span(
        name=name,
        span_id=span_id,
        parent_span_id=parent,
        start_unix_nano=start,
        end_unix_nano=end,
        caller=caller,
        reporter=reporter,
        attributes=attributes,
    )


def outline(spans):
    return [(step.depth, step.span.name) for step in waterfall.lay_out(spans)]


ids = st.sampled_from(["", "a", "b", "c", "d"])
times = st.tuples(st.integers(1, 2**62), st.integers(1, 2**62)).map(sorted)


@given(st.lists(st.tuples(ids, ids, times), min_size=1, max_size=12))
def test_every_span_is_drawn_once_inside_the_chart_whatever_its_ids(shapes):
    spans = [span(str(n), own, parent, *when) for n, (own, parent, when) in enumerate(shapes)]
    steps = waterfall.lay_out(spans)
    assert sorted(step.span.name for step in steps) == sorted(each.name for each in spans)
    assert all(0 <= step.offset <= step.offset + step.width <= 1 + 1e-9 for step in steps)


def test_children_follow_their_parent_in_order_of_start():
    spans = [span("late", "c", "a", 50), span("early", "b", "a", 5), span("root", "a")]
    assert outline([*spans, span("inner", "d", "b", 60)]) == [
        (0, "root"),
        (1, "early"),
        (2, "inner"),
        (1, "late"),
    ]


def test_what_follows_approval_comes_after_the_phases_that_led_to_it():
    spans = [span("call", "a"), span("continue", "b", "a", 2), span("policy", "c", "a", 3)]
    assert outline(spans) == [(0, "call"), (1, "policy"), (1, "continue")]


def test_a_very_deep_trace_is_laid_out():
    spans = [span("s", str(n + 1), str(n)) for n in range(5000)]
    assert outline(spans)[-1] == (waterfall.MAX_DEPTH, "s")


def test_a_reported_span_adopts_neither_the_runtimes_phases_nor_another_callers_spans():
    spans = [
        span("same id", "a", start=1, reporter="ana"),
        span("foreign", "p", start=2, caller="ben", reporter="ben"),
        span("call", "a", "p", start=3),
        span("run", "b", "a", start=4),
    ]
    assert outline(spans) == [(0, "same id"), (0, "foreign"), (0, "call"), (1, "run")]


def test_the_terminal_shows_a_reporters_text_as_marked_text(capsys):
    spans = [span("\x1b[2J[red]x\n  Execute", "a", reporter="ana"), span("run", "b", "a")]
    draw(waterfall.lay_out(spans), phases=False, truncated=False)
    _, _, reported, measured, _, footnote = capsys.readouterr().out.splitlines()
    assert reported.startswith("* \\x1b[2J[red]x   Execute")
    assert measured.startswith("    run")
    assert footnote.startswith("* Reported by ana.")


def test_parallel_calls_count_once_in_the_time_spent_in_tools():
    calls = [("a", 10, 30), ("b", 15, 25), ("c", 20, 40), ("d", 60, 70)]
    run = Run([span("Execute", own, "", start, end, tool="x") for own, start, end in calls])
    assert run.tool_time == 40
