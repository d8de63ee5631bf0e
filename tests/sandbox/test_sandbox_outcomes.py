"""How a Sandbox turns what its container does into an outcome, on the in-memory engine."""

import asyncio

import pytest

from tests.sandbox.memory_engine import MemoryEngine, ToolFailure, memory_pool, memory_spec
from tests.sandbox.rig import run
from tests.sandbox.virtual_time import in_virtual_time


async def call_once(handler, arguments=None, **options):
    async with memory_pool(MemoryEngine(handler)) as pool:
        return await run(await pool.take(memory_spec()), arguments or {}, **options)


@in_virtual_time
async def test_arguments_and_files_go_in_and_the_result_output_and_files_come_back():
    def handler(call):
        call.print("out")
        call.print("err", "stderr")
        call.return_file("upper.txt", call.files["in.txt"].upper())
        return {"double": 2 * call.arguments["n"]}

    call = await call_once(handler, {"n": 21}, files={"in.txt": b"abc"})
    assert (call.outcome, call.result) == ("OK", {"double": 42})
    assert (call.stdout, call.stderr, call.files) == (b"out", b"err", {"upper.txt": b"ABC"})


@pytest.mark.parametrize("transient", [False, True])
@in_virtual_time
async def test_a_failure_keeps_its_message_and_whether_it_is_transient(transient):
    def handler(call):
        raise ToolFailure("No stock.", transient=transient)

    call = await call_once(handler)
    assert (call.outcome, call.error, call.transient) == ("TOOL_ERROR", "No stock.", transient)


@pytest.mark.parametrize(
    ("handler", "outcome"),
    [
        (lambda call: call.hang(), "TIMEOUT"),
        (lambda call: call.print("x" * 101) or call.hang(), "OUTPUT_LIMIT"),
        (lambda call: call.print("x" * 100), "OK"),
        (lambda call: call.die(3), "TOOL_ERROR"),
        (lambda call: call.die(137, out_of_memory=True), "OUT_OF_MEMORY"),
        (lambda call: call.die(0), "UNKNOWN"),
    ],
)
@in_virtual_time
async def test_each_ending_has_its_outcome(handler, outcome):
    assert (await call_once(handler, output_bytes=100)).outcome == outcome


@pytest.mark.parametrize("frozen", [False, True])
@in_virtual_time
async def test_a_container_is_killed_only_if_it_ignores_stop(frozen):
    cancelled = asyncio.get_running_loop().create_future()

    async def handler(call):
        call.container.frozen = frozen
        cancelled.set_result("No longer needed.")
        await call.hang()

    async with memory_pool(engine := MemoryEngine(handler)) as pool:
        call = await run(await pool.take(memory_spec()), {}, cancelled=cancelled)
        assert (call.outcome, call.error) == ("CANCELLED", "No longer needed.")
        assert bool(engine.started[0].exit) == frozen
