"""The loop, with a scripted model and no runtime."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.orchestrator.scripted import Call, Fail, Say, ScriptedModel, Verbatim, call
from tests.orchestrator.steps import add, events_of, told
from toolcell_orchestrator import (
    Conversation,
    Retrying,
    RunResult,
    StopReason,
    TextDelta,
)

SOON = {"retry-after-ms": 1}


async def test_a_forced_choice_holds_for_one_turn(offline_agent, server):
    server.play([[call("nothing")], "Done."])
    await offline_agent(tool_choice="required").run("Go.", conversation=Conversation())
    assert [request.body.get("tool_choice") for request in server.requests] == ["required", None]


async def test_a_correction_after_results_is_accepted_and_forces_no_second_call(
    api, offline_agent, server
):
    server.play([[call("nothing")], "", "Done."])
    assistant = offline_agent(api, tool_choice="remember")
    assert (await assistant.run("Go.", conversation=Conversation())).text == "Done."
    assert ["tool_choice" in request.body for request in server.requests] == [True, False, False]


async def test_a_reply_cut_off_before_its_first_word_is_asked_for_again(api, offline_agent, server):
    cut_off = Say(thinking=True, cut_off=True)
    server.play([[call("nothing")], cut_off, cut_off, "Done."])
    assistant, conversation = offline_agent(api), Conversation()
    for result in (
        await assistant.run("Go.", conversation=conversation),
        await assistant.resume(conversation),
    ):
        assert (result.stop_reason, result.text) == (StopReason.OUTPUT_LIMIT, "")
    assert len(server.requests) == 3
    assert (await assistant.run("Briefly.", conversation=conversation)).text == "Done."


@pytest.mark.parametrize(
    ("settings", "reason", "turns"),
    [
        ({"max_turns": 2}, StopReason.TURN_BUDGET, 2),
        ({"max_tokens": 1}, StopReason.TOKEN_BUDGET, 1),
        ({"max_turns": 9}, StopReason.COMPLETED, 6),
    ],
)
async def test_a_budget_ends_a_run_that_can_then_be_resumed(
    settings, reason, turns, offline_agent, server
):
    server.play([*([call(f"invented_{n}")] for n in range(5)), "Done."])
    conversation = Conversation()
    result = await offline_agent(**settings).run("Go.", conversation=conversation)
    assert (result.stop_reason, result.turns) == (reason, turns)
    assert result.completed or next(iter(settings)) in result.detail
    assert (await offline_agent().resume(conversation)).text == "Done."


async def test_a_model_that_goes_round_in_a_circle_is_stopped(offline_agent, server):
    server.play(lambda request: [call("ab"[len(request.results) % 2])])
    result = await offline_agent().run("Go.")
    assert (result.stop_reason, result.turns) == (StopReason.REPEATING, 5)


async def test_transient_failures_are_retried_and_the_broken_turns_calls_never_run(
    api, offline_agent, server
):
    server.play([Fail(429, headers=SOON), Fail(503, headers=SOON), "Done."])
    assert (await offline_agent(api).run("Go.")).text == "Done."
    server.play([Say("Let me", [add("1")], broken="error"), "Done."])
    events = await events_of(offline_agent(api).stream("Go."))
    assert [type(e) for e in events if not isinstance(e, TextDelta)] == [Retrying, RunResult]


async def test_a_fallback_of_another_vendor_takes_over_the_history(api, offline_agent, server):
    first = Say(calls=[Call("invented", "{}", "functions.invented:0")], thinking=True)
    server.play([first, Fail(500, headers=SOON), Fail(500, headers=SOON)])
    with ScriptedModel([[call("invented")], "Rescued."]) as spare:
        fallback = {"model": f"{api}:spare", "base_url": spare.url}
        assert (
            await offline_agent("openai-chat", retries=1, fallback=fallback).run("Go.")
        ).text == "Rescued."
    assert (len(server.requests), len(spare.requests[0].results)) == (3, 1)


async def test_replies_that_cannot_be_used_are_corrected(offline_agent, server):
    enforced = Verbatim({"content": [], "stop_reason": "schema_enforcement_failed"})
    paused = Verbatim({"content": [{"type": "text", "text": "Wait."}], "stop_reason": "pause_turn"})
    server.play([Fail(400, "missing name", "tool_use_failed"), enforced, "", paused, "Done."])
    assert (
        await offline_agent("anthropic", stream=False, max_repeats=4).run("Go.")
    ).text == "Done."
    assert "missing name" in server.requests[1].prompts[-1]
    assert server.requests[-1].items[-1]["role"] == "assistant"


async def test_a_refusal_or_a_cut_off_answer_is_no_completion(offline_agent, server):
    used = {"type": "tool_use", "id": "t", "name": "calculate", "input": {"expression": "1"}}
    server.play(
        [Verbatim({"content": [used], "stop_reason": "refusal"}), Say("It i", cut_off=True)]
    )
    assistant, conversation = offline_agent("anthropic", stream=False), Conversation()
    assert (await assistant.run("Go.", conversation=conversation)).stop_reason is StopReason.REFUSED
    result = await assistant.run("Please.", conversation=conversation)
    assert (result.stop_reason, result.text) == (StopReason.OUTPUT_LIMIT, "It i")
    assert not server.requests[-1].results


class Total(BaseModel):
    amount: int
    currency: str


async def test_a_typed_answer_is_asked_for_until_it_is_valid(api, offline_agent, server):
    wrong, right = (call("final_answer", amount=a, currency="EUR") for a in ("many", 7))
    server.play(
        ["Seven euros.", [wrong], [right], '```json\n{"amount": 8, "currency": "EUR"}\n```']
    )
    assert (await offline_agent(api).run("Go.", output=Total)).output == Total(
        amount=7, currency="EUR"
    )
    assert "final_answer" in server.requests[1].prompts[-1]
    assert told(server)[0]["message"].startswith("amount: ")
    assert (await offline_agent(api).run("Go.", output=Total)).output.amount == 8


async def test_a_delegate_spends_its_parents_tokens(offline_agent, server):
    with ScriptedModel(lambda request: [call(f"invented_{len(request.results)}")]) as other:
        greedy = {"name": "greedy", "model": "openai:m", "base_url": other.url, "tools": []}
        server.play([[call("ask_greedy", task="Go.")]])
        result = await offline_agent(delegates=[greedy], max_tokens=1000).run("Go.")
    assert result.stop_reason is StopReason.TOKEN_BUDGET
    assert 0 < len(other.requests) < 10


async def test_runs_share_an_agent_without_mixing(offline_agent, server):
    server.play(lambda request: request.prompts[-1].upper())
    assistant = offline_agent()
    results = await asyncio.gather(*(assistant.run(word) for word in "abcdefgh"))
    assert "".join(result.text for result in results) == "ABCDEFGH"


async def test_a_typed_answer_given_before_the_results_it_rests_on_is_refused(
    offline_agent, server
):
    server.play([[add("6 * 7"), call("final_answer", value=0)], [call("final_answer", value=42)]])
    assert (await offline_agent().run("Go.", output=int)).output == 42


async def test_a_delegates_long_answer_is_shortened_and_can_be_paged(offline_agent, server):
    asked = call("ask_twin", task="Write.")
    server.play(
        [[asked], "word " * 400 + "end", [call("read_result", id=asked.id, offset=2000)], "Ok."]
    )
    await offline_agent(max_result_chars=500, delegates=[{"name": "twin"}]).run("Go.")
    short, page = server.requests[-1].results
    assert len(short) <= 500
    assert page.endswith("That is the end.\nend")
