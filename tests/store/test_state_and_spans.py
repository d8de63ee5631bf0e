from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.store.calls import ODD, until
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import SpanRow
from toolcell_runtime.store.drivers import driver_for, escaped, indexed, unescaped


def span(trace_id, caller="ada", name="call", start_ns=5, error=False):
    return SpanRow(trace_id, "01", "", name, start_ns, 2**64 - 1, error, caller, ODD, b"\0\xff")


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_is_stored_as_ascii_that_reads_back(text):
    assert escaped(text).isascii() and "\0" not in escaped(text)
    assert unescaped(escaped(text)) == text
    assert indexed("x" * 199 + text) != indexed("x" * 199 + text + "y")


async def test_state_reaches_watchers_here_at_once_and_on_another_replica_soon(site):
    async with site.open() as one, site.open() as two:
        here, there = [], []
        one.state.watch(here.append)
        two.state.watch(there.append)
        await one.state.put("tokens", ODD, {"name": ODD}, actor="root")
        assert here == [{}, {"tokens": {ODD: {"name": ODD}}}]

        async def arrived():
            return there == here

        await until(arrived)
        assert await two.state.delete("tokens", ODD, actor="root")
        assert not await two.state.delete("tokens", ODD, actor="root")
        assert await one.state.all() == {}


async def test_spans_read_back_for_their_caller_alone(store):
    rows = [span("t"), span("t", caller=ODD, name=ODD), span("t"), span("u")]
    await store.spans.add(rows)
    assert await store.spans.trace("t") == rows[:3]
    assert await store.spans.trace("t", caller=ODD) == [rows[1]]


async def test_recent_traces_page_by_arrival(store):
    await store.spans.add([span("a"), span("b", error=True), span("c", caller="bob")])
    await store.spans.add([span("a", name="root", start_ns=1), span("b")])
    first = await store.spans.recent(limit=2)
    assert [(t.trace_id, t.name, t.error) for t in first] == [
        ("b", "call", True),
        ("a", "root", False),
    ]
    assert [t.trace_id for t in await store.spans.recent(before=first[-1].cursor)] == ["c"]
    assert [t.trace_id for t in await store.spans.recent(errors_only=True)] == ["b"]
    assert [t.trace_id for t in await store.spans.recent(caller="bob")] == ["c"]


async def test_a_damaged_span_spoils_its_own_trace_alone(site, store):
    await store.spans.add([span("a"), span("b"), span("c")])
    with closing(driver_for(site.url).connect()) as db:
        sealed = bytes(db.value("SELECT data FROM spans WHERE trace_id = 'b'"))
        db.run("UPDATE spans SET data = ? WHERE trace_id = 'b'", sealed[:-1])
    listed = [(t.trace_id, t.name, t.error) for t in await store.spans.recent()]
    assert listed == [("c", "call", False), ("b", "(damaged)", True), ("a", "call", False)]
    with pytest.raises(RequestError, match="has been changed"):
        await store.spans.trace("b")
