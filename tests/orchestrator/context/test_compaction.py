"""Summaries and facts, with a scripted model and no runtime."""

import pytest

from tests.orchestrator.scripted import Request, Say, call
from tests.orchestrator.steps import PROSE, is_summary
from toolcell_orchestrator import Compacted, Conversation, ConversationError, StopReason


async def test_one_long_run_keeps_its_task_and_learns_a_window_smaller_than_configured(
    api, offline_agent, server
):
    turns = iter(range(40))

    def model(request):
        if is_summary(request):
            return ""
        assert "Count the parcels." in " ".join(request.prompts)
        number = next(turns, None)
        return "Done." if number is None else Say(PROSE, [call(f"step_{number}")], thinking=True)

    server.play(model)
    server.window = 4000
    events = [e async for e in offline_agent(api, max_turns=50).stream("Count the parcels.")]
    assert events[-1].text == "Done."
    assert sum(isinstance(event, Compacted) for event in events) > 2
    assert server.refusals.pop() == "too long"


async def test_a_prompt_too_long_for_the_window_stops_one_run_and_not_the_next(
    offline_agent, server
):
    server.play(lambda request: "Fine.")
    server.window = 4000
    assistant, conversation = offline_agent(context_tokens=4000), Conversation()
    result = await assistant.run(PROSE * 100, conversation=conversation)
    assert (result.stop_reason, len(server.refusals)) == (StopReason.CONTEXT_FULL, 1)
    server.refusals.clear()
    assert (await assistant.run("Shorter.", conversation=conversation)).completed


async def test_facts_are_bounded(offline_agent, server):
    server.play(
        [[call("remember", key="a", value="x" * 600), call("remember", key="b", value=7)], "Ok."]
    )
    assistant, conversation = offline_agent(context_tokens=2000), Conversation()
    with pytest.raises(ConversationError, match="at most 500"):
        await assistant.run("Go.", conversation=conversation, facts={"a": "x" * 600})
    await assistant.run("Go.", conversation=conversation)
    assert conversation.facts == {"b": "7"}


async def test_a_history_far_denser_than_estimated_is_still_summarised_in_time(
    offline_agent, server, monkeypatch
):
    monkeypatch.setattr(Request, "tokens", property(lambda request: request.size))
    turns = iter(range(30))

    def model(request):
        number = None if is_summary(request) else next(turns, None)
        return "Done." if number is None else Say(PROSE, [call(f"step_{number}")])

    server.play(model)
    server.window = 8000
    assert (await offline_agent(context_tokens=8000, max_turns=40).run("Go.")).completed


async def test_long_instructions_do_not_cause_a_summary_every_turn(offline_agent, server):
    server.play([*([call(f"step_{number}")] for number in range(4)), "Done."])
    assistant = offline_agent(context_tokens=8000, instructions=PROSE * 48)
    assert (await assistant.run("Go.")).completed
    assert server.requests[0].tokens > 6000
    assert not any(map(is_summary, server.requests))
