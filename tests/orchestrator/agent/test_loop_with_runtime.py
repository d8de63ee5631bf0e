"""The loop, with a scripted model and a real runtime."""

import json
import threading
import uuid
from contextlib import aclosing

import grpc
import pytest

from tests.orchestrator.scripted import Call, Fail, Say, ScriptedModel, call
from tests.orchestrator.steps import add, approvals, events_of, told
from toolcell import ConfigError, Outcome, RpcError
from toolcell.v1 import approvals_pb2
from toolcell_orchestrator import (
    Agent,
    Conversation,
    ModelError,
    RunResult,
    StopReason,
    TextDelta,
    ToolFinished,
    ToolStarted,
)


@pytest.mark.parametrize("stream", [True, False])
async def test_parallel_calls_then_a_dependent_one_lead_to_the_answer(api, stream, agent, server):
    def product(request):
        return [add(" * ".join(json.loads(result)["value"] for result in request.results))]

    server.play([Say("First.", [add("12 + 30"), add("9 * 8")], thinking=True), product, "3024"])
    *events, result = await events_of(agent(api, stream=stream).stream("Go."))
    assert told(server) == [{"value": "42"}, {"value": "72"}, {"value": "3024"}]
    assert (result.completed, result.text, result.turns) == (True, "3024", 3)
    assert result.usage.total_tokens == sum(request.tokens + 10 for request in server.requests)
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == "First.3024"
    assert len({e.call.sandbox_id for e in events if isinstance(e, ToolFinished)}) == 3
    assert server.requests[0].tools == [
        "calculate",
        "list_orders",
        "run_python",
        "run_script",
        "run_shell",
    ]


async def test_a_turns_calls_overlap_and_are_answered_in_order(agent, server, client):
    server.play([[call("run_shell", command="sleep 600"), add("1 + 1")], "Done."])
    conversation = Conversation()
    async for event in agent().stream("Go.", conversation=conversation):
        # The second call ends while the first is still running, which only this then stops.
        if isinstance(event, ToolFinished) and event.tool == "calculate":
            await client.cancel_call(request_id=conversation.open_calls[0].request_id)
    first, second = told(server)
    assert (first["error"], second) == ("CANCELLED", {"value": "2"})


async def test_no_bad_call_ends_a_run(api, agent, server):
    bad = [
        call("calculator", expression="1"),
        call("multi_tool_use.parallel"),
        call("run_shell", command="true"),
        Call("calculate", '{"expression": "1', ""),
        call("calculate", expr="1"),
        add("666"),
    ]
    server.play([bad, "Sorry."])
    assert (await agent(api, tools=["calculate"]).run("Go.")).completed
    results = told(server)
    assert [result["error"] for result in results] == [
        *["UNKNOWN_TOOL"] * 3,
        "NOT_RUN",
        "INVALID_ARGUMENTS",
        "DENIED",
    ]
    assert "calculate" in results[0]["message"]
    assert "Not that number." in results[5]["message"]


async def test_the_model_gets_its_own_codes_traceback_and_no_other(agent, server):
    code = "import os\nos.write(1, b'\\x96\\xff\\x00')\n1 / 0"
    server.play([[call("run_python", code=code), call("list_orders", customer="x")], "Done."])
    await agent().run("Go.")
    own, other = told(server)
    assert (own["exit_code"], own["stdout"]) == (1, "\\x96\\xff\x00")
    assert "line 3" in own["stderr"]
    assert "ZeroDivisionError" in own["stderr"]
    assert other["error"] == "TOOL_ERROR"
    assert "Traceback" not in json.dumps(other)


async def test_report_7_after_a_cancellation_the_call_ends_and_the_history_is_accepted(
    api, agent, server, client
):
    server.play([[call("run_shell", command="sleep 600"), add("2 + 2")], "Fine."])
    assistant, name = agent(api), uuid.uuid4().hex
    async with aclosing(assistant.stream("Go.", conversation=name)) as events:
        async for event in events:
            if isinstance(event, ToolFinished):
                break
    slow = (await assistant.conversation(name)).messages[1].calls[0]
    again = await client.call(
        slow.name,
        slow.arguments,
        request_id=slow.request_id,
        dialect=slow.dialect,
        workspace=slow.workspace_id,
    )
    assert again.outcome is Outcome.CANCELLED
    assert (await assistant.run("Never mind.", conversation=name)).text == "Fine."
    assert [result.get("error") for result in told(server)] == ["CANCELLED", None]


async def test_report_10_neither_a_oneof_nor_a_union_answer_reaches_a_schemas_root(agent, server):
    server.play([[call("final_answer", value=3)]])
    result = await agent("anthropic").run("Go.", output=int | str)
    assert {"list_orders", "final_answer"} <= set(server.requests[0].tools)
    assert result.output == 3


async def test_report_11_a_silent_failure_is_an_error_with_text(agent, server):
    server.play([[call("run_shell", command="exit 3")], "Done."])
    await agent("anthropic").run("Go.")
    [block] = server.requests[-1].items[-1]["content"]
    assert block["is_error"] is True
    assert json.loads(block["content"])["exit_code"] == 3


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_strict_arguments_are_read_in_the_dialect_that_was_offered(api, agent, server):
    server.play([[call("list_orders", count=1, labels=[{"key": "a", "value": "b"}])], "Done."])
    await agent(api, strict=True, tools=["list_orders"]).run("Go.")
    assert server.requests[0].body["tools"][0]["strict"] is True
    assert told(server) == [{"orders": ["order-0"], "labels": {"a": "b"}}]


async def test_a_call_whose_answer_was_lost_is_not_said_to_have_failed(agent, server, client):
    lost = RpcError(grpc.StatusCode.UNKNOWN, "Lost.", "CONNECTION_LOST", retry_after=0.001)
    down = RpcError(grpc.StatusCode.UNAVAILABLE, "Down.", retry_after=0.001)
    errors = [lost, *[down] * 7]

    async def failing(*_, **__):
        raise errors.pop(0)

    client.call = failing
    server.play([[add("1")], [add("2")], "Done."])
    await agent().run("Go.")
    unknown, never_sent = told(server)
    assert (unknown["error"], never_sent["error"]) == ("UNKNOWN", "UNAVAILABLE")
    assert "may have run" in unknown["message"]


async def test_a_tool_that_is_not_served_is_named_before_the_model_is_asked(agent, server):
    with pytest.raises(ConfigError, match=r"'Calculate'.*nearest are: calculate"):
        await agent(tools=["Calculate"]).run("Go.")
    assert not server.requests


async def test_a_tool_is_warmed_while_its_arguments_are_still_to_come(api, agent, server, client):
    warmed, in_time, warm = threading.Event(), [], client.warm

    async def spy(name):
        await warm(name)
        warmed.set()

    client.warm = spy
    server.play(
        [Say(calls=[add("666")], before_arguments=lambda: in_time.append(warmed.wait(30))), "Ok."]
    )
    await agent(api).run("Go.")
    assert in_time == [True]


async def test_the_time_budget_ends_a_call_in_flight(agent, server):
    conversation = Conversation()
    server.play([[call("run_shell", command="sleep 600")], "Done."])
    result = await agent(max_seconds=2).run("Go.", conversation=conversation)
    assert result.stop_reason is StopReason.TIME_BUDGET
    assert not conversation.open_calls


async def test_a_permanent_failure_is_raised_at_once_and_loses_nothing(agent, server):
    server.play([Fail(401, "bad key"), "Done."])
    name = uuid.uuid4().hex
    with pytest.raises(ModelError, match="openai:scripted: HTTP 401: bad key"):
        await agent().run("Go.", conversation=name)
    assert (await agent().resume(name)).text == "Done."


async def test_a_call_that_needs_approval_pauses_the_run_until_another_agent_resumes_it(
    agent, server, shop
):
    server.play([[add("777 + 1"), add("1 + 1")], "778 and 2."])
    paused = await agent().run("Go.")
    assert paused.stop_reason is StopReason.PENDING_APPROVAL
    assert (await agent().resume(paused.conversation_id)).pending == paused.pending
    approvals(shop).ApproveCall(approvals_pb2.ApproveCallRequest(call_id=paused.pending[0].call_id))
    assert (await agent().resume(paused.conversation_id)).text == "778 and 2."
    assert told(server) == [{"value": "778"}, {"value": "2"}]
    assert server.requests[0].tools == server.requests[1].tools


async def test_a_new_message_withdraws_a_call_that_waits(agent, server, client):
    server.play([[add("777")], "As you wish."])
    paused = await agent().run("Go.")
    assert (await agent().run("Don't.", conversation=paused.conversation_id)).completed
    assert (await client.get_call(paused.pending[0].call_id)).outcome is Outcome.CANCELLED
    assert "waited for approval" in told(server)[0]["message"]


async def test_react_runs_on_the_same_loop_and_policy(api, agent, server):
    action = 'Thought: Add.\nAction: calculate\nAction Input: {"expression": "%s"}\nObservation: 5'
    server.play([action % "666", action % "2 + 2", "Thought: Known.\nFinal Answer: 4"])
    *events, result = await events_of(agent(api, react=True).stream("Go."))
    last = server.requests[-1]
    assert (result.text, last.tools) == ("4", [])
    assert "calculate: " in last.system
    assert "DENIED" in last.prompts[1]
    assert last.prompts[2] == 'Observation: {"value":"4"}'
    assert "Observation: 5" not in json.dumps(last.body)
    assert [e.text for e in events if isinstance(e, TextDelta)] == ["Add.", "Add.", "4"]


async def test_past_the_limit_of_tools_the_model_searches_first(api, agent, server):
    choose = Say(calls=[call("search_tools", query="Math")], thinking=True)
    server.play([choose, Say(calls=[add("1 + 2")], thinking=True), "3"])
    await agent(api, max_tools=3).run("Go.")
    assert [r.tools for r in server.requests[:2]] == [
        ["search_tools"],
        ["calculate", "search_tools"],
    ]
    assert "shop: list_orders" in json.dumps(server.requests[0].body["tools"])
    assert told(server)[-1] == {"value": "3"}


async def test_a_delegate_has_its_own_tools_and_can_pause_the_whole_run(agent, server, shop):
    script = [[call("run_shell", command="true"), add("777 * 2")], "1554"]
    with ScriptedModel(script) as other:
        maths = {
            "name": "maths",
            "model": "anthropic:m",
            "base_url": other.url,
            "tools": ["calculate"],
        }
        server.play([[call("ask_maths", task="Double it.")], "It is 1554."])
        paused = await agent(tools=[], delegates=[maths]).run("Go.")
        assert paused.usage.output_tokens == 20
        approvals(shop).ApproveCall(
            approvals_pb2.ApproveCallRequest(call_id=paused.pending[0].call_id)
        )
        events = await events_of(
            agent(tools=[], delegates=[maths]).stream(None, conversation=paused.conversation_id)
        )
    assert (server.requests[0].tools, other.requests[0].tools) == (["ask_maths"], ["calculate"])
    assert other.requests[-1].prompts == ["Double it."]
    assert [result.get("error") for result in told(other)] == ["UNKNOWN_TOOL", None]
    assert (server.requests[-1].results, events[-1].text) == (["1554"], "It is 1554.")
    assert [e.agent for e in events if isinstance(e, ToolStarted)] == ["assistant", "maths"]


async def test_the_blocking_agent_works_even_inside_a_running_loop(server, shop):
    server.play([[add("6 * 7")], "42", "Again."])
    with Agent("openai-chat:m", base_url=server.url, address=shop.address) as blocking:
        conversation = Conversation()
        kinds = [type(event) for event in blocking.stream("Go.", conversation=conversation)]
        assert blocking.run("More.", conversation=conversation).text == "Again."
    assert kinds == [ToolStarted, ToolFinished, TextDelta, TextDelta, RunResult]
    assert server.requests[-1].prompts == ["Go.", "More."]


async def test_bad_arguments_for_the_loops_own_tools_are_explained(agent, server):
    bad = [
        call("remember", key=[]),
        call("read_result", id="x"),
        call("search_tools", query=" "),
    ]
    server.play(
        [[*bad, call("ask_twin", task=" "), call("final_answer")], [call("final_answer")], "7"]
    )
    assistant = agent(max_tools=1, delegates=[{"name": "twin"}])
    assert (await assistant.run("Go.", conversation=Conversation(), output=int)).output == 7
    assert [r["error"] for r in told(server)] == [
        *["INVALID_ARGUMENTS"] * 4,
        "NOT_RUN",
        "INVALID_ARGUMENTS",
    ]
