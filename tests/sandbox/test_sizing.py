"""How the cap on warm sandboxes is shared between tools. Pure."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell_runtime.sandbox.pool.demand import Demand
from toolcell_runtime.sandbox.pool.sizing import HINT_PRIORITY, ToolCounts, warm_targets
from toolcell_runtime.sandbox.pool.tool_pool import ToolPool


def tools_with(minimums):
    tools = [ToolPool(None, Demand()) for _ in minimums]
    for rank, (tool, min_warm) in enumerate(zip(tools, minimums, strict=True)):
        tool.demand.configure(rank, min_warm)
    return tools


def settle(tools, cap, now, memory=math.inf):
    for _ in range(100):
        targets = warm_targets([tool.counts(4, now) for tool in tools], cap, memory, 4)
        if targets == warm(tools):
            return
        for tool, target in zip(tools, targets, strict=True):
            tool.ready = [object()] * target
    raise AssertionError("the tools keep evicting each other's sandboxes")


def warm(tools):
    return [len(tool.ready) for tool in tools]


def use(tool, now):
    tool.demand.record_call(now)
    return bool(tool.ready and tool.ready.pop())


@st.composite
def tool_counts(draw):
    current, min_warm = draw(st.integers(0, 6)), draw(st.integers(0, 2))
    values = st.floats(0.01, 100) | st.just(HINT_PRIORITY)
    priorities = [math.inf] * min_warm + sorted(draw(st.lists(values, max_size=8)), reverse=True)
    priorities += [0.0] * (current - len(priorities))
    ready = draw(st.integers(0, current))
    return ToolCounts(current, ready, min_warm, draw(st.integers(0, 100)), priorities)


@settings(max_examples=200)
@given(
    st.lists(tool_counts(), max_size=5), st.integers(0, 20), st.integers(0, 900), st.integers(0, 4)
)
def test_targets_can_be_reached_keep_the_limits_and_evict_only_for_a_gain(
    tools, cap, memory, starts
):
    def within_limits(counts):
        pairs = zip(counts, tools, strict=True)
        held = sum(max(count - tool.min_warm, 0) * tool.bytes_each for count, tool in pairs)
        return sum(counts) <= cap and held <= memory

    targets = warm_targets(tools, cap, memory, starts)
    started, evicted = [], []
    for tool, target in zip(tools, targets, strict=True):
        assert tool.current - tool.ready <= target <= len(tool.priorities)
        started += tool.priorities[tool.current : target]
        evicted += tool.priorities[target : tool.current]
    assert len(started) <= starts
    if within_limits([tool.current - tool.ready for tool in tools]):
        assert within_limits(targets)
    if evicted and within_limits([tool.current for tool in tools]):
        assert sum(started) > 2 * sum(evicted)


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=8),
    st.integers(0, 20),
    st.integers(1, 300) | st.just(math.inf),
    st.lists(
        st.tuples(st.integers(0, 7), st.floats(0, 300), st.booleans(), st.integers(0, 100)),
        max_size=30,
    ),
)
def test_any_demand_settles_within_the_caps_and_keeps_each_minimum(minimums, cap, memory, events):
    tools, now = tools_with(minimums), 0.0
    for number, pause, hint, bytes_each in events:
        now += pause
        tool = tools[number % len(tools)]
        tool.demand.record_hint(now) if hint else use(tool, now)
        tool.bytes_each = bytes_each
        settle(tools, cap, now, memory)
        assert sum(warm(tools)) <= cap
        pairs = list(zip(tools, minimums, strict=True))
        assert sum(max(len(tool.ready) - n, 0) * tool.bytes_each for tool, n in pairs) <= memory
        if sum(minimums) <= cap:
            assert all(len(tool.ready) >= n for tool, n in pairs)


@pytest.mark.parametrize(("cap", "expected"), [(1, [0, 0, 1]), (2, [0, 1, 1]), (3, [1, 1, 1])])
def test_the_order_is_min_warm_then_hints_then_recent_use(cap, expected):
    used, hinted, _ = tools = tools_with([0, 0, 1])
    use(used, 0)
    hinted.demand.record_hint(0)
    settle(tools, cap, 0)
    assert warm(tools) == expected


@pytest.mark.parametrize(("priority", "expected"), [(2.0, [1, 0]), (2.1, [0, 1])])
def test_an_eviction_needs_more_than_twice_the_priority(priority, expected):
    tools = [ToolCounts(1, 1, 0, 0, [1.0]), ToolCounts(0, 0, 0, 0, [priority])]
    assert warm_targets(tools, 1, math.inf, 4) == expected


def test_of_500_tools_those_in_recent_use_are_warm():
    tools, chance = tools_with([0] * 500), random.Random(1)
    for start, in_use in [(0, tools[100:106]), (900, tools[400:406])]:
        hits = []
        for second in range(start, start + 100):
            hits.append(use(chance.choices(in_use, [32, 16, 8, 4, 2, 2])[0], second))
            settle(tools, 16, second)
        assert hits.count(False) <= len(in_use)


def test_a_heavy_tool_takes_memory_from_idle_ones_only_if_it_then_fits():
    first, idle, heavy, huge = tools = tools_with([0] * 4)
    first.bytes_each, idle.bytes_each, heavy.bytes_each, huge.bytes_each = 1, 50, 60, 101
    settle(tools, 32, 0, memory=100)
    use(huge, 0)
    settle(tools, 32, 0, memory=100)
    assert warm(tools) == [8, 1, 0, 0]
    use(heavy, 0)
    settle(tools, 32, 0, memory=100)
    assert warm(tools) == [8, 0, 1, 0]


def test_neither_a_heavy_minimum_nor_a_heavy_hint_empties_the_pool():
    first, pinned, hinted = tools = tools_with([0, 1, 0])
    first.bytes_each, pinned.bytes_each, hinted.bytes_each = 10, 500, 95
    settle(tools, 32, 0, memory=100)
    hinted.demand.record_hint(0)
    settle(tools, 32, 0, memory=100)
    assert warm(tools) == [8, 1, 0]
