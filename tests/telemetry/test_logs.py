import contextvars
import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_runtime.telemetry import Timeline
from toolcell_runtime.telemetry.logs import JsonLines, TextLines

SECRET = 'pa"ss\\wörd'


def mask(data):
    return data.replace(SECRET.encode(), b"[secret]")


def record(message, error=None, **fields):
    exc_info = error and (type(error), error, None)
    made = logging.LogRecord("toolcell_runtime.x", logging.INFO, "", 0, message, None, exc_info)
    made.fields = fields
    return made


@pytest.mark.parametrize("style", [JsonLines, TextLines])
def test_a_secret_is_masked_wherever_it_stands_even_if_it_needs_escaping(style):
    line = style(mask).format(record(f"a {SECRET}", ValueError(SECRET), url=f"b {SECRET}"))
    assert line.count("[secret]") == 3
    assert "rd" not in line


@given(st.text(), st.text())
def test_any_text_stays_inside_one_json_line(message, tool):
    line = JsonLines(mask).format(record(message, tool=tool))
    assert len(line.splitlines()) == 1
    parsed = json.loads(line)
    assert (parsed.get("message", ""), parsed.get("tool", "")) == (message, tool)


def test_text_cannot_forge_a_line_or_drive_the_terminal():
    text = TextLines(mask).format(record("a\n12:00:00 info forged", tool="\x1b[2J\nb\ud800"))
    assert "\x1b" not in text
    assert [line.startswith(" ") for line in text.splitlines()] == [False, True]


def test_a_line_carries_the_trace_id_only_while_its_call_lasts():
    def during_and_after():
        timeline = Timeline("m", {}, lambda *_: None)
        during = json.loads(JsonLines(mask).format(record("x")))
        timeline.finish(None, None)
        return timeline, during, json.loads(JsonLines(mask).format(record("x")))

    timeline, during, after = contextvars.Context().run(during_and_after)
    assert (during["trace_id"], during["span_id"]) == (timeline.trace_id, timeline.span_id)
    assert "trace_id" not in after
