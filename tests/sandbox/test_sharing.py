"""How the cap on warm containers is shared, with no containers."""

import random

from hypothesis import given
from hypothesis import strategies as st

from toolcell_runtime.sandbox.demand import Demand
from toolcell_runtime.sandbox.lane import Lane, next_move


def lanes_of(floors):
    lanes = [Lane(None, Demand()) for _ in floors]
    for rank, (lane, floor) in enumerate(zip(lanes, floors, strict=True)):
        lane.demand.place(rank, floor)
    return lanes


def settle(lanes, cap, now):
    for _ in range(1000):
        grow, shrink = next_move(lanes, cap, now)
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
    st.lists(st.tuples(st.integers(0, 7), st.floats(0, 300), st.booleans()), max_size=30),
)
def test_any_demand_settles_within_the_cap_and_keeps_each_minimum(floors, cap, events):
    lanes, now = lanes_of(floors), 0.0
    for number, pause, hint in events:
        now += pause
        lane = lanes[number % len(lanes)]
        lane.demand.hint(now) if hint else use(lane, now)
        settle(lanes, cap, now)
        assert sum(len(lane.ready) for lane in lanes) <= cap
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
