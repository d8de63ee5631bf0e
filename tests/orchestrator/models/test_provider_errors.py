"""Providers' many wordings for an input that is too long, and for a rate limit."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.orchestrator.scripted import Fail, ScriptedModel
from tests.orchestrator.steps import PROSE, is_summary
from toolcell_orchestrator import Conversation, ModelError
from toolcell_orchestrator.core.errors import ErrorKind, classify_error

TOO_LONG = """\
Input is too long for requested model.
This model's maximum prompt length is 131072 but the request contains 136973 tokens.
Prompt exceeds max length
Please reduce the length of the messages or completion.
prompt is too long: 213462 tokens > 200000 maximum
Your input exceeds the context window of this model
The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)
prompt token count of 12000 exceeds the limit of 8000
Your request exceeded model token limit: 262144 (requested: 300000)
Range of input length should be [1, 129024]
Input length 9000 exceeds the maximum allowed input length of 8192
Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096
Input validation error: `inputs` must have less than 4096 tokens. Given: 5000
too many tokens: total number of tokens in the prompt cannot exceed 4081
Input tokens exceed the configured limit of 272000 tokens.
The decoder prompt (length 5000) is longer than the maximum model length of 4096.
prompt (20000 tokens) + max tokens (4000) exceeds the context (16000)
Total tokens of image and text exceed max message tokens.
Your messages resulted in 9000 tokens, which is more than the limit of 8192
Input exceeds the maximum size
Requested token count exceeds the model's maximum
total message size 5943865 exceeds limit 2097152
too many total text bytes: 10000000 > 9000000
Malformed input request: expected maxLength: 42000, actual: 50000
The prompt is over the maximum length
The request has 140000 tokens, but the model supports at most 131072
Content is too long: 140000 tokens
max_total_tokens must be less than or equal to max_seq_len
prompt (20000 tokens) leaves no room to answer in the context (16000)
The input (263000 tokens) is longer than the model's context length (262144 tokens).
Prompt too long: 5152 tokens exceeds max_seq_len 2048 (leave room for output tokens)
input length and max_tokens exceed context limit: 170636 + 34048 > 200000
请求的tokens超过限制
超过模型token上限
上下文长度超过限制
Prompt 超长""".splitlines()

OTHER = """\
Rate limit reached: token limit of 6000 per minute. Please try again later.
Too many tokens, please wait before trying again.
max_tokens is too large: 100000. This model supports at most 16384 completion tokens.
max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens
The maximum tokens you requested exceeds the model limit of 4096 tokens
Range of max_tokens should be [1, 8192]
Invalid 'tools[0].function.name': string too long. Expected a string with maximum length 64
Invalid 'messages[2].tool_calls[0].id': string too long.
Invalid 'messages': empty array. Expected an array with minimum length 1
You have exceeded your monthly token limit
Your credit balance is too low
Invalid token
token无效
请求超时
max_tokens超过上限
Invalid input schema: maxLength is not allowed
{'type': 'extra_forbidden', 'input': 'The text is over the length limit.'}
Requested output tokens exceed the model limit
max_new_tokens exceeds 4096 tokens
thinking.budget_tokens must be less than max_tokens
request id too long
The input image is too large
Schema is too complex for compilation
messages: text content blocks must be non-empty""".splitlines()


@pytest.mark.parametrize("message", TOO_LONG + OTHER)
def test_only_an_input_that_is_too_long_leads_to_a_summary(message):
    kind = ErrorKind.CONTEXT if message in TOO_LONG else ErrorKind.PERMANENT
    gateway = {"message": "Provider returned error", "metadata": {"raw": message}}
    for body in ({"message": message}, {"error": message}, {"detail": message}, {"error": gateway}):
        assert classify_error(body, 400).kind is kind
    assert classify_error({"message": message}, 429).kind is ErrorKind.TRANSIENT


async def test_the_run_goes_on_after_the_summary(api, offline_agent, server):
    agent, conversation = offline_agent(api), Conversation()
    server.play(lambda request: PROSE * 5)
    for turn in range(4):
        await agent.run(f"Question {turn}", conversation=conversation)
    steps = iter([Fail(400, TOO_LONG[0]), "Done."])
    server.play(lambda request: "Summary." if is_summary(request) else next(steps))
    assert (await agent.run("Go.", conversation=conversation)).text == "Done."
    assert server.requests[-1].size < server.requests[0].size


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Please try again in 20s. Visit the docs", 20),
        ("Please try again in 1m20.5s.", 80.5),
        ("Please try again in 250ms.", 0.25),
        ("Please retry after 6 seconds.", 6),
        ("Please retry in 2 minutes", 120),
        ("Please try again in a while.", None),
    ],
)
def test_a_wait_in_the_message_is_read(message, seconds):
    assert classify_error({"message": message}, 429).retry_after == seconds


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["retry in ", "1", ".", " ", "m", "s", "input", "tokens"])))
def test_any_message_is_classified(parts):
    assert (classify_error("".join(parts), 400).retry_after or 0) >= 0


@pytest.fixture
def waits(monkeypatch):
    """The pauses between retries, which take no time."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)
        await asyncio.sleep(0)

    clock = SimpleNamespace(sleep=sleep)
    monkeypatch.setattr("toolcell_orchestrator.agent.model_caller.asyncio", clock)
    return waits


@pytest.mark.parametrize(
    "failure",
    [Fail(429), Fail(429, "Please try again in 20s."), Fail(429, headers={"retry-after": 0.01})],
)
async def test_a_rate_limit_is_retried_for_a_minute(failure, offline_agent, server, waits):
    server.play(lambda request: failure if sum(waits) < 60 else "Done.")
    assert (await offline_agent().run("Go.")).text == "Done."
    assert waits[:5] == sorted(waits[:5])

    waits.clear()
    server.play(lambda request: failure)
    with pytest.raises(ModelError, match="429"):
        await offline_agent().run("Go.")
    assert 60 <= sum(waits) <= 90
    assert len(waits) < 10


@pytest.mark.parametrize(
    ("failure", "options", "retries"),
    [
        (Fail(429), {"retries": 0}, 0),
        (Fail(429, code="insufficient_quota"), {}, 0),
        (Fail(429, "Please try again in 7h2m."), {}, 0),
        (Fail(503), {}, 3),
    ],
)
async def test_other_failures_are_not(failure, options, retries, offline_agent, server, waits):
    server.play(lambda request: failure)
    with pytest.raises(ModelError):
        await offline_agent(**options).run("Go.")
    assert len(waits) == retries


async def test_a_fallback_takes_over_sooner(offline_agent, server, waits):
    server.play(lambda request: Fail(429))
    with ScriptedModel(["Rescued."]) as spare:
        agent = offline_agent(fallback={"model": "openai:spare", "base_url": spare.url})
        assert (await agent.run("Go.")).text == "Rescued."
    assert sum(waits) <= 3.5
