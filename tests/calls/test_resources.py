"""Calls as resources: request ids, waiting, cancelling, retries and fallbacks."""

import asyncio
import random
from contextlib import aclosing

import grpc
import pytest

import toolcell
from tests.harness import eventually
from toolcell.v1 import (
    approvals_pb2,
    approvals_pb2_grpc,
    audit_pb2,
    audit_pb2_grpc,
    call_pb2,
    runtime_pb2,
    runtime_pb2_grpc,
)

RANDOM = {"code": "import os, time; time.sleep(0.3); print(os.urandom(8).hex())"}
ENDLESS = {"code": "import time; print('up', flush=True); time.sleep(60)"}


def started(events):
    """The call's id, once its code runs."""
    call_id = next(events).call_id
    assert isinstance(next(events), toolcell.Output)
    return call_id


def test_a_repeated_request_id_gives_the_first_outcome(client):
    first = client.call("run_python", RANDOM, request_id="again")
    spaced = '{ "code" :\n "%s" }' % RANDOM["code"]  # noqa: UP031
    assert client.call("run_python", spaced, request_id="again") == first
    assert client.call("run_python", RANDOM, request_id="other").stdout != first.stdout


async def test_repeats_join_a_call_in_flight(site):
    async with site.async_client() as client:
        calls = await asyncio.gather(
            *(client.call("run_python", RANDOM, request_id="join") for _ in range(8))
        )
    assert len({(call.call_id, call.stdout, call.outcome) for call in calls}) == 1


@pytest.mark.parametrize(
    "other",
    [
        {"name": "echo", "arguments": {"text": "b"}},
        {"name": "wrong", "arguments": {"text": "a"}},
        {"name": "echo", "arguments": {"text": "a"}, "files": {"f": b""}},
    ],
)
def test_a_request_id_is_refused_for_another_call(client, other):
    assert client.call("echo", {"text": "a"}, request_id="taken").outcome == "OK"
    with pytest.raises(toolcell.RpcError) as raised:
        client.call(**other, request_id="taken")
    assert raised.value.code == grpc.StatusCode.ALREADY_EXISTS


def test_end_users_share_neither_request_ids_nor_calls(site):
    ann, bob = site.client(end_user="ann"), site.client(end_user="bob")
    hers = ann.call("echo", {"text": "a"}, request_id="mine")
    assert bob.call("echo", {"text": "b"}, request_id="mine").result == {"text": "b"}
    assert ann.get_call(hers.call_id) == hers
    for look in (bob.get_call, bob.wait_call, bob.cancel_call):
        with pytest.raises(toolcell.RpcError, match="no call"):
            look(hers.call_id)


def test_a_call_with_a_request_id_survives_a_hang_up(client):
    arguments = {"code": "import time; print('up', flush=True); time.sleep(1); print('done')"}
    events = client.stream("run_python", arguments, request_id="survivor")
    call_id = started(events)
    events.close()
    assert client.wait_call(call_id).stdout == b"up\ndone\n"
    replay = list(client.stream("run_python", arguments, request_id="survivor"))
    assert replay[:2] == [toolcell.Started(call_id), toolcell.Output("stdout", b"up\ndone\n")]


def test_a_hang_up_without_a_request_id_ends_the_container(site, client):
    events = client.stream("run_python", ENDLESS)
    call_id = started(events)
    events.close()
    call = client.wait_call(call_id)
    assert (call.outcome, call.stdout) == ("CANCELLED", b"up\n")
    eventually(lambda: call.sandbox_id not in site.containers())


def test_a_running_call_can_be_watched_and_cancelled(client):
    events = client.stream("run_python", ENDLESS, request_id="watched")
    call_id = started(events)
    assert client.get_call(call_id).outcome == "RUNNING"
    assert client.wait_call(call_id, timeout=0.05).outcome == "RUNNING"
    assert client.cancel_call(request_id="watched").outcome == "CANCELLED"
    assert list(events)[-1].outcome == "CANCELLED"


def test_an_operator_cancels_a_call_without_seeing_its_output(site, client):
    events = client.stream("run_python", ENDLESS)
    seen = site.operator().cancel_call(started(events))
    assert (seen.outcome, seen.stdout) == ("CANCELLED", b"")


def test_cancelling_ends_a_wait_for_approval_and_leaves_an_ended_call(client):
    assert client.cancel_call(client.call("risky").call_id).outcome == "CANCELLED"
    assert client.cancel_call(client.call("echo").call_id).outcome == "OK"


@pytest.mark.parametrize(
    ("tool", "text", "attempts"),
    [("flaky", "transient", 3), ("flaky", "lasting", 1), ("unretried", "", 1)],
)
def test_only_a_granted_tool_with_a_transient_error_runs_again(client, tool, text, attempts):
    call = client.call(tool, {"text": text})
    assert (call.outcome, call.attempts) == ("TOOL_ERROR", attempts)


def test_a_fallback_answers_as_a_call_of_its_own(client):
    call = client.call("failing", {"text": "hi"}, request_id="fall")
    assert (call.tool, call.result) == ("echo", {"text": "hi"})
    assert call.fallback_for not in (None, call.call_id)
    assert client.call("failing", {"text": "hi"}, request_id="fall") == call


def test_a_refused_fallback_leaves_the_tools_own_error(client):
    call = client.call("to_nothing")
    assert (call.tool, call.outcome, call.stdout) == ("to_nothing", "TOOL_ERROR", b"tried\n")
    assert call.error.startswith("The service is busy.\nIts fallback was refused as UNKNOWN_TOOL")
    assert client.get_call(call.call_id) == call


def test_a_fallback_that_waits_for_approval_is_cancelled_with_its_call(site, client):
    first = client.call("to_risky").call_id
    approve = site.operator().service(approvals_pb2_grpc.ApprovalsStub).ApproveCall
    reply = approve(approvals_pb2.ApproveCallRequest(call_id=first, wait=True), timeout=60)
    assert reply.outcome == call_pb2.OUTCOME_PENDING_APPROVAL
    call = client.cancel_call(first)
    assert (call.tool, call.fallback_for, call.outcome) == ("risky", first, "CANCELLED")


def recorded(site, call_id):
    audit = site.operator().service(audit_pb2_grpc.AuditStub)
    return str(audit.GetRecord(audit_pb2.GetRecordRequest(call_id=call_id)))


def test_a_sensitive_argument_stays_so_in_a_fallback(site, client):
    arguments = {"text": "shown", "password": "hunter2hunter2"}
    ran = client.call("to_careless", arguments)
    assert (ran.tool, ran.error) == ("careless", "Wrong password [redacted]")
    unfit = client.call("to_unfit", arguments).error.removesuffix(".").split()[-1]
    for record in (recorded(site, ran.call_id), recorded(site, unfit)):
        assert "shown" in record
        assert "hunter2" not in record


def test_an_invalid_result_is_withheld(client):
    call = client.call("wrong")
    assert (call.outcome, call.result) == ("INVALID_RESULT", None)


def test_a_sensitive_argument_is_kept_out_of_the_error(site, client):
    call = client.call("login", {"password": "hunter2hunter2"})
    assert "Wrong password" in call.error
    assert "hunter2" not in call.error + site.log()


def test_a_caller_can_lower_a_limit_but_not_raise_it(client):
    loud = {"code": "print('x' * 5_000_000)"}
    assert len(client.call("run_python", loud, output_bytes=10).stdout) == 10
    assert len(client.call("run_python", loud, output_bytes=9_000_000).stdout) == 4 << 20


async def test_a_tool_never_runs_above_its_concurrency(site):
    async with site.async_client() as client:
        calls = await asyncio.gather(*(client.call("single") for _ in range(3)))
    times = [float(at) for text in sorted(c.result["text"] for c in calls) for at in text.split()]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"request_id": "x" * 129}, "request_id"),
        ({"timeout_seconds": float("nan")}, "timeout_seconds"),
        ({"dialect": 99}, "dialect"),
        ({"arguments_json": "é" * (5 << 20)}, "8 MiB"),
        ({"files": [{"path": "../x"}]}, "'../x'"),
        ({"files": [{"path": "a"}, {"path": "a/b"}]}, "clashes"),
        ({"files": [{"path": "a", "content": bytes(17 << 20)}]}, "ExecuteStream"),
    ],
)
def test_a_malformed_envelope_is_refused_with_its_cause(client, fields, cause):
    stub = client.service(runtime_pb2_grpc.ToolRuntimeStub)
    with pytest.raises(toolcell.RpcError, match=cause) as raised:
        stub.Execute(runtime_pb2.ExecuteRequest(tool="echo", **fields))
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT


async def test_twenty_calls_on_a_pool_of_three_all_finish(site):
    async with site.async_client() as client:
        calls = await asyncio.gather(*(client.call("echo", {"text": str(n)}) for n in range(20)))
    assert [call.result["text"] for call in calls] == [str(n) for n in range(20)]


@pytest.mark.integration
async def test_when_a_third_of_the_clients_hang_up_only_the_pool_remains(site):
    async def caller(number):
        quits_at = random.Random(number).randrange(2, 6) if number % 3 == 0 else None
        async with site.async_client() as client:
            for turn in range(8):
                if turn == quits_at:
                    async with aclosing(client.stream("run_python", ENDLESS)) as events:
                        await anext(events)
                        return await anext(events)
                assert (await client.call("run_python", {"code": "1"})).outcome == "OK"
        return None

    assert sum(map(bool, await asyncio.gather(*map(caller, range(10))))) == 4

    def only_the_pool():
        tools = site.status().tools
        return len(site.containers()) == sum(tool.warm for tool in tools) <= 3

    eventually(only_the_pool, timeout=25)  # Sooner than the time limit would end them.
