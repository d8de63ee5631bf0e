"""Reloads, overload, stopping, dying, and two runtimes on one store."""

import json
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import toolcell
from tests.calls.test_resources import ENDLESS, started
from tests.calls.tools import write_tool
from tests.harness import eventually, serving
from toolcell.v1 import peer_pb2, runtime_pb2
from toolcell_runtime.store.drivers import unescaped

SMALL = "[sandbox]\nwarm = 2\n"
TOOLS = f'tool_folders = ["tools"]\n{SMALL}'


def test_a_changed_tool_is_reloaded_without_dropping_a_call(tmp_path):
    write_tool(tmp_path, "echo", 'return {"text": "old"}')
    with serving(tmp_path, TOOLS) as site, ThreadPoolExecutor() as threads:
        client, enough = site.client(), threading.Event()

        def keep_calling():
            answers = []
            while answers.count("new") < 4:
                answers.append(client.call("echo").result["text"])
                enough.set()
            return answers

        calling = threads.submit(keep_calling)
        enough.wait()
        write_tool(tmp_path, "echo", 'return {"text": "new"}')
        answers = calling.result(120)
        assert answers[0] == "old"
        assert answers == sorted(answers, reverse=True)

        write_tool(tmp_path, "fresh")
        assert client.call("fresh").outcome == "OK"

        (tmp_path / "tools/fresh/fresh.proto").write_text('syntax = "proto3";\nmessage {')
        assert "fresh.proto:2" in "".join(eventually(lambda: site.status().problems).values())
        site.configure(TOOLS + "[limts]\n")
        assert "Did you mean limits?" in eventually(lambda: site.status().config_problem)
        assert client.call("echo").outcome == "OK"


def test_overload_is_refused_at_once_and_keeps_the_request_id(tmp_path):
    with serving(tmp_path, SMALL + "[queue]\nmax_running = 1\nmax_queued = 1\n") as site:
        client = site.client()
        running, queued = client.stream("run_python", ENDLESS), client.stream("run_python", ENDLESS)
        running_id, queued_id = started(running), next(queued).call_id
        with pytest.raises(toolcell.RpcError) as raised:
            client.call("calculate", {"expression": "1"}, request_id="later")
        assert raised.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert raised.value.retry_after > 0
        assert client.cancel_call(queued_id).sandbox_id == ""
        client.cancel_call(running_id)
        assert client.call("calculate", {"expression": "1"}, request_id="later").outcome == "OK"


def test_sigterm_lets_calls_finish_and_refuses_new_ones(tmp_path):
    code = "import time; print('up', flush=True); time.sleep(3)"
    with serving(tmp_path, SMALL) as site:
        client = site.client()
        started(events := client.stream("run_python", {"code": code}))
        site.process.terminate()
        eventually(lambda: "Stopping" in site.log())
        with pytest.raises(toolcell.RpcError) as raised:
            client.call("calculate", {"expression": "1"})
        assert raised.value.code == grpc.StatusCode.UNAVAILABLE
        assert list(events)[-1].outcome == "OK"
        assert site.process.wait(60) == 0
        assert site.containers() == []


def test_ctrl_c_answers_running_calls_and_leaves_nothing(tmp_path):
    with serving(tmp_path, SMALL) as site:
        started(events := site.client().stream("run_python", ENDLESS))
        site.process.send_signal(signal.SIGINT)
        assert list(events)[-1].outcome == "CANCELLED"
        assert site.process.wait(60) == 0
        assert site.containers() == []


def test_after_sigkill_the_sandboxes_end_and_the_call_is_unknown(tmp_path):
    with serving(tmp_path, SMALL + "[store]\nlease_seconds = 3\n") as site:
        events = site.client().stream("run_python", ENDLESS, request_id="lost")
        started(events)
        site.process.kill()
        with pytest.raises(toolcell.RpcError) as raised:
            list(events)
        assert raised.value.reason == "CONNECTION_LOST"  # UNAVAILABLE would say that nothing ran.
        dead = site.instance_id
        site.start()
        assert site.client().call("run_python", ENDLESS, request_id="lost").outcome == "UNKNOWN"
        eventually(lambda: not site.containers(dead))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    config = f"""{SMALL}
[store]
url = "sqlite:///{folder}/shared.db"
[[rules]]
name = "careful"
tools = ["run_python"]
when = 'args.code.contains("careful")'
effect = "require_approval"
"""
    with serving(folder / "a", config) as one, serving(folder / "b", config) as other:
        yield one, other


def test_either_runtime_answers_for_a_call_and_cancels_it(pair):
    one, other = (site.client() for site in pair)
    events = one.stream("run_python", ENDLESS)
    call_id = started(events)
    assert other.get_call(call_id).outcome == "RUNNING"
    assert other.cancel_call(call_id).outcome == "CANCELLED"


def test_a_request_id_sent_to_both_runs_once(pair):
    def call(site):
        return site.client().call("run_python", {"code": "1"}, request_id="both")

    with ThreadPoolExecutor() as threads:
        assert len({(each.outcome, each.sandbox_id) for each in threads.map(call, pair * 3)}) == 1


def test_a_workspace_call_reaches_the_runtime_that_holds_it(pair):
    one, other = (site.client() for site in pair)
    workspace = one.open_workspace()

    def run(client, code):
        return client.call("run_python", {"code": code}, workspace=workspace)

    run(one, "x = 42")
    assert run(other, "print(x)").stdout == b"42\n"
    streamed = other.stream(
        "run_python", {"code": "x = open('f').read()"}, workspace=workspace, files={"f": b"sent"}
    )
    assert list(streamed)[-1].outcome == "OK"
    assert run(pair[1].client(end_user="stranger"), "print(x)").limit == "workspace"
    pending = run(one, "print(x) # careful")
    assert pair[1].cli("approvals", "approve", "--yes", pending.call_id).returncode == 0
    assert other.wait_call(pending.call_id).stdout == b"sent\n"
    other.close_workspace(workspace)
    assert "it was closed" in run(one, "x").error


def test_a_forwarded_stream_is_refused_with_its_cause(pair):
    workspace = pair[0].client().open_workspace()
    first = runtime_pb2.ExecuteStreamRequest(request={"workspace_id": workspace})
    with grpc.insecure_channel(pair[1].address) as channel:
        stream = channel.stream_stream("/toolcell.v1.ToolRuntime/ExecuteStream")
        with pytest.raises(grpc.RpcError, match=r"is not a toolcell\.v1\.ExecuteStreamRequest"):
            list(stream(iter([first.SerializeToString(), b"\xff"]), timeout=60))
    pair[0].client().close_workspace(workspace)


def test_the_peer_port_refuses_whoever_has_only_read_the_store(pair):
    with sqlite3.connect(pair[0].folder.parent / "shared.db") as database:
        query = "select address from instances where id = ?"
        card = json.loads(unescaped(database.execute(query, [pair[0].instance_id]).fetchone()[0]))
    tls = grpc.ssl_channel_credentials(card["certificate"].encode())
    options = [("grpc.ssl_target_name_override", "toolcell-peer")]
    posing = [("toolcell-peer", pair[1].instance_id), ("toolcell-peer-proof-bin", b"0" * 70)]
    with grpc.secure_channel(card["address"], tls, options) as channel:
        end = channel.unary_unary("/toolcell.v1.Peer/EndCall")
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            end(peer_pb2.EndCallRequest(call_id="x").SerializeToString(), metadata=posing)
