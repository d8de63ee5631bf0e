"""A run that falls back from any provider to any other gives the second a history it accepts."""

from contextlib import ExitStack
from itertools import permutations

import pytest

from tests.orchestrator.models.providers import PLACEHOLDER, PROVIDERS, MockProvider, calls_in
from tests.orchestrator.scripted import Fail, Say, call
from toolcell_orchestrator import Conversation


@pytest.fixture(scope="module")
def mocks():
    with ExitStack() as stack:
        yield {name: stack.enter_context(MockProvider(name)) for name in PROVIDERS}


def two_turns_then_an_outage():
    return [Say("Looking.", [call("a", n=1), call("b")]), [call("c")], Fail(503)]


@pytest.mark.parametrize(("first", "second"), [*permutations(PROVIDERS, 2)])
async def test_the_second_provider_finishes_the_run(first, second, mocks, agent_with):
    first, second = mocks[first], mocks[second]
    first.play([*two_turns_then_an_outage(), "Back."])
    second.play([[call("d"), call("e")], "Rescued."])
    agent = agent_with(
        **first.settings(retries=0, max_output_tokens=500),
        fallback=second.settings(max_output_tokens=500),
    )
    conversation = Conversation()
    assert (await agent.run("Go.", conversation=conversation)).text == "Rescued."
    assert [len(request.results) for request in second.requests] == [3, 5]

    # The next run starts on the first provider again, with both providers' turns in its history.
    assert (await agent.run("And now?", conversation=conversation)).text == "Back."
    assert len(first.requests[-1].results) == 5
    assert not first.refusals + second.refusals
    for mock in (first, second):
        assert len(mock.objections) == len(set(mock.objections)), "a workaround was forgotten"


async def test_gemini_keeps_its_own_signatures_beside_the_placeholders(mocks, agent_with):
    first, second = mocks["groq"], mocks["gemini"]
    first.play(two_turns_then_an_outage())
    second.play([[call("d"), call("e")], "Rescued."])
    await agent_with(**first.settings(retries=0), fallback=second.settings()).run("Go.")
    extras = [call.get("extra_content") for call in calls_in(second.requests[-1])]
    signatures = [extra and extra["google"]["thought_signature"] for extra in extras]
    assert signatures == [*[PLACEHOLDER] * 3, "signed", None]
    assert (len(first.objections), len(second.objections)) == (0, 1)


@pytest.mark.parametrize(
    ("name", "model"), [("gemini", "gemini-3-pro"), ("deepseek", "deepseek-v4")]
)
async def test_a_model_known_by_its_name_refuses_nothing(name, model, mocks, agent_with):
    first, second = mocks["anthropic"], mocks[name]
    first.play(two_turns_then_an_outage())
    second.play(["Rescued."])
    fallback = second.settings(model=f"openai-chat:{model}")
    assert (await agent_with(**first.settings(retries=0), fallback=fallback).run("Go.")).completed
    assert not second.objections


async def test_the_same_model_at_another_address_is_another_model(mocks, agent_with):
    first, second = mocks["kimi"], mocks["mistral"]
    first.play(two_turns_then_an_outage())
    second.play(["Rescued."])
    same = {"model": "openai-chat:m", "stream": False}
    agent = agent_with(**first.settings(retries=0, **same), fallback=second.settings(**same))
    assert (await agent.run("Go.")).text == "Rescued."
    assert not second.objections


@pytest.mark.parametrize("name", ["anthropic", "bedrock"])
async def test_claude_thinks_again_once_another_models_turn_is_over(name, mocks, agent_with):
    def claude(request):
        if "thinking" in request.body and request.prompts[-1] == "Go.":
            return Fail(400, "a final assistant message must start with a thinking block")
        return "Rescued." if len(request.results) % 2 == 0 else [call("d")]

    first, second = mocks["openai"], mocks[name]
    first.play([*two_turns_then_an_outage(), Fail(503)])
    second.play(claude)
    fallback = second.settings(options={"thinking": {"type": "enabled", "budget_tokens": 1024}})
    agent, conversation = agent_with(**first.settings(retries=0), fallback=fallback), Conversation()
    for prompt in ("Go.", "And now?"):
        assert (await agent.run(prompt, conversation=conversation)).text == "Rescued."
    assert ["thinking" in request.body for request in second.requests] == [True, False, False, True]
