"""Stored conversations, with their large results, images and workspaces, on a real runtime."""

import json
import re
import subprocess
import uuid
from pathlib import Path

import msgspec
import pytest

from tests.harness import TOOLCELL, eventually
from tests.orchestrator.scripted import Fail, Say, call
from tests.orchestrator.steps import PROSE, is_summary
from toolcell.v1 import audit_pb2, audit_pb2_grpc, conversations_pb2, conversations_pb2_grpc
from toolcell_orchestrator import Conversation, ConversationError
from toolcell_orchestrator.context.conversation import Entry
from toolcell_orchestrator.core.messages import UserMessage


def python(code):
    return call("run_python", code=code)


@pytest.mark.integration
async def test_200_turns_stay_inside_8000_tokens_and_keep_a_fact_from_the_first(api, agent, server):
    def model(request):
        if is_summary(request):
            return "Parcels were discussed."  # The facts must not depend on a good summary.
        prompt = request.prompts[-1]
        if request.items[-1].get("content") != prompt:
            return Say(PROSE, thinking=True)
        if order := re.search(r"My order is (\S+)", prompt):
            return [call("remember", key="order", value=order[1])]
        if prompt.startswith("Which"):
            return " ".join(re.findall(r"A-\d+|U-\d+", " ".join(request.prompts)))
        return Say(calls=[python(f"print({PROSE!r}, {prompt!r})")], thinking=True)

    server.play(model)
    server.window = 8000
    assistant, name = agent(api, context_tokens=8000, workspace="run_python"), uuid.uuid4().hex
    conversation = await assistant.conversation(name)
    await assistant.run("My order is A-1042", conversation=conversation, facts={"user": "U-7"})
    # A turn is a reply of the model's, and each question takes two.
    for number in range(99):
        assert (await assistant.run(f"Parcel {number}?", conversation=conversation)).turns == 2
    await assistant.close_workspace(conversation)

    # By its id, so that the answer comes from what the runtime stored.
    assert (await assistant.run("Which order?", conversation=name)).text == "U-7 A-1042"
    assert max(request.tokens for request in server.requests) < 8000
    assert sum(map(is_summary, server.requests)) > 5
    assert json.loads(server.requests[-1].results[-1])["stdout"] == f"{PROSE} Parcel 98?\n"


def test_a_run_killed_mid_call_resumes_without_running_the_call_twice(server, shop):
    server.play([[python("import time; time.sleep(6); print('once')")], "Resumed."])
    name = uuid.uuid4().hex
    options = ["ask", "--model", "anthropic:m", "--base-url", server.url, "--conversation", name]
    audit = shop.operator().service(audit_pb2_grpc.AuditStub)

    def calls():
        records = audit.ListRecords(audit_pb2.ListRecordsRequest()).records
        return [record for record in records if record.intent.conversation_id == name]

    with subprocess.Popen([TOOLCELL, *options, "Go."], env=shop.env, cwd=shop.folder) as process:
        eventually(calls)
        process.kill()
    assert len(server.requests) == 1
    resumed = shop.cli(*options)
    assert resumed.stdout == "Resumed.\n", resumed.stderr
    assert json.loads(server.requests[-1].results[0])["stdout"] == "once\n"
    assert len(calls()) == 1
    assert not server.refusals


async def test_of_two_runs_on_one_conversation_the_stale_one_does_nothing(agent, server):
    server.play(["First."])
    assistant, name = agent(), uuid.uuid4().hex
    one, two = await assistant.conversation(name), await assistant.conversation(name)
    await assistant.run("A.", conversation=one)
    with pytest.raises(ConversationError, match="Another run"):
        await assistant.run("B.", conversation=two)
    assert len(server.requests) == 1


async def test_the_first_stored_format_still_opens_whole_and_an_unknown_one_is_named(
    agent, server, client
):
    # Never edit that file: it stands for what users have stored.
    lines = Path(__file__).with_name("conversation-v1.jsonl").read_bytes().splitlines()
    stored = {"first": [b"\x01" + line for line in lines], "later": [b"\x02{}"]}
    for name, data in stored.items():
        request = conversations_pb2.AppendConversationRequest(conversation_id=name, entries=data)
        await client.service(conversations_pb2_grpc.ConversationsStub).AppendConversation(request)
    # A field that was renamed or removed would be dropped without a word.
    for line in lines:
        again = msgspec.json.encode(msgspec.json.decode(line, type=Entry))
        assert json.loads(again).items() >= json.loads(line).items()

    opened = await agent().conversation("first")
    assert (opened.facts, opened.categories) == ({"user": "U-7"}, ["math"])
    assert (opened.multi_turn, opened.workspace_id, opened.prompt) == (True, "w-1", "Draw.")
    server.play(["Nine."])
    assert (await agent("openai-chat").resume(opened)).text == "Nine."
    [request] = server.requests
    assert request.prompts[:2] == ["Earlier.", "Draw."]
    assert request.results == ["9", "Not run.", '{"value":"42"}']
    assert request.items[3]["reasoning_content"] == "Hm."
    assert json.dumps(request.body).count(PNG) == 1
    with pytest.raises(ConversationError, match="newer Toolcell"):
        await agent().resume("later")
    with pytest.raises(ConversationError, match="no conversation 'missing'"):
        await agent().resume("missing")


async def test_entries_that_pass_the_size_of_one_message_together_are_stored(client):
    """As when two calls of a turn each make several large images."""
    conversation = await Conversation.load(client, uuid.uuid4().hex)
    for mebibytes in (14, 19):
        conversation.add(UserMessage("x" * (mebibytes << 20)))
    await conversation.save(client)
    again = await Conversation.load(client, conversation.id)
    assert [len(message.text) >> 20 for message in again.messages] == [14, 19]


async def test_a_large_result_keeps_its_shape_and_can_be_read_to_the_end(api, agent, server):
    listing = call("list_orders", count=1000)

    def model(request):
        if not request.results:
            return Say(calls=[listing], thinking=True)
        if "That is the end." in request.results[-1]:
            return "Read."
        offset = re.search(r"offset (\d+)", request.results[-1])[1]
        return Say(calls=[call("read_result", id=listing.id, offset=int(offset))], thinking=True)

    server.play(model)
    assert (await agent(api, max_result_chars=4000).run("Go.")).completed
    short, *pages = server.requests[-1].results
    orders = json.loads(short)["shortened"]["orders"]
    assert orders[:2] == ["order-0", "order-1"]
    assert orders[-1].endswith("1000 in all")
    assert max(map(len, [short, *pages])) <= 4000
    whole = json.loads("".join(page.partition("\n")[2] for page in pages))
    assert whole["orders"] == [f"order-{number}" for number in range(1000)]
    assert ["read_result" in request.tools for request in server.requests[:2]] == [False, True]


DRAW = r"open('plot.dat', 'wb').write(b'\x89PNG\r\n\x1a\nrest'); open('fake.png', 'w').write('no')"
PNG = "iVBORw0KGgpyZXN0"


async def test_an_image_reaches_a_model_unless_it_refuses_images(api, agent, server):
    server.play([[python(DRAW)], Fail(500, "image input is not supported"), "Done."])
    assert (await agent(api).run("Go.")).completed
    assert [json.dumps(request.body).count(PNG) for request in server.requests] == [0, 1, 0]
    files = json.loads(server.requests[-1].results[0])["files"]
    assert {file["path"] for file in files} == {"plot.dat", "fake.png"}


async def test_a_result_that_a_resumed_run_fetches_has_its_images_and_its_bytes(
    api, agent, server, client
):
    odd = r"import os; [os.write(n, b'a' * 8191 + '€'.encode() + b'\x96\xff\x00') for n in (1, 2)];"
    server.play([[python(f"{DRAW}; {odd}")], "Seen.", "Seen again."])
    assistant, name = agent(api, max_result_chars=20_000), uuid.uuid4().hex
    await assistant.run("Go.", conversation=name)

    # What a run leaves that is killed before it has stored the result.
    killed = await assistant.conversation(uuid.uuid4().hex)
    for message in (await assistant.conversation(name)).messages[:2]:
        killed.add(message)
    await killed.save(client)
    assert (await assistant.resume(killed.id)).text == "Seen again."
    _, first, fetched = server.requests
    assert fetched.items == first.items
    assert json.dumps(fetched.body).count(PNG) == 1
    seen = json.loads(fetched.results[0])
    assert seen["stdout"] == seen["stderr"] == "a" * 8191 + "€\\x96\\xff\x00"


async def test_a_conversation_keeps_one_workspace_and_is_told_when_it_is_gone(
    agent, server, client
):
    steps = [python("x = 20"), python("x += 1")], [python("print(x * 2)")]
    server.play(
        [steps[0], "Set.", steps[1], "42", [python("print(x)")], [python("print(1)")], "Ok."]
    )
    assistant, name = agent(workspace="run_python"), uuid.uuid4().hex
    await assistant.run("Set it.", conversation=name)
    await assistant.run("Use it.", conversation=name)
    await client.close_workspace((await assistant.conversation(name)).workspace_id)
    await assistant.run("Again.", conversation=name)
    await assistant.close_workspace(await assistant.conversation(name))
    *_, kept, gone, fresh = map(json.loads, server.requests[-1].results)
    assert (kept["stdout"], fresh["stdout"]) == ("42\n", "1\n")
    assert "workspace" in gone["message"]
