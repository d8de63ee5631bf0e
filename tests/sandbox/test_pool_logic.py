"""The warm pool's decisions, on the in-memory engine and a virtual clock."""

import asyncio
import time

import pytest

from tests.sandbox.memory_engine import MemoryEngine, ToolFailure, memory_pool, memory_spec
from tests.sandbox.rig import run
from tests.sandbox.virtual_time import in_virtual_time
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.sandbox import BrokenTool, SandboxConfig, lifecycle, open_pool
from toolcell_runtime.sandbox.engines.engine import EngineError

TOOL = memory_spec()


async def call(pool, spec=TOOL):
    sandbox = await pool.take(spec)
    try:
        return await run(sandbox, {})
    finally:
        pool.retire(sandbox)


async def settled(pool):
    """Each tool's warm sandboxes, once refills and removals have had time to end."""
    await asyncio.sleep(5)
    tools = pool.status().tools
    assert not any(tool.starting for tool in tools.values())
    return {name: tool.warm for name, tool in tools.items()}


@in_virtual_time
async def test_a_burst_of_8_is_warm_by_default():
    async with memory_pool(MemoryEngine()) as pool:
        pool.serve([TOOL, memory_spec("other")])
        assert await settled(pool) == {"tool": 8, "other": 1}
        calls = await asyncio.gather(*(call(pool) for _ in range(9)))
    assert [each.usage.warm for each in calls] == [True] * 8 + [False]


@in_virtual_time
async def test_warm_containers_keep_to_an_eighth_of_the_hosts_memory():
    engine = MemoryEngine(memory_bytes=8 * 590 * MIB)
    engine.peak_bytes = 200 * MIB
    async with memory_pool(engine) as pool:
        pool.serve([TOOL])
        assert await settled(pool) == {"tool": 2}
        started = len(engine.started)
        assert await settled(pool) == {"tool": 2}
        assert (len(engine.containers), len(engine.started)) == (2, started)


@in_virtual_time
async def test_the_cap_goes_to_min_warm_and_then_to_tools_in_use():
    first, unused, rare = map(memory_spec, ("first", "unused", "rare"))
    async with memory_pool(MemoryEngine(), warm=3) as pool:
        pool.serve([first, unused, rare, memory_spec("pinned", min_warm=1)])
        assert await settled(pool) == {"first": 2, "unused": 0, "rare": 0, "pinned": 1}
        for _ in range(3):
            await call(pool, rare)
        assert await settled(pool) == {"first": 1, "unused": 0, "rare": 1, "pinned": 1}


@in_virtual_time
async def test_a_changed_tool_never_runs_on_a_stale_container():
    engine = MemoryEngine(lambda call: {"version": call.container.spec.version})
    old, new = memory_spec(version="1"), memory_spec(version="2")
    async with memory_pool(engine, warm=1) as pool:
        pool.serve([old])
        assert await settled(pool) == {"tool": 1}
        pool.serve([new])
        assert (await call(pool, new)).result == {"version": "2"}
        await settled(pool)
        assert [container.spec for container in engine.containers.values()] == [new]
        assert (await call(pool, old)).result == {"version": "1"}  # Admitted before the change.


@in_virtual_time
async def test_without_keep_warm_only_a_hint_starts_a_sandbox_early():
    spec = memory_spec(min_warm=1)
    async with memory_pool(engine := MemoryEngine(), keep_warm=False) as pool:
        pool.serve([spec])
        assert await settled(pool) == {"tool": 0}
        pool.warm(spec)
        assert await settled(pool) == {"tool": 1}
        assert (await call(pool, spec)).usage.warm
        await settled(pool)
        assert not engine.containers


@pytest.mark.parametrize("fault", ["dead", "frozen"])
@in_virtual_time
async def test_a_warm_container_that_does_not_answer_gets_no_call(fault):
    async with memory_pool(engine := MemoryEngine(), warm=1) as pool:
        pool.serve([TOOL])
        await settled(pool)
        (faulty,) = engine.started
        if fault == "dead":
            faulty.die()
        else:
            faulty.frozen = True
        assert (await call(pool)).outcome == "OK"
        assert await settled(pool) == {"tool": 1}
        assert faulty.id not in engine.containers


@in_virtual_time
async def test_a_tool_that_keeps_failing_backs_off_to_a_start_a_minute_and_recovers():
    def load(call):
        if call.tool == "tool":
            raise ToolFailure("A file is missing.")

    engine = MemoryEngine()
    engine.on_load = load
    async with memory_pool(engine, warm=2) as pool:
        pool.serve([TOOL])
        await asyncio.sleep(200)
        assert "A file is missing." in pool.status().tools["tool"].problem
        started = len(engine.started)
        with pytest.raises(BrokenTool, match="missing"):
            await call(pool)
        assert len(engine.started) == started
        await asyncio.sleep(601)
        assert len(engine.started) == started + 10
        assert (await call(pool, memory_spec("other"))).outcome == "OK"
        engine.on_load = lambda call: None
        await asyncio.sleep(61)
        assert not pool.status().tools["tool"].problem
        assert (await call(pool)).outcome == "OK"


@in_virtual_time
async def test_a_tool_that_exits_as_soon_as_it_has_loaded_backs_off_too():
    loaded = set()

    def load(call):
        if call.container in loaded:  # The last warm-up call.
            asyncio.get_running_loop().call_soon(call.die)
        loaded.add(call.container)

    engine = MemoryEngine()
    engine.on_load = load
    async with memory_pool(engine, warm=1) as pool:
        pool.serve([TOOL])
        await asyncio.sleep(60)
        assert "exited while loading" in pool.status().tools["tool"].problem
        assert len(engine.started) == 8


@in_virtual_time
async def test_one_failed_start_is_retried_and_two_fail_the_call():
    async with memory_pool(engine := MemoryEngine(), warm=0) as pool:
        engine.start_errors = [EngineError("No space.")]
        assert (await call(pool)).outcome == "OK"
        engine.start_errors = [EngineError("No space.")] * 2
        with pytest.raises(RequestError, match="No space"):
            await call(pool)


@in_virtual_time
async def test_calls_are_refused_while_the_engine_is_down():
    async with memory_pool(engine := MemoryEngine(), warm=1) as pool:
        pool.serve([TOOL])
        await settled(pool)
        engine.down = True
        with pytest.raises(RequestError, match="does not answer"):
            await call(pool)
        assert pool.status().engine_problem and not engine.calls
        engine.down = False
        assert await settled(pool) == {"tool": 1}
        assert (await call(pool)).outcome == "OK"


@in_virtual_time
async def test_steady_calls_delay_removals_by_a_quarter_of_a_second_at_most():
    async with memory_pool(engine := MemoryEngine()) as pool:
        pool.serve([TOOL])
        await settled(pool)
        used, began = (await call(pool)).sandbox_id, time.monotonic()
        while used in engine.containers:
            pool.expect(TOOL)
            await asyncio.sleep(0.01)
        assert 0.24 < time.monotonic() - began < 0.27


@in_virtual_time
async def test_abandoned_takes_and_calls_leave_nothing():
    engine = MemoryEngine(lambda call: call.hang())
    engine.start_seconds = 1
    async with memory_pool(engine, warm=0) as pool:
        pool.serve([TOOL])
        tasks = [asyncio.create_task(call(pool)) for _ in range(10)]
        await asyncio.sleep(1.5)
        assert len(engine.calls) == 4
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        assert await settled(pool) == {"tool": 0}
        assert not (pool.status().tools["tool"].busy or engine.containers)


@in_virtual_time
async def test_a_pool_without_an_engine_refuses_calls(tmp_path):
    async with open_pool(
        SandboxConfig(), tmp_path, store_id="s", instance_id="i", live_instances=None, connect=False
    ) as pool:
        pool.serve([TOOL])
        with pytest.raises(RequestError, match="without a container engine"):
            await call(pool)


@pytest.mark.parametrize("theirs", [TOOL, memory_spec("other")])
@in_virtual_time
async def test_one_callers_burst_does_not_delay_anothers_start(theirs):
    engine, order = MemoryEngine(), []
    engine.start_seconds = 1

    async def take(spec, caller):
        pool.retire(await pool.take(spec, caller))
        order.append(caller)

    async with memory_pool(engine, warm=0, parallel_starts=2) as pool:
        pool.serve([TOOL, memory_spec("other")])
        await asyncio.gather(*(take(TOOL, "busy") for _ in range(30)), take(theirs, "quiet"))
    assert len(order) == 31 and order.index("quiet") <= 3


@in_virtual_time
async def test_a_tool_in_use_stays_warm_during_a_flood_of_another():
    engine, other = MemoryEngine(), memory_spec("other")
    engine.start_seconds = 1
    async with memory_pool(engine, parallel_starts=2) as pool:
        pool.serve([TOOL, other])
        await asyncio.sleep(10)
        flood, found_warm = asyncio.gather(*(call(pool) for _ in range(60))), []
        for _ in range(5):
            await asyncio.sleep(3)
            found_warm.append((await call(pool, other)).usage.warm)
        assert found_warm == [True] * 5 and not flood.done()
        await flood


@in_virtual_time
async def test_live_runtimes_on_one_host_divide_its_memory():
    engine, shares = MemoryEngine(memory_bytes=8 * 1200 * MIB), []
    engine.peak_bytes, live = 200 * MIB, {"me", "other"}

    async def owners():
        return {"a": "me", "b": "other", "c": "other", "d": "dead"}

    async def live_instances():
        return live

    engine.owners = owners
    async with memory_pool(engine) as pool:
        pool.on_memory_change = shares.append
        pool.serve([TOOL])
        sweeper = asyncio.create_task(lifecycle._sweep_orphans(engine, pool, "me", live_instances))
        assert await settled(pool) == {"tool": 3}
        live.remove("other")
        await asyncio.sleep(20)
        assert await settled(pool) == {"tool": 6}
        sweeper.cancel()
    assert shares == [4800 * MIB, 9600 * MIB]
