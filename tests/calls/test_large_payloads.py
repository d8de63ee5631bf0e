"""Large calls and a busy runtime: outcomes stay right, and memory stays bounded."""

import asyncio
import random
import time

import pytest

from tests.calls.test_runner import outcome, runtime, tools, until  # noqa: F401
from toolcell_runtime.calls.approvals import decision
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store.ledger import records


def test_files_of_any_sizes_read_back_whole():
    rng = random.Random(1)
    for _ in range(20):
        files, expected = Files(64 * MIB), {}
        for path in map(str, range(rng.randrange(1, 12))):
            for _ in range(rng.randrange(1, 4)):
                data = rng.randbytes(rng.choice([0, 1, 999, 100_000, MIB // 4, 600_000]))
                files.add(path, data)
                expected[path] = expected.get(path, b"") + data
            assert {f.path: f.content for f in files.describe(content=True)} == expected
        assert b"".join(data for _, data in files.chunks()) == b"".join(expected.values())


async def test_a_tool_that_ended_while_the_runtime_was_paused_keeps_its_outcome(runtime):  # noqa: F811
    async def end_during_a_pause(call):
        time.sleep(0.4)
        for _ in range(3):  # The overdue timer runs before the answer is read.
            await asyncio.sleep(0)
        return {"text": "done"}

    runtime.engine.handler = end_during_a_pause
    assert outcome(await runtime.call(timeout_seconds=0.05)) == "OK"
    runtime.engine.handler = lambda call: call.hang()
    assert outcome(await runtime.call(timeout_seconds=0.05)) == "TIMEOUT"


async def test_waiting_for_a_call_reads_no_body_until_it_ends(runtime, monkeypatch):  # noqa: F811
    call, registry = await runtime.call("ask"), runtime.runner.registry
    stored, select, read_bodies = await runtime.stored(call), records.select, []

    def counting(db, keys, *rest):
        read_bodies.append(keys is not None)
        return select(db, keys, *rest)

    monkeypatch.setattr(records, "select", counting)
    await registry.require_own(call.call_id, runtime.live.current.policy.callers.caller("local"))
    waiting = asyncio.create_task(registry.wait(call.call_id, through_approval=True))
    await until(lambda: len(read_bodies) > 3)
    assert not any(read_bodies)
    await runtime.runner.resume(stored, decision(approved=True))
    assert (await waiting).result_json == '{"text":"ask"}'


async def test_large_arguments_share_a_budget_that_small_calls_do_not_need(runtime):  # noqa: F811
    release, large = asyncio.Event(), "x" * 400_000

    async def handler(call):
        if call.arguments["password"] == large:
            await release.wait()
        return {"text": ""}

    runtime.engine.handler, runtime.runner.memory._held._max_bytes = handler, 2 * MIB
    held = [runtime.start(password=large)[1] for _ in range(2)]
    await until(lambda: len(runtime.engine.calls) == 2)
    with pytest.raises(RequestError) as raised:
        await runtime.call(password=large, request_id="r")
    assert raised.value.reason == "TOO_MANY_LARGE_CALLS" and raised.value.retry_after
    assert outcome(await runtime.call(password="x" * 30_000)) == "OK"
    release.set()
    assert [outcome((await each).call) for each in held] == ["OK", "OK"]
    assert outcome(await runtime.call(password=large, request_id="r")) == "OK"


async def test_large_results_are_recorded_a_few_at_a_time_and_small_ones_do_not_wait(
    runtime,  # noqa: F811
    monkeypatch,
):
    finish, release, recording = runtime.store.ledger.finish, asyncio.Event(), []

    async def slowly(call, **options):
        if len(call.result_json) > MIB:
            recording.append(call.call_id)
            await release.wait()
        return await finish(call, **options)

    monkeypatch.setattr(runtime.store.ledger, "finish", slowly)
    runtime.runner.memory._copying._seconds = 3600
    runtime.engine.handler = lambda call: {"text": "x" * int(call.arguments["text"])}
    large = [runtime.start(str(6 * MIB))[1] for _ in range(5)]
    await until(lambda: len(runtime.engine.calls) == 5 and len(recording) == 2)
    assert outcome(await runtime.call("1")) == "OK"
    assert len(recording) == 2
    release.set()
    assert [outcome((await each).call) for each in large] == ["OK"] * 5
