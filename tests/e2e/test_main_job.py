"""The product as a newcomer meets it: a call, the commands, and nothing left behind."""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

import toolcell
from tests.harness import TOOLCELL, Site

ROOT = Path(__file__).parents[2]


def test_a_call_returns_its_output_and_ids(runtime):
    call = runtime.client().call("run_python", {"code": "print(6*7)"})
    assert (call.outcome, call.stdout, call.stderr, call.error) == ("OK", b"42\n", b"", None)
    assert call.exit_code == 0
    assert len(call.trace_id) == 32
    assert runtime.client().get_call(call.call_id).stdout == b"42\n"


def test_a_non_zero_exit_is_a_tool_error_with_its_code(runtime):
    call = runtime.client().call("run_shell", {"command": "echo no >&2; exit 3"})
    assert (call.outcome, call.exit_code, call.stderr) == ("TOOL_ERROR", 3, b"no\n")


def test_an_unknown_tool_gets_the_nearest_name(runtime):
    call = runtime.client().call("run_pyhton", {})
    assert call.outcome == "UNKNOWN_TOOL"
    assert "run_python" in call.error


def test_bad_arguments_take_no_sandbox(runtime):
    call = runtime.client().call("run_python", {"cod": "1"})
    assert (call.outcome, call.sandbox_id) == ("INVALID_ARGUMENTS", "")
    assert "cod" in [violation.path for violation in call.violations]


async def test_fifty_concurrent_calls_share_no_container_and_no_file(runtime):
    code = """
import glob, time
for folder in (".", "/tmp", "/dev/shm"):
    open(folder + "/mark-{0}", "w").close()
time.sleep(0.2)
print(sorted({{p[-2:] for f in (".", "/tmp", "/dev/shm") for p in glob.glob(f + "/mark-*")}}))
"""
    async with runtime.async_client() as client:
        calls = await asyncio.gather(
            *(client.call("run_python", {"code": code.format(n)}) for n in range(10, 60))
        )
    assert [call.stdout.decode() for call in calls] == [f"['{n}']\n" for n in range(10, 60)]
    assert len({call.sandbox_id for call in calls}) == 50


def test_only_its_user_can_reach_the_socket(runtime):
    folder = Path(runtime.address.removeprefix("unix:")).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_second_runtime_does_not_take_the_socket(runtime):
    second = runtime.cli("serve")
    assert second.returncode == 1
    assert "already serves" in second.stderr
    assert runtime.client().call("calculate", {"expression": "1"}).outcome == "OK"


def test_a_client_with_no_runtime_says_how_to_start_one(tmp_path):
    with pytest.raises(toolcell.RpcError, match="toolcell serve") as raised:
        Site(tmp_path).client().call("calculate", {"expression": "1"})
    assert raised.value.code == grpc.StatusCode.UNAVAILABLE


def test_a_long_state_path_still_gets_a_socket(tmp_path):
    site = Site(tmp_path / ("deep" * 40))
    assert site.cli("call", "run_python", '{"code": "print(6*7)"}').stdout == "42\n"


def test_call_prints_json_and_fails_with_the_tool(runtime):
    done = runtime.cli("call", "--json", "run_shell", '{"command": "echo é; exit 2"}')
    call = json.loads(done.stdout)
    assert (done.returncode, call["outcome"], call["stdout"]) == (1, "TOOL_ERROR", "é\n")


def test_call_reads_an_argument_file_saved_on_windows(runtime, tmp_path):
    (file := tmp_path / "a.json").write_bytes(b'\xef\xbb\xbf{\r\n"expression": "6*7"\r\n}\r\n')
    assert json.loads(runtime.cli("call", "calculate", f"@{file}").stdout) == {"value": "42"}


def test_call_saves_files_and_overwrites_none(runtime, tmp_path):
    (tmp_path / "in.txt").write_text("kept")
    (tmp_path / "out.txt").write_text("mine")
    arguments = '{"command": "cp in.txt out.txt"}'
    runtime.cli("call", "run_shell", arguments, "--file", tmp_path / "in.txt", "--save", tmp_path)
    assert (tmp_path / "out.txt").read_text() == "mine"
    assert (tmp_path / "out-1.txt").read_text() == "kept"


def test_call_takes_a_folder_and_names_the_links_that_it_leaves_out(runtime, tmp_path):
    (folder := tmp_path / "data" / "deep").mkdir(parents=True)
    (folder / "a.txt").write_text("found")
    (folder / "link").symlink_to("a.txt")
    arguments = '{"command": "cat data/deep/*"}'
    done = runtime.cli("call", "run_shell", arguments, "--file", folder.parent)
    assert done.stdout == "found"
    assert "data/deep/link is left out" in done.stderr


def test_a_terminal_is_shown_escape_codes_and_a_pipe_gets_the_bytes(runtime):
    arguments = ("call", "run_python", json.dumps({"code": r"print('\x1b[2J')"}))
    assert runtime.cli(*arguments).stdout == "\x1b[2J\n"
    reader, writer = os.openpty()
    runtime.cli(*arguments, capture_output=False, stdout=writer)
    assert os.read(reader, 100) == b"\\x1b[2J\r\n"
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(
    ("dialect", "key"),
    [("openai-strict", "function"), ("anthropic", "input_schema"), ("mcp", "outputSchema")],
)
def test_tools_prints_definitions_for_each_api(runtime, dialect, key):
    definitions = json.loads(runtime.cli("tools", "--format", dialect).stdout)
    assert len(definitions) == 4
    assert all(key in definition for definition in definitions)


def test_ctrl_c_leaves_no_container(tmp_path):
    code = "import time; print('started', flush=True); time.sleep(60)"
    site = Site(tmp_path)
    with subprocess.Popen(
        [TOOLCELL, "call", "run_python", json.dumps({"code": code})],
        env=site.env,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as command:
        command.stdout.readline()
        with site.store() as database:
            (instance,) = database.execute("select id from instances").fetchone()
        assert site.containers(instance)
        command.send_signal(signal.SIGINT)
        assert b"Aborted" in command.stderr.read()
    assert site.containers(instance) == []


def test_the_first_run_shows_real_calls_a_limit_and_their_trace(tmp_path):
    program = [sys.executable, ROOT / "examples/first_run.py"]
    shown = subprocess.check_output(program, env=Site(tmp_path).env, cwd=tmp_path, text=True)
    for expected in (str(2**100), "TIMEOUT", "record_intent", "TOOLCELL_MODEL"):
        assert expected in shown
