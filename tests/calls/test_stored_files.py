"""A call's files in the blob store: repeats, approvals, fallbacks and a store that fails."""

import json
import random

import pytest

from tests.calls.test_runner import RULES, outcome, runtime, tools  # noqa: F401
from tests.sandbox.memory_engine import ToolFailure
from tests.store.test_blobs import files_of
from toolcell.v1.runtime_pb2 import ExecuteRequest
from toolcell_runtime.calls import recording
from toolcell_runtime.calls.approvals import decision
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES, MIB
from toolcell_runtime.server.streaming import ReplyBuffer

DATA = random.Random(2).randbytes(MIB - 100)


@pytest.fixture
def rt(runtime):  # noqa: F811
    def echo(call):
        for path, data in call.files.items():
            call.return_file(f"copy/{path}", bytes(data))
        return {"text": "done"}

    runtime.engine.handler = echo
    return runtime


def control_for(rt, contents, text="hi", sink=None, **fields):
    envelope = ExecuteRequest(tool="login", arguments_json=json.dumps({"text": text}), **fields)
    caller, timeline = rt.live.current.policy.callers.caller("local"), rt.telemetry.timeline("", {})
    files = files_of(contents) if contents else None
    return CallControl(CallRequest.new(envelope, caller, timeline, files), timeline, sink)


async def send(rt, contents, **fields):
    return (await rt.runner.execute(control_for(rt, contents, **fields))).answer


def returned(call):
    return {file.path: file.content for file in call.files}


async def count(rt, what):
    return (await rt.store.database.query(f"SELECT {what}"))[0][0]


async def test_a_repeat_and_get_call_give_the_files_that_no_body_holds(rt):
    sent = {"empty": b"", "in": DATA}
    first = await send(rt, sent, request_id="r")
    assert returned(first) == {"copy/empty": b"", "copy/in": DATA}
    assert await send(rt, sent, request_id="r") == first
    assert (await rt.runner.registry.result(first.call_id)).answer == first
    assert await count(rt, "max(length(data)) FROM bodies") < 2000
    assert await count(rt, "sum(size) FROM chunks") == len(DATA)


async def test_a_streamed_repeat_gives_files_too_large_for_one_message(rt):
    def write(call):
        for _ in range(17):
            call.return_file("big", DATA)
        return {"text": ""}

    rt.engine.handler = write
    for _ in range(2):
        control = control_for(rt, {}, sink=(replies := ReplyBuffer()), request_id="r")
        stream = replies.stream(control.request.intent.call_id, rt.runner.execute(control))
        data = b"".join([reply.file.data async for reply in stream])
        assert data == DATA * 17 and len(data) > MAX_INLINE_FILE_BYTES
    assert len(rt.engine.calls) == 1


@pytest.mark.parametrize("inline", [False, True], ids=["in a blob", "as release 0.1.0 kept them"])
async def test_an_approved_call_runs_with_the_files_that_it_waited_with(rt, monkeypatch, inline):
    def body_with_contents(request, _, plain_body=recording._body):
        body = plain_body(request, "")
        body.request.files[0].content = DATA
        return body

    if inline:
        monkeypatch.setattr(recording, "_body", body_with_contents)
    waiting = await send(rt, {"in": DATA}, text="ask")
    await rt.store.apply_retention()
    await rt.runner.resume(await rt.stored(waiting), decision("grace", approved=True))
    call = (await rt.runner.registry.wait_for_result(waiting.call_id, through_approval=True)).answer
    assert returned(call) == {"copy/in": DATA}


async def test_a_call_that_is_denied_or_has_no_files_stores_no_blob(rt):
    assert outcome(await send(rt, {"in": DATA}, text="no")) == "DENIED"
    assert outcome(await send(rt, {})) == "OK"
    assert await count(rt, "count(*) FROM blobs") == 0


async def test_a_fallbacks_files_answer_in_place_of_the_failed_calls(rt):
    def handler(call):
        call.return_file(call.tool, call.tool.encode())
        if call.tool == "login":
            raise ToolFailure("busy", transient=True)
        return {"text": ""}

    rt.engine.handler = handler
    rt.configure(f'{RULES}\n[grants.login]\npin = false\nfallback = "spare"')
    for _ in range(2):
        assert returned(await send(rt, {}, request_id="r")) == {"spare": b"spare"}


async def test_nothing_runs_unless_its_files_are_stored_but_what_ran_is_recorded(rt, tmp_path):
    (tmp_path / "blobs").write_text("A file is in the folder's place.")
    with pytest.raises(RequestError) as refused:
        await send(rt, {"in": DATA}, request_id="r")
    assert (refused.value.reason, rt.engine.calls) == ("BLOB_STORE_UNAVAILABLE", [])

    rt.engine.handler = lambda call: call.return_file("out", DATA) or {"text": ""}
    call = await send(rt, {})
    assert returned(call) == {"out": DATA} and "could not be stored" in call.notes[0]
    assert outcome((await rt.stored(call)).call) == "OK"

    (tmp_path / "blobs").unlink()
    call = await send(rt, {"in": DATA}, request_id="r")
    assert (outcome(call), call.notes) == ("OK", [])
