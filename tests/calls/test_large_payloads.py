"""Large calls and a busy runtime: outcomes stay right, and memory stays bounded."""

import asyncio
import random
import threading
import time
from types import SimpleNamespace

import pytest

from tests.calls.test_runner import outcome, runtime, tools, until  # noqa: F401
from tests.sandbox.memory_engine import ToolFailure
from toolcell.v1 import runtime_pb2 as api
from toolcell_runtime.calls.approvals import decision
from toolcell_runtime.cluster.router import Router
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.server.tool_runtime import ToolRuntime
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
    waiting = asyncio.create_task(registry.wait_for_result(call.call_id, through_approval=True))
    await until(lambda: len(read_bodies) > 3)
    assert not any(read_bodies)
    await runtime.runner.resume(stored, decision(approved=True))
    assert (await waiting).call.result_json == '{"text":"ask"}'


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


def service_of(rt, peer=None):
    router = Router(rt.runner, None)
    if peer:
        router.peer_for = lambda _: asyncio.sleep(0, peer)
    caller = rt.live.current.policy.callers.caller("local")
    return ToolRuntime(rt.runner, router, rt.live, None, rt.telemetry), caller


def request_for(text):
    return api.ExecuteRequest(tool="login", arguments_json=f'{{"text":"{text}"}}', request_id=text)


@pytest.mark.parametrize("rpc", ["GetCall", "WaitCall", "CancelCall", "Execute"])
async def test_an_ended_calls_large_files_are_sent_a_few_at_a_time(runtime, rpc):  # noqa: F811
    def handler(call):
        for _ in range(int(call.arguments["text"])):
            call.return_file("out", bytes(MIB - 100))
        return {"text": ""}

    runtime.engine.handler, runtime.runner.memory._copying._seconds = handler, 3600
    (service, caller), sent, sending = service_of(runtime), asyncio.Event(), []
    ids = {}
    for mib in "60":
        reply = await asyncio.create_task(service.Execute(request_for(mib), caller))
        ids[mib] = reply.call.call_id

    async def ask(mib):
        by_id = rpc != "Execute"
        request = getattr(api, f"{rpc}Request")(call_id=ids[mib]) if by_id else request_for(mib)
        reply = await getattr(service, rpc)(request, caller)
        sending.append(sum(len(file.content) for file in reply.call.files))
        await sent.wait()

    asking = [asyncio.create_task(ask(mib)) for mib in "666660"]
    queues = runtime.runner.memory._copying._queues
    await until(lambda: len(sending) + sum(len(each.turns) for each in queues.values()) == 6)
    assert sorted(sending) == [0, 6 * (MIB - 100), 6 * (MIB - 100)]
    sent.set()
    await asyncio.gather(*asking)
    assert sending.count(6 * (MIB - 100)) == 5


async def test_a_large_body_is_read_back_in_a_turn_and_a_small_one_at_once(runtime):  # noqa: F811
    large, small = await runtime.call(password="x" * MIB), await runtime.call()
    registry, copying = runtime.runner.registry, runtime.runner.memory._copying
    copying._seconds = 3600
    end_turn = await copying.take("local", 16 * MIB)
    reading = asyncio.create_task(registry.result(large.call_id))
    await until(lambda: copying._queues or reading.done())
    assert (await registry.result(small.call_id)).answer == small
    assert not reading.done()
    end_turn()
    assert (await reading).answer == large


@pytest.mark.parametrize("rpc", ["Execute", "ExecuteStream", "NeedsApproval"])
async def test_forwarded_requests_and_questions_count_against_the_budget(runtime, rpc):  # noqa: F811
    async def stream_of(message, *_):
        yield message

    peer = SimpleNamespace(forward=lambda *_: asyncio.sleep(0, "sent"), execute_stream=stream_of)
    service, caller = service_of(runtime, peer)
    runtime.runner.memory._held._max_bytes = 2 * MIB

    async def send(size):
        fields = {"tool": "login", "arguments_json": f'{{"text":"{"x" * size}"}}'}
        if rpc == "ExecuteStream":
            parts = stream_of(api.ExecuteStreamRequest(request=fields))
            return [reply async for reply in service.ExecuteStream(parts, caller)]
        return await getattr(service, rpc)(getattr(api, f"{rpc}Request")(**fields), caller)

    with pytest.raises(RequestError) as raised:
        await send(MIB)
    assert raised.value.reason == "TOO_MANY_LARGE_CALLS"
    for _ in range(3):
        await send(MIB // 2)


async def test_secrets_in_large_files_are_masked_off_the_event_loop(runtime, monkeypatch):  # noqa: F811
    filtered, threads, secret = Files.filtered, [], "a-secret-value"

    def handler(call):
        for part in (bytes(MIB - 100), bytes(95) + secret.encode()):
            call.return_file("out", part)
        return {"text": ""}

    def noting(*arguments):
        threads.append(threading.current_thread())
        return filtered(*arguments)

    monkeypatch.setattr(Files, "filtered", noting)
    monkeypatch.setenv("KEY", secret)
    runtime.configure('[secrets.key]\nenv = "KEY"\n[grants.login]\nsecrets = ["key"]\npin = false')
    runtime.engine.handler = handler
    [file] = (await runtime.call()).files
    assert file.content.lstrip(b"\0") == b"[secret]"
    assert threads and threading.current_thread() not in threads


async def test_a_fallback_does_not_wait_for_the_failed_calls_turn(runtime):  # noqa: F811
    def handler(call):
        call.return_file("out", bytes(600_000))
        if call.context["tool"] == "login":
            raise ToolFailure("busy", transient=True)
        return {"text": "spare"}

    runtime.configure('[grants.login]\nfallback = "spare"\npin = false')
    copying, runtime.engine.handler = runtime.runner.memory._copying, handler
    copying._capacity = 2 * MIB
    _, calling = runtime.start()
    await until(lambda: calling.done() or copying._queues)
    assert not copying._queues
    assert (await calling).answer.result_json == '{"text":"spare"}'
