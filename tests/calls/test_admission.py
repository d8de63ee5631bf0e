import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_runtime.calls.admission import Admission, Ticket
from toolcell_runtime.calls.config import QueueConfig
from toolcell_runtime.core.errors import RequestError


def admission(**settings):
    return Admission(QueueConfig(**settings), 0)


async def queue(gate, *tickets):
    tasks = [asyncio.create_task(gate.enter(ticket)) for ticket in tickets]
    await settle()
    return tasks


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_the_caller_with_the_fewest_running_goes_first():
    gate, running = admission(max_running=2), [Ticket("busy", 1), Ticket("busy", 1)]
    *_, earlier, later = await queue(gate, *running, Ticket("busy", 1), Ticket("quiet", 1))
    gate.leave(running[0])
    await settle()
    assert (earlier.done(), later.done()) == (False, True)


async def test_a_full_queue_sheds_the_heaviest_callers_newest_call():
    gate = admission(max_running=1, max_queued=2)
    _, first, second, light = await queue(gate, *(Ticket(who, 1) for who in "aaab"))
    assert (first.done(), light.done()) == (False, False)
    assert second.exception().reason == "QUEUE_FULL"
    assert second.exception().retry_after > 0


async def test_a_tool_at_its_cap_holds_up_no_other_tool():
    capped = (("slow", 1),)
    tasks = await queue(admission(), Ticket("a", 1, capped), Ticket("a", 1, capped), Ticket("a", 1))
    assert [task.done() for task in tasks] == [True, False, True]


async def test_small_calls_cannot_starve_a_large_one():
    gate, small = admission(memory_mib=100), Ticket("a", 10)
    _, large, later = await queue(gate, small, Ticket("a", 100), Ticket("a", 10))
    assert (large.done(), later.done()) == (False, False)
    gate.leave(small)
    await settle()
    assert (large.done(), later.done()) == (True, False)


async def test_the_budget_is_a_share_of_the_hosts_memory():
    gate = Admission(QueueConfig(), 2048 << 20)
    tasks = await queue(gate, *(Ticket("a", 512) for _ in range(4)))
    assert [task.done() for task in tasks] == [True, True, True, False]


async def test_a_call_that_waits_too_long_is_refused():
    gate = admission(max_running=1, max_wait_seconds=0.01)
    await gate.enter(Ticket("a", 1))
    with pytest.raises(RequestError, match="no turn"):
        await gate.enter(Ticket("a", 1))
    assert gate.queued == 0


_steps = st.one_of(
    st.tuples(st.just("enter"), st.sampled_from("abc"), st.sampled_from([10, 60]), st.booleans()),
    st.tuples(st.sampled_from(["finish", "cancel"]), st.integers(0, 50)),
    st.tuples(st.just("settle")),
)


@given(st.lists(_steps, max_size=40))
def test_no_order_of_events_passes_a_bound_or_leaks_a_turn(steps):
    async def scenario():
        gate, inside, calls = admission(max_running=3, max_queued=4, memory_mib=100), set(), []

        async def call(ticket, done):
            await gate.enter(ticket)
            inside.add(ticket)
            try:
                assert len(inside) <= 3
                assert sum(each.memory_mib for each in inside) <= 100
                assert sum(bool(each.limits) for each in inside) <= 1
                await done.wait()
            finally:
                inside.remove(ticket)
                gate.leave(ticket)

        for kind, *given_ in steps:
            if kind == "enter":
                ticket = Ticket(*given_[:2], (("tool", 1),) if given_[2] else ())
                calls.append((asyncio.create_task(call(ticket, done := asyncio.Event())), done))
            elif kind == "settle":
                await settle()
            elif calls:
                task, done = calls[given_[0] % len(calls)]
                done.set() if kind == "finish" else task.cancel()
            await asyncio.sleep(0)
            assert gate.queued <= 4
        for _, done in calls:
            done.set()
        ends = await asyncio.gather(*(task for task, _ in calls), return_exceptions=True)
        assert all(isinstance(end, RequestError | asyncio.CancelledError | None) for end in ends)
        assert (gate.running, gate.queued) == (0, 0)

    asyncio.run(asyncio.wait_for(scenario(), 10))
