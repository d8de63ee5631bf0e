"""Workarounds for providers' rules, and replies that only some providers give."""

import json
import subprocess

import pytest

from tests.harness import TOOLCELL
from tests.orchestrator.models.providers import MockProvider
from tests.orchestrator.models.replay import Exchange
from tests.orchestrator.scripted import Call, Fail, Verbatim, call
from toolcell_orchestrator import ModelError
from toolcell_orchestrator.core.messages import Image, ToolSpec
from toolcell_orchestrator.models.transcript import Transcript

STRICT = [ToolSpec("lookup", "Looks up.", {"type": "object", "properties": {}}, strict=True)]
ANSWER = {"delta": {"content": "Hi"}, "finish_reason": "stop"}
CUSTOM = {"id": "c1", "type": "custom", "custom": {"name": "grep", "input": "x"}}
REAL = {"id": "c2", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}


def completion(usage=None, **message):
    return Verbatim({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})


async def test_only_the_field_that_a_server_names_is_left_out(server, http):
    def model(request):
        if "made_up" in json.dumps(request.body):
            return Fail(400, 'Invalid JSON payload received. Unknown name "made_up" in content')
        return completion(content="Hi", made_up=1, reasoning="Hm.")

    server.play(model)
    exchange = Exchange(server, "openai-chat:m", http, stream=False)
    for _ in range(3):
        await exchange.ask()
        exchange.answer()
    assert len(server.requests) == 4
    assert server.requests[-1].items[2] == {
        "role": "assistant",
        "content": "Hi",
        "reasoning": "Hm.",
    }


@pytest.mark.parametrize(
    ("refusal", "requests"),
    [
        ("Unsupported value: 'temperature' in role content", 1),
        ("Use max_completion_tokens; unknown stream_options; thought_signature", 3),
    ],
)
async def test_a_refusal_that_no_workaround_ends_is_raised_and_changes_nothing(
    refusal, requests, server, http
):
    server.play(lambda request: Fail(400, refusal))
    exchange = Exchange(server, "openai-chat:m", http, max_output_tokens=9)
    with pytest.raises(ModelError, match=refusal):
        await exchange.ask()
    assert len(server.requests) == requests
    first = server.requests[0].body
    server.play(["Done."])
    await exchange.ask()
    assert server.requests[0].body == first


@pytest.mark.parametrize(
    "refusal",
    [
        "Schema is too complex for compilation",
        "The compiled grammar is too large, which would cause performance issues.",
        "tools.0.custom.strict: Extra inputs are not permitted",
    ],
)
async def test_strict_tools_that_are_refused_go_without_strict_mode(
    api, refusal, server, http, caplog
):
    def is_strict(request):
        return '"strict": true' in json.dumps(request.body)

    server.play(lambda request: Fail(400, refusal) if is_strict(request) else "Done.")
    exchange = Exchange(server, f"{api}:m", http, STRICT, strict=True)
    for _ in range(2):
        await exchange.ask()
        exchange.answer()
    assert caplog.text.count("without strict mode") == 1

    # Another conversation may have tools that fit.
    exchange.transcript = Transcript(exchange.model.adapter, "", STRICT)
    await exchange.ask()
    assert [*map(is_strict, server.requests)] == [True, False, False, True, False]
    assert not server.refusals


async def test_mistral_is_shown_a_tools_images(http):
    with MockProvider("mistral", [[call("lookup")], "A chart."]) as mistral:
        exchange = Exchange(mistral, "openai-chat:m", http)
        await exchange.ask()
        exchange.answer(images=[Image("image/png", "AAAA")])
        assert (await exchange.ask()).text == "A chart."
    assert [m["role"] for m in mistral.requests[-1].items[-3:]] == ["tool", "assistant", "user"]


async def test_a_query_in_the_base_url_is_kept(api, server, http):
    server.play(["Done."])
    server.url += "?team=a%26b"
    await Exchange(server, f"{api}:m", http).ask()
    path, query = server.requests[0].path.split("?")
    assert (path.count("/v1/"), query) == (1, "team=a%26b")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "entries", [[CUSTOM], [CUSTOM, REAL], [REAL, CUSTOM], [None, {"id": "c3"}, REAL]]
)
async def test_entries_that_are_not_functions_are_not_calls(entries, stream, server, http):
    deltas = [{"tool_calls": [entry and {**entry, "index": n}]} for n, entry in enumerate(entries)]
    events = [
        {"choices": [{"delta": d, "finish_reason": "stop"}]} for d in [{"content": "Hi"}, *deltas]
    ]
    server.play([Verbatim(events) if stream else completion(content="Hi", tool_calls=entries), "."])
    exchange = Exchange(server, "openai-chat:m", http, stream=stream)
    reply = await exchange.ask()
    assert [(c.name, c.problem) for c in reply.calls] == [("lookup", "")] * (REAL in entries)
    exchange.answer()
    await exchange.ask()
    assert server.requests[-1].items[2].get("tool_calls") == ([REAL] if reply.calls else None)


async def test_null_arguments_are_no_arguments(server, http):
    server.play([[Call("lookup", "null")]])
    [made] = (await Exchange(server, "openai-chat:m", http).ask()).calls
    assert (made.arguments, made.problem) == ("{}", "")


@pytest.mark.parametrize(
    ("written", "reasoning", "total"),
    [(26, 196, 513), (222, 196, 513), (26, None, 513), (26, 196, None), (222, 196, None)],
)
async def test_reasoning_is_counted_once(written, reasoning, total, server, http):
    usage = {"prompt_tokens": 291, "completion_tokens": written, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    server.play([completion(usage, content="Hi")])
    reply = await Exchange(server, "openai-chat:m", http, stream=False).ask()
    assert reply.usage.total_tokens == 513


@pytest.mark.parametrize(
    ("words", "counted", "warnings"),
    [(20_000, 4096, 1), (5000, 4096, 1), (20_000, 21_000, 0), (3500, 4096, 0), (20_000, 0, 0)],
)
async def test_a_prompt_that_the_server_cut_is_reported_once(
    words, counted, warnings, offline_agent, server, caplog
):
    server.play(lambda request: completion({"prompt_tokens": counted}, content="Hi"))
    agent = offline_agent("openai-chat", stream=False)
    for _ in range(2):
        assert (await agent.run("word " * words)).completed
    assert caplog.text.count("OLLAMA_CONTEXT_LENGTH") == warnings
    assert caplog.text.count("--context-tokens") == warnings


def test_the_command_shows_the_warning(server, shop):
    server.play([Verbatim([{"choices": [ANSWER], "usage": {"prompt_tokens": 4096}}])])
    command = [TOOLCELL, "ask", "--model", "openai-chat:m", "--base-url", server.url, "-"]
    done = subprocess.run(
        command,
        input="word " * 20_000,
        env=shop.env,
        cwd=shop.folder,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "Hi\n")
    assert "OLLAMA_CONTEXT_LENGTH" in done.stderr
