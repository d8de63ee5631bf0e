"""How the cap on warm containers is shared, with no containers."""

import math
import random

from hypothesis import given
from hypothesis import strategies as st

from toolcell_runtime.sandbox.pool.demand import Demand
from toolcell_runtime.sandbox.pool.tool_pool import ToolPool, next_move


def lanes_of(floors):
    lanes = [ToolPool(None, Demand()) for _ in floors]
    for rank, (lane, floor) in enumerate(zip(lanes, floors, strict=True)):
        lane.demand.place(rank, floor)
    return lanes


def settle(lanes, cap, now, memory=math.inf):
    for _ in range(1000):
        grow, shrink = next_move(lanes, cap, memory, now)
        if not (grow or shrink):
            return
        if shrink:
            shrink.ready.pop()
        if grow:
            grow.ready.append(object())
    raise AssertionError("the tools keep trading containers")


def use(lane, now):
    lane.demand.record(now)
    return bool(lane.ready and lane.ready.pop())


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=8),
    st.integers(0, 20),
    st.integers(1, 300) | st.just(math.inf),
    st.lists(
        st.tuples(st.integers(0, 7), st.floats(0, 300), st.booleans(), st.integers(0, 100)),
        max_size=30,
    ),
)
def test_any_demand_settles_within_the_caps_and_keeps_each_minimum(floors, cap, memory, events):
    lanes, now = lanes_of(floors), 0.0
    for number, pause, hint, footprint in events:
        now += pause
        lane = lanes[number % len(lanes)]
        lane.demand.hint(now) if hint else use(lane, now)
        lane.footprint = footprint
        settle(lanes, cap, now, memory)
        assert sum(len(lane.ready) for lane in lanes) <= cap
        pairs = zip(lanes, floors, strict=True)
        assert sum(max(len(lane.ready) - n, 0) * lane.footprint for lane, n in pairs) <= memory
        if sum(floors) <= cap:
            assert all(len(lane.ready) >= n for lane, n in zip(lanes, floors, strict=True))


def test_of_500_tools_those_in_recent_use_are_warm():
    lanes, chance = lanes_of([0] * 500), random.Random(1)
    for start, in_use in [(0, lanes[100:106]), (900, lanes[400:406])]:
        hits = []
        for second in range(start, start + 100):
            hits.append(use(chance.choices(in_use, [32, 16, 8, 4, 2, 2])[0], second))
            settle(lanes, 16, second)
        assert hits.count(False) <= len(in_use)


def test_a_heavy_tool_takes_memory_from_idle_ones_only_if_it_then_fits():
    first, idle, heavy, huge = lanes = lanes_of([0] * 4)
    first.footprint, idle.footprint, heavy.footprint, huge.footprint = 1, 50, 60, 101
    settle(lanes, 32, 0, memory=100)
    use(huge, 0)
    settle(lanes, 32, 0, memory=100)
    assert [len(lane.ready) for lane in lanes] == [8, 1, 0, 0]
    use(heavy, 0)
    settle(lanes, 32, 0, memory=100)
    assert [len(lane.ready) for lane in lanes] == [8, 0, 1, 0]


def test_neither_a_heavy_minimum_nor_a_heavy_hint_empties_the_pool():
    first, pinned, hinted = lanes = lanes_of([0, 1, 0])
    first.footprint, pinned.footprint, hinted.footprint = 10, 500, 95
    settle(lanes, 32, 0, memory=100)
    hinted.demand.hint(0)
    settle(lanes, 32, 0, memory=100)
    assert [len(lane.ready) for lane in lanes] == [8, 1, 0]
