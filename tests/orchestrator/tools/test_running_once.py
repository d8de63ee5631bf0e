"""A call runs once and in its turn, and a model is never told "nothing ran" unless that is so."""

import json
from contextlib import nullcontext

import grpc
import mcp
import pytest

from tests.orchestrator.scripted import Call, Fail, call
from tests.orchestrator.steps import add, approvals, told
from toolcell import RpcError
from toolcell.v1.approvals_pb2 import ApproveCallRequest
from toolcell_orchestrator import Conversation
from toolcell_orchestrator.servers.mcp.server import make_server


def failing(code):
    async def fail(*_, **__):
        raise RpcError(code, "Scripted.", retry_after=0.001)

    return fail


async def test_a_call_that_a_server_sends_twice_runs_once(agent, server):
    same = '{"expression": "1"}'
    calls = [Call("calculate", same, name) for name in ("a", "a", "b", "", "")]
    server.play([calls, "Done."])
    await agent("anthropic").run("Go.")
    assert [result.get("error") for result in told(server)] == [None, "NOT_RUN", None, None, None]


@pytest.mark.parametrize(
    ("code", "error"),
    [("INTERNAL", "UNKNOWN"), ("CANCELLED", "UNKNOWN"), ("PERMISSION_DENIED", "PERMISSION_DENIED")],
)
async def test_an_error_that_leaves_doubt_is_told_as_unknown(code, error, agent, server, client):
    client.call = failing(grpc.StatusCode[code])
    server.play([[add("1")], "Done."])
    await agent().run("Go.")
    assert told(server)[0]["error"] == error


async def test_a_resumed_call_that_the_runtime_refuses_may_have_run(agent, server, client, shop):
    server.play([[add("777")], "Done."])
    paused = await agent().run("Go.")
    approvals(shop).ApproveCall(ApproveCallRequest(call_id=paused.pending[0].call_id))
    client.call = failing(grpc.StatusCode.RESOURCE_EXHAUSTED)
    await agent().resume(paused.conversation_id)
    assert "may have run" in told(server)[0]["message"]


async def test_a_call_that_could_not_be_withdrawn_is_not_told_as_cancelled(agent, server, client):
    server.play([[add("777")], "Done."])
    paused = await agent().run("Go.")
    cancel, client.cancel_call = client.cancel_call, failing(grpc.StatusCode.UNAVAILABLE)
    await agent().run("Don't.", conversation=paused.conversation_id)
    await cancel(paused.pending[0].call_id)
    assert "may still run" in told(server)[0]["message"]


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_waiting_call_holds_back_the_next_if_calls_run_in_order(
    parallel, agent, server, shop
):
    server.play([[add("777"), add("2")], "Done."])
    assistant = agent(parallel_calls=parallel)
    paused = await assistant.run("Go.")
    still_open = (await assistant.conversation(paused.conversation_id)).open_calls
    assert len(still_open) == (1 if parallel else 2)
    approvals(shop).ApproveCall(ApproveCallRequest(call_id=paused.pending[0].call_id))
    await assistant.resume(paused.conversation_id)
    assert told(server) == [{"value": "777"}, {"value": "2"}]


async def test_a_delegate_that_fails_says_what_it_had_done(agent, server):
    ask = [call("ask_twin", task="Pay.")]
    again = [call("ask_twin", task="Pay again.")]
    server.play([ask, [add("5 * 5")], Fail(400), again, Fail(400), "Done."])
    await agent(delegates=[{"name": "twin"}]).run("Go.")
    after_work, before_any = (result["message"] for result in told(server))
    assert 'calculate {"expression": "5 * 5"} (OK)' in after_work
    assert "had made" not in before_any


async def test_a_resumed_delegate_that_cannot_be_loaded_may_have_run(agent, server, monkeypatch):
    server.play([[call("ask_twin", task="Pay.")], [add("777")], "Done."])
    assistant = agent(delegates=[{"name": "twin"}])
    paused = await assistant.run("Go.")
    conversation = await assistant.conversation(paused.conversation_id)
    monkeypatch.setattr(Conversation, "load", failing(grpc.StatusCode.UNAVAILABLE))
    await assistant.resume(conversation)
    await assistant.client.cancel_call(paused.pending[0].call_id)
    assert told(server)[0]["error"] == "UNKNOWN"


async def test_mcp_waits_through_an_outage_and_else_reports_doubt(client, shop):
    wait, outages = client.wait_call, [failing(grpc.StatusCode.UNAVAILABLE)]

    async def approved_in_an_outage(call_id, **options):
        if outages:
            approvals(shop).ApproveCall(ApproveCallRequest(call_id=call_id))
        return await (outages.pop() if outages else wait)(call_id, **options)

    async def outcome(seconds):
        async with mcp.Client(make_server(lambda _: nullcontext(client), seconds)) as host:
            return await host.call_tool("calculate", {"expression": "777"})

    client.wait_call = approved_in_an_outage
    assert (await outcome(30)).structured_content == {"value": "777"}
    cancel = client.cancel_call
    client.wait_call = client.cancel_call = failing(grpc.StatusCode.UNAVAILABLE)
    in_doubt = await outcome(0.1)
    assert json.loads(in_doubt.content[0].text)["error"] == "UNKNOWN"
    await cancel(in_doubt.meta["toolcell/call_id"])
