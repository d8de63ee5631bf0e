"""Each model API's edge cases, over a real socket through the SDKs, with no runtime."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.orchestrator import scripted
from tests.orchestrator.models.replay import TOOL, Exchange
from tests.orchestrator.scripted import Call, Fail, Say, Verbatim, call
from toolcell import ConfigError
from toolcell_orchestrator import ModelError, ModelSettings
from toolcell_orchestrator.core.errors import ErrorKind, classify_error
from toolcell_orchestrator.core.messages import Finish, Image, ToolSpec
from toolcell_orchestrator.models.adapters import adapter_for
from toolcell_orchestrator.models.adapters.base import StreamObserver
from toolcell_orchestrator.models.adapters.react import read_step
from toolcell_orchestrator.models.repair import repair


def chunks(*deltas, finish="tool_calls"):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    return Verbatim([*events, {"choices": [{"delta": {}, "finish_reason": finish}]}])


def fragment(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


def completion(finish="tool_calls", **message):
    return Verbatim({"choices": [{"message": message, "finish_reason": finish}]})


def message(*content, stop="tool_use"):
    return Verbatim({"content": list(content), "stop_reason": stop})


async def follow_up(exchange, server):
    """The history as it is sent back, which the server must accept."""
    exchange.answer()
    await exchange.ask()
    assert not server.refusals
    return server.requests[-1].items


async def test_report_1_parallel_calls_that_share_an_index_stay_apart(server, http):
    first, second = (fragment(f'{{"n":{n}}}', "lookup", id=f"c{n}", index=0) for n in (1, 2))
    server.play([chunks(first, second, finish="stop")])
    reply = await Exchange(server, "openai-chat:m", http).ask()
    assert [(c.id, c.arguments, c.problem) for c in reply.calls] == [
        ("c1", '{"n":1}', ""),
        ("c2", '{"n":2}', ""),
    ]


async def test_report_2_cut_off_arguments_labelled_finished_do_not_run_or_go_back(server, http):
    server.play([chunks(fragment('{"contents": "ab', "lookup", id="c", index=0)), "Done."])
    exchange = Exchange(server, "openai-chat:m", http)
    assert "did not run" in (await exchange.ask()).calls[0].problem
    assert (await follow_up(exchange, server))[2]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("stream", [True, False])
async def test_report_3_arguments_sent_as_an_object_are_read(stream, server, http):
    sent = fragment({"a": 1}, "lookup", id="c")
    server.play([chunks(sent) if stream else completion(**sent), "Done."])
    exchange = Exchange(server, "openai-chat:m", http, stream=stream)
    assert (await exchange.ask()).calls[0].arguments == '{"a":1}'
    await follow_up(exchange, server)


async def test_report_4_reasoning_content_goes_back(server, http):
    thoughts = ({"reasoning_content": text, "content": None} for text in ("Let me ", "look."))
    server.play([chunks(*thoughts, fragment("{}", "lookup", id="c", index=0)), "Done."])
    exchange = Exchange(server, "openai-chat:m", http)
    await exchange.ask()
    assert (await follow_up(exchange, server))[2]["reasoning_content"] == "Let me look."


@pytest.mark.parametrize("stream", [True, False])
async def test_report_5_thought_signatures_go_back_even_without_an_id(stream, server, http):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    sent = fragment("{}", "lookup", id="", **signed) | signed
    server.play([chunks(sent) if stream else completion(**sent), "Done."])
    exchange = Exchange(server, "openai-chat:m", http, stream=stream)
    await exchange.ask()
    back = (await follow_up(exchange, server))[2]
    assert (
        back["extra_content"] == back["tool_calls"][0]["extra_content"] == signed["extra_content"]
    )
    assert len(back["tool_calls"][0]["id"]) == 9


async def test_report_6_a_repeated_id_is_replaced_and_never_names_a_request(api, server, http):
    turns = [
        [Call("lookup", f'{{"n":{n}}}', "list_dir_0") for n in pair] for pair in ((1, 2), (3,))
    ]
    server.play([*turns, "Done."])
    exchange = Exchange(server, f"{api}:m", http)
    calls = [*(await exchange.ask()).calls]
    exchange.answer()
    calls += (await exchange.ask()).calls
    await follow_up(exchange, server)
    assert [json.loads(c.arguments)["n"] for c in calls] == [1, 2, 3]
    assert len({c.id for c in calls}) == len({c.request_id for c in calls}) == 3


# Reports 7, 10 and 11 need a runtime, and are in test_loop.py.


async def test_report_8_reasoning_without_its_content_is_not_referred_to(server, http):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": None}
    called = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": "{}"}
    server.play([Verbatim({"status": "completed", "output": [reasoning, called]}), "Done."])
    exchange = Exchange(server, "openai:m", http, stream=False)
    await exchange.ask()
    back = await follow_up(exchange, server)
    assert server.requests[-1].body["store"] is False
    assert [item.get("id") for item in back] == [None] * 3


async def test_report_9_chat_never_combines_tools_and_reasoning_from_gpt_5_4(server, http):
    server.play(["Done."] * 3)
    for model in ("openai-chat:gpt-5.4", "openai-chat:gpt-5.2", "openai-chat:gpt-35-turbo"):
        await Exchange(server, model, http).ask()
    assert [r.body.get("reasoning_effort") for r in server.requests] == ["none", None, None]
    with pytest.raises(ConfigError, match=r"Use openai:gpt-5\.4"):
        await Exchange(
            server, "openai-chat:gpt-5.4", http, options={"reasoning_effort": "medium"}
        ).ask()


async def test_report_12_an_empty_text_block_does_not_go_back(server, http):
    used = {"type": "tool_use", "id": "t", "name": "lookup", "input": {}}
    unseen = [
        {"type": "thinking", "thinking": "", "signature": "s"},
        {"type": "redacted_thinking", "data": "d"},
    ]
    server.play([message(*unseen, {"type": "text", "text": ""}, used), "Done."])
    exchange = Exchange(server, "anthropic:m", http, stream=False)
    await exchange.ask()
    assert (await follow_up(exchange, server))[1]["content"] == [*unseen, used]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("arguments", ['{"path":"a.txt","content":"hel', '{"path":"a.txt"}', ""])
async def test_no_call_of_a_reply_that_was_cut_off_may_run(api, stream, arguments, server, http):
    server.play([Say(calls=[Call("lookup", arguments)], cut_off=True, thinking=True), "Done."])
    exchange = Exchange(server, f"{api}:m", http, stream=stream)
    assert "cut off" in (await exchange.ask()).calls[0].problem
    await follow_up(exchange, server)


async def test_no_arguments_after_a_clean_finish_are_an_empty_object(api, server, http):
    server.play([[Call("lookup", "")]])
    [only] = (await Exchange(server, f"{api}:m", http).ask()).calls
    assert (only.arguments, only.problem) == ("{}", "")


async def test_a_reply_that_used_every_token_is_cut_off_whatever_its_label(api, server, http):
    server.play([[Call("lookup", "")]])
    reply = await Exchange(server, f"{api}:m", http, max_output_tokens=10).ask()
    assert reply.finish is Finish.LENGTH


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_reasoning_that_led_to_nothing_does_not_go_back(api, server, http):
    server.play([Say(thinking=True, cut_off=True), "Done."])
    exchange = Exchange(server, f"{api}:m", http)
    await exchange.ask()
    assert [item["role"] for item in await follow_up(exchange, server)] == ["user", "user"]


@pytest.mark.parametrize("broken", ["eof", "error"])
async def test_a_stream_that_breaks_off_is_a_transient_error(api, broken, server, http):
    server.play([Say(calls=[call("lookup")], broken=broken)])
    with pytest.raises(ModelError) as raised:
        await Exchange(server, f"{api}:m", http).ask()
    assert raised.value.kind is ErrorKind.TRANSIENT


@pytest.mark.parametrize(
    ("stop", "finish"),
    [
        ("tool_use", Finish.DONE),
        ("end_turn", Finish.LENGTH),
        ("stop_sequence", Finish.LENGTH),
        ("model_context_window_exceeded", Finish.LENGTH),
        ("pause_turn", Finish.PAUSED),
        ("refusal", Finish.REFUSED),
        ("schema_enforcement_failed", Finish.MALFORMED),
        ("not_yet_invented", Finish.LENGTH),
    ],
)
async def test_only_anthropics_tool_use_lets_a_call_run(stop, finish, server, http):
    server.play([message({"type": "tool_use", "id": "t", "name": "f", "input": {}}, stop=stop)])
    reply = await Exchange(server, "anthropic:m", http, stream=False).ask()
    assert reply.finish is finish
    assert (reply.calls[0].problem == "") == (stop == "tool_use")


async def test_a_stream_without_its_opening_events_is_read(server, http):
    delta = {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": "答"},
    }
    server.play(
        [Verbatim([delta, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}])]
    )
    assert (await Exchange(server, "anthropic:m", http).ask()).text == "答"


async def test_a_character_split_between_events_is_joined(server, http):
    server.play([chunks({"content": "\ud83d"}, {"content": "\ude00 \ud800"}, finish="stop"), "Ok."])
    exchange = Exchange(server, "openai-chat:m", http)
    assert (await exchange.ask()).text == "😀 \ufffd"
    await follow_up(exchange, server)


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        ([fragment('{"a":1}', "f"), fragment('{"a":2}', "f")], ['{"a":1}', '{"a":2}']),
        ([fragment("{}", "f", id="x"), fragment("{}", "f", id="x")], ["{}", "{}"]),
        ([fragment('{"a":"}', "f", id="x"), fragment('{"}', "f", id="x")], ['{"a":"}{"}']),
        ([fragment('{"a"', "f", id="x", index=1), fragment(":1}", "", id="")], ['{"a":1}']),
    ],
)
async def test_fragments_without_a_usable_index_or_id_are_grouped(
    fragments, expected, server, http
):
    server.play([chunks(*fragments)])
    reply = await Exchange(server, "openai-chat:m", http).ask()
    assert [c.arguments for c in reply.calls] == expected


async def test_reasoning_that_streams_as_parts_goes_back_whole(server, http):
    def detail(**fields):
        return {"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]}

    def thinking(text):
        return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]}

    deltas = [{"content": ""}, thinking("H"), thinking("m"), {"content": "Ye"}, {"content": "s"}]
    deltas += [detail(text="a"), detail(text="b"), detail(signature="s")]
    server.play([chunks(*deltas, finish="stop"), "Ok."])
    exchange = Exchange(server, "openai-chat:m", http)
    assert (await exchange.ask()).text == "Yes"
    back = (await follow_up(exchange, server))[2]
    assert back["content"] == [*thinking("Hm")["content"], {"type": "text", "text": "Yes"}]
    assert back["reasoning_details"] == detail(text="ab", signature="s")["reasoning_details"]


async def test_images_go_in_each_apis_own_form(api, server, http):
    server.play([[call("lookup"), call("lookup")], "Done."])
    exchange = Exchange(server, f"{api}:m", http)
    await exchange.ask()
    exchange.answer(images=[Image("image/png", "QUJD")])
    await exchange.ask()
    form = (
        '"media_type": "image/png", "data": "QUJD"'
        if api == "anthropic"
        else "image/png;base64,QUJD"
    )
    assert json.dumps(server.requests[-1].items).count(form) == 2


async def test_tool_choice_takes_each_apis_own_form(api, server, http):
    sent = []
    for choice in ("auto", "required", "none", "lookup"):
        server.play(["Done."])
        await Exchange(server, f"{api}:m", http).ask(choice)
        sent.append(server.requests[0].body.get("tool_choice"))
    assert (
        sent[1:]
        == {
            "openai": ["required", "none", {"type": "function", "name": "lookup"}],
            "openai-chat": [
                "required",
                "none",
                {"type": "function", "function": {"name": "lookup"}},
            ],
            "anthropic": [{"type": "any"}, {"type": "none"}, {"type": "tool", "name": "lookup"}],
        }[api]
    )
    assert sent[0] is None


def test_anthropic_requests_stay_inside_the_strict_budget():
    adapter = adapter_for(ModelSettings(model="anthropic:m", strict=True))
    optional = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(10)}}

    def strict(schema):
        tools = adapter.base_request(
            "", [ToolSpec(f"t{n}", "", schema, strict=True) for n in range(30)]
        )
        return sum(tool.get("strict", False) for tool in tools["tools"])

    assert (strict(TOOL.schema), strict(optional)) == (20, 2)


async def test_anthropic_is_asked_to_cache_and_cached_tokens_count_as_input(server, http):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    server.play([Verbatim({"content": [], "stop_reason": "end_turn", "usage": usage}), "Done."])
    reply = await Exchange(server, "anthropic:m", http, stream=False).ask()
    await Exchange(server, "anthropic:m", http, cache=False).ask()
    assert (reply.usage.input_tokens, reply.usage.cache_write_tokens) == (321, 300)
    assert [json.dumps(r.body).count("cache_control") for r in server.requests] == [2, 0]


@pytest.mark.parametrize(
    ("status", "error", "fault"),
    [
        (429, {"message": "Request too large for gpt on tokens per min"}, ErrorKind.TRANSIENT),
        (429, {"code": "insufficient_quota"}, ErrorKind.PERMANENT),
        (529, {"type": "overloaded_error"}, ErrorKind.TRANSIENT),
        (502, "<html>Bad gateway</html>", ErrorKind.TRANSIENT),
        (401, {"message": "bad key"}, ErrorKind.PERMANENT),
        (400, {"code": "context_length_exceeded"}, ErrorKind.CONTEXT),
        (400, {"message": "request exceeds the available context size"}, ErrorKind.CONTEXT),
        (
            400,
            [{"error": {"message": "The input token count exceeds the maximum"}}],
            ErrorKind.CONTEXT,
        ),
        (400, {"code": "tool_use_failed"}, ErrorKind.MALFORMED_CALL),
        (None, {"error": {"type": "invalid_request_error"}}, ErrorKind.PERMANENT),
        (None, {"code": "server_error"}, ErrorKind.TRANSIENT),
    ],
)
def test_provider_errors_are_told_apart(status, error, fault):
    assert classify_error(error, status).kind is fault


async def test_a_providers_advice_on_retrying_is_kept(api, server, http):
    server.play(
        [Fail(429, headers={"retry-after": 7}), Fail(500, headers={"x-should-retry": "false"})]
    )
    errors = []
    for _ in range(2):
        with pytest.raises(ModelError) as raised:
            await Exchange(server, f"{api}:m", http).ask()
        errors.append((raised.value.kind, raised.value.retry_after))
    assert errors == [(ErrorKind.TRANSIENT, 7), (ErrorKind.PERMANENT, None)]


@pytest.mark.parametrize(
    ("written", "text", "action"),
    [
        ('Thought: add\nAction: f\nAction Input: {"a": 1}', "add", ("f", '{"a": 1}')),
        (
            '**Action:** `f`\r\n**Action Input:**\r\n```json\r\n{"a": 1}\r\n```',
            "",
            ("f", '{"a": 1}'),
        ),
        ("Action: f\nAction Input: {}\nObservation: 9\nFinal Answer: 9", "", ("f", "{}")),
        ("action: f\naction input: 2 + 2", "", ("f", "2 + 2")),
        ("Thought: known\nAction: None\nFinal Answer: 4", "4", None),
        ("Final Answer: write\nAction: f\nto call it", "write\nAction: f\nto call it", None),
        ("It is 4.", "It is 4.", None),
    ],
)
def test_react_takes_the_first_action_or_the_answer(written, text, action):
    said, calls = read_step(written)
    assert (said, [(c.name, c.arguments) for c in calls]) == (text, [action] if action else [])


@given(
    st.lists(
        st.sampled_from(["Action:", "Action Input:", "Final Answer:", "\n", "{", "```"]) | st.text()
    )
)
def test_react_reads_any_text(parts):
    assert len(read_step("".join(parts))[1]) <= 1


ARGUMENTS = st.dictionaries(st.text(max_size=5), st.text(max_size=20) | st.integers(), max_size=3)


@given(
    st.sampled_from(scripted.APIS), st.text(max_size=30), st.lists(ARGUMENTS, max_size=4), st.data()
)
def test_a_stream_gives_what_the_whole_body_does_and_nothing_until_it_ends(api, text, calls, data):
    adapter = adapter_for(ModelSettings(model=f"{api}:m"))
    say = Say(text, [Call("f", json.dumps(arguments)) for arguments in calls], thinking=True)
    request = scripted.Request(api, {"model": "m", "messages": []}, {}, 30)
    body, opening, rest, closing = scripted.FORMATS[api](say, request)
    assembler, early = (
        adapter.stream_assembler(StreamObserver()),
        adapter.stream_assembler(StreamObserver()),
    )
    for event in opening + rest + closing:
        assembler.feed(event)
    for event in (opening + rest)[: data.draw(st.integers(0, len(opening + rest)))]:
        early.feed(event)
    assert early.body() is None
    for reply in (adapter.parse(assembler.body()), adapter.parse(body)):
        assert (reply.text, [json.loads(c.arguments) for c in reply.calls]) == (text, calls)
        assert reply.usage.total_tokens == 20


def _places(value):
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    for key, inner in pairs:
        yield value, key
        if isinstance(inner, dict | list):
            yield from _places(inner)


@settings(max_examples=150)
@given(stream=st.booleans(), data=st.data())
async def test_a_damaged_reply_is_refused_or_can_be_sent_back(api, server, http, stream, data):
    say = Say("Hi.", [Call("f", '{"a":1}', "c1")], thinking=True)
    request = scripted.Request(api, {"model": "m", "messages": []}, {}, 30)
    body, *parts = scripted.FORMATS[api](say, request)
    sent = json.loads(json.dumps([e for part in parts for e in part] if stream else body))
    places = [place for place in _places(sent) if place[0] is not sent or not stream]
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(st.sampled_from([None, "", "x\ud800", 7, [], [1], {}, {"a": None}]))

    server.play([Verbatim(sent)])
    exchange = Exchange(server, f"{api}:m", http, stream=stream)
    try:
        reply = await exchange.ask()
    except ModelError:
        return
    exchange.answer()
    exchange.transcript.update(exchange.conversation.messages)
    again = json.loads(exchange.transcript.request())
    assert all(isinstance(text, str) for text in exchange.heard + exchange.named)
    assert len(scripted.Request(api, again, {}, 0).results) == len(reply.calls)


@settings(max_examples=300)
@given(st.sampled_from(scripted.APIS), st.data())
def test_events_that_are_lost_or_reordered_never_make_a_call_that_was_not_written(api, data):
    adapter = adapter_for(ModelSettings(model=f"{api}:m"))
    written = [Call("f", '{"a": "one"}', "c1"), Call("g", '{"b": "two"}', "c2")]
    request = scripted.Request(api, {"model": "m", "messages": []}, {}, 30)
    _, opening, rest, closing = scripted.FORMATS[api](Say("Hi.", written, thinking=True), request)
    events = opening + rest
    moved = events.pop(data.draw(st.integers(0, len(events) - 1)))
    for _ in range(data.draw(st.integers(0, 2))):
        events.insert(data.draw(st.integers(0, len(events))), moved)
    assembler = adapter.stream_assembler(StreamObserver())
    try:
        for event in events + closing:
            assembler.feed(event)
        reply = adapter.parse(assembler.body())
    except (LookupError, TypeError):
        return  # Model turns these into a ModelError.
    repair(reply, ())
    runs = [(c.name, c.arguments) for c in reply.calls if not c.problem and c.arguments != "{}"]
    assert Counter(runs) <= Counter((c.name, c.arguments) for c in written)
