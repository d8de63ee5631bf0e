"""What all the adapters share: retries, cancellation, approval and the choice of tools."""

import asyncio
import signal
import threading
import time

import grpc
import pytest

import toolcell
from tests.actions import approve
from tests.client.ledger import call_id_of, records_of
from toolcell.integrations.toolbox import Toolbox

SLEEP = {"command": "sleep 25"}


@pytest.fixture
def client(site):
    return site.client()


@pytest.fixture
def toolbox(client):
    return Toolbox(client)


def test_a_tool_that_was_not_offered_does_not_run(client):
    toolbox = Toolbox(client, only=["calculate"])
    assert [each["name"] for each in toolbox.definitions] == ["calculate"]
    assert toolbox.run("calculate", '{"expression": "6*7"}').text == '{"value":"42"}'
    refused = toolbox.run("run_shell", {"command": "true"})
    assert (refused.outcome, refused.failed, refused.call) == ("UNKNOWN_TOOL", True, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": ["calculat"]}, "No tool named 'calculat'"),
        ({"only": "calculate"}, "list of names"),
        ({"api": "gemini"}, "not one of"),
        ({"request_id": "shared"}, "Unexpected argument"),
    ],
)
def test_a_wrong_option_is_named(client, options, message):
    with pytest.raises((toolcell.ConfigError, TypeError, ValueError), match=message):
        Toolbox(client, **options)


def test_the_toolbox_s_limits_apply(client):
    assert Toolbox(client, timeout=0.2).run("run_shell", SLEEP).outcome == "TIMEOUT"


def test_an_overlong_id_from_the_model_is_shortened(toolbox):
    assert not toolbox.run("calculate", {"expression": "1"}, model_call_id="xé" * 3000).failed


def test_a_lost_answer_is_fetched_without_running_again(site, client, toolbox, monkeypatch):
    send, sent = client.call, []

    def lose_the_first_answer(*arguments, **options):
        sent.append(send(*arguments, **options))
        if len(sent) == 1:
            raise toolcell.RpcError(grpc.StatusCode.UNKNOWN, "lost", retry_after=0.01)
        return sent[-1]

    monkeypatch.setattr(client, "call", lose_the_first_answer)
    reply = toolbox.run("calculate", {"expression": "1"}, model_call_id="lost")
    assert reply.call.call_id == sent[0].call_id and len(records_of(site, "lost")) == 1


def test_giving_up_does_not_claim_that_nothing_ran(client, toolbox, monkeypatch):
    codes = [grpc.StatusCode.UNKNOWN, *[grpc.StatusCode.UNAVAILABLE] * 3]

    def fail(*_, **__):
        raise toolcell.RpcError(codes.pop(0), "failed", retry_after=0.01)

    monkeypatch.setattr(client, "call", fail)
    with pytest.raises(toolcell.RpcError) as raised:
        toolbox.run("calculate", {})
    assert raised.value.code is grpc.StatusCode.UNKNOWN and not codes


async def test_it_waits_through_approval_unless_told_not_to(site, toolbox):
    pending = await toolbox.arun("calculate", {"expression": "777"}, wait=False, request_id="a")
    assert pending.pending
    again = asyncio.create_task(toolbox.arun("calculate", {"expression": "777"}, request_id="a"))
    later = asyncio.create_task(toolbox.outcome_of(pending.call.call_id))
    assert not (await asyncio.wait([again, later], timeout=0.2))[0]
    approve(site, pending.call.call_id)
    assert (await again).text == (await later).text == '{"value":"777"}'


@pytest.mark.parametrize("asked", [("run_shell", SLEEP), ("calculate", {"expression": "777"})])
async def test_cancelling_the_task_cancels_the_call(site, client, toolbox, asked):
    task = asyncio.create_task(toolbox.arun(*asked, model_call_id=asked[0]))
    call_id = await asyncio.to_thread(call_id_of, site, asked[0])
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and client.get_call(call_id).outcome == "CANCELLED"


async def test_a_cancellation_that_overtakes_its_call_still_ends_it(client, toolbox, monkeypatch):
    send = client.call
    monkeypatch.setattr(client, "call", lambda *a, **k: time.sleep(0.3) or send(*a, **k))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(toolbox.arun("run_shell", SLEEP, request_id="early"), 0.05)
    assert send("run_shell", SLEEP, request_id="early").outcome == "CANCELLED"


def test_ctrl_c_cancels_the_call(site, client, toolbox):
    def press():
        call_id_of(site, "interrupted")
        signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            toolbox.run("run_shell", SLEEP, model_call_id="interrupted")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert client.get_call(call_id_of(site, "interrupted")).outcome == "CANCELLED"
