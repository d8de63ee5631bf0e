"""`toolcell ask` and `toolcell chat` as processes, and the spans that they leave."""

import json
import os
import pty
import select
import signal
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.harness import TOOLCELL, eventually
from tests.orchestrator.scripted import Fail, Say, call
from toolcell.v1 import traces_pb2, traces_pb2_grpc

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def model_env(server, api="anthropic"):
    return {"TOOLCELL_MODEL": f"{api}:m", "TOOLCELL_BASE_URL": server.url}


def spans_of(shop, trace_id):
    traces = shop.client().service(traces_pb2_grpc.TracesStub)
    return traces.GetTrace(traces_pb2.GetTraceRequest(trace_id=trace_id)).spans


@contextmanager
def terminal(shop, env, *arguments):
    """Runs a command on a terminal. Gives its process, and `expect(text, reply)`."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(
        [TOOLCELL, *arguments], env=shop.env | env, cwd=shop.folder, **streams
    )
    unread = b""

    def expect(text, reply=""):
        nonlocal unread
        while text.encode() not in unread:
            assert select.select([ours], [], [], 90)[0], f"no {text!r} in {unread!r}"
            unread += os.read(ours, 4096)
        before, _, unread = unread.partition(text.encode())
        os.write(ours, reply.encode())
        return before.decode()

    try:
        yield process, expect
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("capture", [False, True])
def test_ask_leaves_one_trace_with_tokens_counted_once_and_content_only_if_asked(
    capture, server, shop
):
    sums = [call("calculate", expression=expression) for expression in ("31337 + 1", "666")]
    server.play(
        [
            Fail(500, "31337", headers={"retry-after-ms": 1}),
            sums,
            [call("ask_maths", task="Sum.")],
            "One.",
            "31338",
        ]
    )
    agents = shop.folder / "agents.toml"
    agents.write_text('[agents.boss]\ndelegates = ["maths"]\n[agents.maths]\ntools = []\n')
    env = model_env(server) | {CAPTURE: str(capture), "OTEL_TRACES_EXPORTER": "console"}
    done = shop.cli(
        "--config", agents, "ask", "--agent", "boss", "--json", "Add to 31337.", env=env
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["text"], result["stop_reason"]) == (0, "31338", "COMPLETED")

    spans = spans_of(shop, result["trace_id"])
    names = {span.span_id: span.name for span in spans}
    ours = [span for span in spans if "gen_ai.operation.name" in span.attributes]
    assert sorted((names.get(s.parent_span_id, ""), s.name, s.error) for s in ours) == [
        ("", "invoke_agent boss", False),
        ("execute_tool ask_maths", "invoke_agent maths", False),
        *[("invoke_agent boss", "chat m", False)] * 3,
        ("invoke_agent boss", "chat m", True),
        ("invoke_agent boss", "execute_tool ask_maths", False),
        ("invoke_agent boss", "execute_tool calculate", False),
        ("invoke_agent boss", "execute_tool calculate", True),
        ("invoke_agent maths", "chat m", False),
    ]
    counted = sum(int(span.attributes.get("gen_ai.usage.input_tokens", 0)) for span in spans)
    assert counted == result["usage"]["input_tokens"] == sum(r.tokens for r in server.requests[1:])
    exported = "\n".join(line for line in done.stderr.splitlines() if line.startswith(" "))
    assert "gen_ai.provider.name" in exported
    assert ("Add to 31337" in exported) == capture
    assert (
        "31337 + 1" not in exported
    )  # An argument may be sensitive, which only the runtime knows.
    assert "500: 31337" not in exported


def test_a_pipe_gets_the_answer_alone_with_control_codes_spelt_out(server, shop):
    server.play([Say("Hm.", [call("calculate", expression="\x1b[2J")]), "Odd \x1b[31m."])
    arguments = [
        "--model",
        "OpenAI:m",
        "--base-url",
        server.url,
        "--tools",
        "calculate, run_shell,",
    ]
    done = shop.cli("ask", *arguments, "--no-stream", "-", input="\ufeff请\r\n问\r\n")
    assert done.stdout == "Odd \\x1b[31m.\n"
    assert "→ calculate" in done.stderr
    assert "\x1b" not in done.stderr
    first = server.requests[0]
    assert (first.prompts, first.tools, first.body["stream"]) == (
        ["请\n问"],
        ["calculate", "run_shell"],
        False,
    )


def test_without_a_model_ask_says_how_to_name_one(shop):
    done = shop.cli("ask", "Hello?")
    assert done.returncode == 1
    assert "set TOOLCELL_MODEL" in done.stderr
    assert done.stderr.count("\n") == 1


def test_without_a_terminal_a_call_that_needs_approval_pauses_ask(server, shop):
    server.play([[call("calculate", expression="777")]])
    done = shop.cli("ask", "Go.", env=model_env(server), input="yes\n")
    assert (done.returncode, done.stdout) == (3, "")
    assert "toolcell approvals approve " in done.stderr


def test_chat_asks_for_approval_inline_and_survives_ctrl_c(server, shop):
    waits = [call("calculate", expression=f"777 + {n}") for n in (1, 2)]
    server.play([waits, "One ran.", [call("run_shell", command="sleep 600")], "Still here."])
    with terminal(shop, model_env(server), "chat") as (process, expect):
        expect("> ", "Go.\n")
        expect("[later]: ")
        # Python misses a signal that comes between writing a prompt and waiting for the reply.
        time.sleep(0.2)
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.send_signal(signal.SIGINT)
        expect("Then go on with /resume")
        expect("> ", "/resume\n")
        assert "777 + 1" in expect("[later]: ", "y\n")
        expect("[later]: ", "no\n")
        expect("One ran.")
        expect("> ", "Sleep.\n")
        expect("→ run_shell")
        process.send_signal(signal.SIGINT)
        expect("Stopped.")
        expect("> ", "There?\n")
        expect("Still here.")
        expect("> ", "/exit\n")
        assert process.wait(60) == 0
    outcomes = [json.loads(result).get("error") for result in server.requests[-1].results]
    assert outcomes == [None, "DENIED", "CANCELLED"]
    assert not server.refusals
