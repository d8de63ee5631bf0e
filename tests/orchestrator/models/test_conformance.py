"""Every public recording, replayed over a socket through the real SDKs."""

import json
from collections import Counter
from itertools import takewhile

import pytest
from jsonschema.exceptions import best_match

from tests.orchestrator import rules
from tests.orchestrator.models import corpora
from tests.orchestrator.models.corpora import canonical, leaves
from tests.orchestrator.models.replay import Exchange
from tests.orchestrator.scripted import Say, Verbatim, call
from toolcell_orchestrator.core.errors import ErrorKind, ModelError
from toolcell_orchestrator.core.messages import Finish, Image

pytestmark = pytest.mark.conformance

# Toolcell never turns these on. Their recordings are replayed and checked like the rest, and the
# provider's own items must come back untouched, but no such item is treated as a call.
PROVIDER_SIDE = {
    "tool search": {"tool_search_call", "tool_search_output", "tool_search_tool_result"},
    "code execution": {"program", "program_output", "code_execution_20250825"},
}


@pytest.fixture(scope="module")
def validators():
    return corpora.request_validators()


def check_schema(validators, request):
    if request.api in validators:
        error = best_match(validators[request.api].iter_errors(request.body))
        assert error is None, f"{error.json_path}: {error.message}"


def written_by_model(item):
    answers = item.get("type", "").endswith("_output") and item.get("execution") != "server"
    return item.get("role", "assistant") == "assistant" and not answers


def kept_by_recorded_client(recording):
    """What of the response the recorded client put in its next request, and under which key."""
    key = "input" if recording.api == "openai" else "messages"
    added = recording.follow_up[key][len(recording.request[key]) :]
    echoed = list(takewhile(written_by_model, added))
    strings = recording.strings
    return [(key, text) for key, text in said(echoed) if text in strings]


def said(items):
    # A message's text is the same whether it is a string or a part.
    return [("text" if k == "content" else k, canonical(text)) for k, text in leaves(items)]


def in_order(kept, sent):
    """Signatures bind the order of reasoning and calls."""
    marks = [pair for pair in kept if pair[0] in ("signature", "encrypted_content", "name")]
    remaining = iter(sent)
    return all(mark in remaining for mark in marks)


async def replay(recording, server, http, validators):
    """Checks one recording, and returns what kind it was."""
    server.play([Verbatim(recording.response, recording.status), "Done."])
    streamed = isinstance(recording.response, str)
    exchange = Exchange(server, f"{recording.api}:recorded", http, stream=streamed)
    if recording.damaged:
        with pytest.raises(ModelError, match="not in this API's format"):
            await exchange.ask()
        return ["not JSON as recorded: refused, and replayed again once mended"]
    failure = recording.events[-1].get("error")
    if failure:
        with pytest.raises(ModelError) as raised:
            await exchange.ask()
        assert failure["message"][:500] in str(raised.value)
        invalid_call = failure["code"] == "tool_use_failed"
        assert raised.value.kind is (
            ErrorKind.MALFORMED_CALL if invalid_call else ErrorKind.PERMANENT
        )
        return ["errors"]

    reply = await exchange.ask()
    reasons = {text for key, text in leaves(recording.events) if key == "stop_reason"}
    ended_early = {"max_tokens": Finish.LENGTH, "refusal": Finish.REFUSED}
    assert reply.finish is next((ended_early[r] for r in reasons & ended_early.keys()), Finish.DONE)
    assert len(reply.calls) == len(recording.calls)
    for ours, (call_id, name, arguments) in zip(reply.calls, recording.calls, strict=True):
        assert ours.name == name
        assert ours.id == call_id or (ours.id and not call_id)
        assert bool(ours.problem) == (reply.finish is not Finish.DONE)
        if reply.finish is Finish.DONE:
            assert json.loads(ours.arguments) == json.loads(arguments or "{}")
    if streamed and reply.finish is Finish.DONE:
        assert "".join(exchange.heard) == reply.text

    exchange.answer()
    await exchange.ask()
    assert not server.refusals
    for request in server.requests:
        check_schema(validators, request)
    sent = said(list(filter(written_by_model, server.requests[1].items)))
    kinds = ["with calls" if reply.calls else "without calls"]
    if recording.request and recording.follow_up and (kept := kept_by_recorded_client(recording)):
        assert {text for _, text in kept} <= {text for _, text in sent}
        # The recorded client moves some values, and a stream has keys of its own for pieces.
        in_place = set(said(recording.events))
        kept = [pair for pair in dict.fromkeys(kept) if pair in in_place]
        assert set(kept) <= set(sent)
        assert in_order(kept, sent)
        kinds.append("follow-ups compared")
    types = {text for key, text in leaves(recording.events) if key == "type"}
    for rule, names in PROVIDER_SIDE.items():
        if types & names:
            assert {("type", name) for name in types & names} <= set(said(server.requests[1].items))
            kinds.append(f"out of scope: provider-side {rule}")
    return kinds


@pytest.mark.parametrize("source", [corpora.exchanges, corpora.streams])
async def test_every_recording_gives_its_calls_and_an_acceptable_follow_up(
    source, server, http, validators, capsys
):
    counts, failures = Counter(), []
    for recording in source():
        counts["responses"] += 1
        try:
            counts.update(await replay(recording, server, http, validators))
        except Exception as error:
            failures.append(f"{recording.name}: {error!r:.600}")
    with capsys.disabled():
        print(f"\n{source.__name__}:", *(f"\n  {n:4} {kind}" for kind, n in counts.most_common()))
    assert not failures, "\n".join(failures)
    assert counts["with calls"]
    assert counts["follow-ups compared"] or source is corpora.streams


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
@pytest.mark.parametrize("choice", ["auto", "required", "none", "lookup"])
async def test_each_setting_and_images_fit_the_openapi_schema(
    api, choice, server, http, validators
):
    server.play([Say("Looking.", [call("lookup")], thinking=True), "Done."])
    exchange = Exchange(server, f"{api}:m", http, max_output_tokens=99, parallel_calls=False)
    await exchange.ask(choice)
    exchange.answer(images=[Image("image/png", "AAAA")])
    await exchange.ask(choice)

    # The same history as another model, or a fallback, is sent it.
    for react in (False, True):
        other = Exchange(server, f"{api}:other", http, react=react)
        other.conversation.messages = [*exchange.conversation.messages]
        other.answer()
        other.transcript.update(other.conversation.messages)
        body = json.loads(other.transcript.request())
        validators[api].validate(body)
        assert rules.broken_by(api, body) is None
    for request in server.requests:
        check_schema(validators, request)


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
def test_the_schema_refuses_a_wrong_request(api, validators):
    key = "input" if api == "openai" else "messages"
    assert validators[api].is_valid({"model": "m", key: [{"role": "user", "content": "Hi"}]})
    assert not validators[api].is_valid({"model": "m", key: [{"role": "tool", "content": 1}]})
