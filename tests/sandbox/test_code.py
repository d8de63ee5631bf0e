"""Ordinary code works in a sandbox. Runs on every engine."""

import asyncio
import gzip
import time
from textwrap import dedent

import pytest

from tests.sandbox.rig import run
from toolcell_runtime.sandbox import BrokenTool

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_call_gives_its_output_exit_code_and_usage(rig):
    call = await rig.python(
        "import sys\nprint(__builtins__.abs(6 * 7), __name__)\nprint('é', file=sys.stderr)"
    )
    assert (call.outcome, call.result, call.exit_code) == ("OK", {"exit_code": 0}, 0)
    assert (call.stdout, call.stderr) == (b"42 __main__\n", "é\n".encode())
    assert call.usage.wall_seconds > 0
    assert call.usage.peak_memory_bytes > 2**20


async def test_threads_processes_asyncio_temporary_files_and_localhost_work(rig):
    call = await rig.python(
        dedent("""
        import asyncio, concurrent.futures as futures, http.server, multiprocessing, socket
        import subprocess, tempfile, threading, urllib.request

        def double(n):
            return 2 * n

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    print(pool.map(double, [1, 2]))
            with multiprocessing.Manager() as shared:
                print(shared.list([3])[0])
            print(futures.ThreadPoolExecutor().submit(double, 2).result())
            print(asyncio.run(asyncio.sleep(0, 5)))
            print(subprocess.check_output("yes 6 | head -1", shell=True, text=True).strip())
            with tempfile.NamedTemporaryFile() as file:
                print(file.write(b"1234567"))
            server = http.server.HTTPServer(("localhost", 0), http.server.SimpleHTTPRequestHandler)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            open("page", "w").write("8")
            print(urllib.request.urlopen(f"http://localhost:{server.server_port}/page").read())
            print(bool(socket.gethostbyname(socket.gethostname())))
        """)
    )
    assert call.outcome == "OK", call.stderr.decode()
    assert call.stdout == b"[2, 4]\n[2, 4]\n3\n4\n5\n6\n7\nb'8'\nTrue\n"


async def test_a_program_ends_as_it_would_under_python(rig):
    call = await rig.python(
        dedent("""
        import atexit, csv, ctypes, gzip, os, threading
        if not os.fork():
            print("child")
        else:
            os.wait()
            atexit.register(print, "at exit")
            threading.Timer(0.1, print, ["thread"]).start()
            rows = csv.writer(open("unclosed.csv", "w"))
            rows.writerow([1, 2])
            archive = gzip.open("unclosed.gz", "wt")
            archive.write("whole")
            ctypes.CDLL(None).printf(b"from C")
            class Last:
                def __del__(self):
                    print(WORD)
            last, WORD = Last(), "finalised"
        """)
    )
    assert call.outcome == "OK", call.stderr.decode()
    for words in (b"child\n", b"thread\nat exit\n", b"from C", b"finalised"):
        assert words in call.stdout
    assert call.files["unclosed.csv"] == b"1,2\r\n"
    assert gzip.decompress(call.files["unclosed.gz"]) == b"whole"


async def test_a_traceback_shows_only_the_users_code(rig):
    call = await rig.python("def f():\n    return 1 / 0\nf()")
    assert (call.outcome, call.exit_code) == ("TOOL_ERROR", 1)
    files = [line for line in call.stderr.decode().splitlines() if line.startswith("  File")]
    assert [line.rpartition("/")[2] for line in files] == [
        'main.py", line 3, in <module>',
        'main.py", line 2, in f',
    ]
    assert b"return 1 / 0" in call.stderr


async def test_a_workspace_keeps_its_state_through_errors(rig):
    async with rig.sandbox() as workspace:
        assert (await run(workspace, "\ufeffx = 41\r\n")).outcome == "OK"
        for code, status, words in [
            ("x +", 1, b"SyntaxError"),
            ("raise SystemExit(3)", 3, b""),
            ("exit('why')", 1, b"why"),
            ("input()", 1, b"EOFError"),
            ("x = '\0'", 1, b"null bytes"),
        ]:
            call = await run(workspace, code)
            assert (call.outcome, call.exit_code) == ("TOOL_ERROR", status)
            assert words in call.stderr
        call = await run(workspace, "import sent; print(x + sent.y)", files={"sent.py": b"y = 1"})
        assert call.stdout == b"42\n"
        assert workspace.alive
        call = await run(workspace, "import os; os._exit(4)")
        assert (call.exit_code, call.changes.state_reset) == (4, True)
        assert (await run(workspace, "import sent; print('x' in dir())")).stdout == b"False\n"


async def test_the_shell_runs_scripts_of_any_length(rig):
    async with rig.sandbox(rig.spec("run_shell")) as shell:
        call = await run(shell, {"command": "yes | head -1; [[ a ]] && echo b >&2; exit 7"})
        assert (call.outcome, call.exit_code) == ("TOOL_ERROR", 7)
        assert (call.stdout, call.stderr) == (b"y\n", b"b\n")
        call = await run(shell, {"command": f"x={'a' * 200_000}\necho ${{#x}} > /dev/stdout"})
        assert (call.result, call.stdout) == ({"exit_code": 0}, b"200000\n")
        assert (await run(shell, {"command": "kill -9 $$"})).exit_code == 137


async def test_a_handler_gets_plain_values_and_its_call(rig):
    spec = rig.tool(
        dedent("""
        import asyncio, datetime, os
        from toolcell_tool import ToolError, current_call
        print("printed while importing")
        SETTING = os.environ["SETTING"]

        async def handle(act, items, absent, *, given=7):
            await asyncio.sleep(0)
            call = current_call()
            if act == "refuse":
                raise ToolError("Ask again.", transient=True)
            if act == "crash":
                raise KeyError("k")
            if act == "odd":
                return {"a": object()}
            if act == "huge":
                return {"a": "x" * 2**23}
            return {
                "data": items[0]["data"].encode(), "n": items[0]["n"] + 1, "absent": absent,
                "given": given, "day": datetime.date(2020, 1, 2), "setting": SETTING,
                "caller": call.caller, "secret": call.secrets["key"], "deadline": call.deadline,
            }
        """),
        environment=(("SETTING", "€"),),
    )
    async with rig.sandbox(spec) as sandbox:
        items = [{"data": "ab", "n": 2**63}]
        call = await run(
            sandbox,
            {"act": "echo", "items": items},
            context={"caller": "ada"},
            secrets={"key": "hush"},
        )
        assert call.result.pop("deadline") == pytest.approx(time.time() + 60, abs=30)
        assert call.result == {
            "data": "YWI=",
            "n": 2**63 + 1,
            "absent": None,
            "given": 7,
            "day": "2020-01-02",
            "setting": "€",
            "caller": "ada",
            "secret": "hush",
        }
        assert call.stdout == b""
        call = await run(sandbox, {"act": "refuse"})
        assert (call.outcome, call.error, call.transient) == ("TOOL_ERROR", "Ask again.", True)
        call = await run(sandbox, {"act": "crash"})
        assert (call.outcome, call.error, call.transient) == ("TOOL_ERROR", "KeyError: 'k'", False)
        assert b"tool.py" in call.stderr
        assert (await run(sandbox, {"act": "odd"})).outcome == "INVALID_RESULT"
        call = await run(sandbox, {"act": "huge"})
        assert (call.outcome, call.limit) == ("OUTPUT_LIMIT", "result")


async def test_a_command_reads_and_writes_json(rig):
    script = dedent("""\
        #!/bin/sh
        line=$(cat)
        case "$line" in *fail*) echo partial; echo why >&2; exit 5;; esac
        sleep 30 &
        printf '{"got": %s, "by": "%s", "key": "%s"}' "$line" $TOOLCELL_CALLER $TOOLCELL_SECRET_KEY
        """)
    spec = rig.tool(files={"bin/run.sh": script}, command=("./bin/run.sh",))
    async with rig.sandbox(spec) as sandbox:
        arguments = {"text": "x" * 100_000}
        call = await run(sandbox, arguments, context={"caller": "ada"}, secrets={"key": "hush"})
        assert (call.result, call.stdout) == ({"got": arguments, "by": "ada", "key": "hush"}, b"")
        call = await run(sandbox, {"fail": True})
        assert (call.outcome, call.exit_code) == ("TOOL_ERROR", 5)
        assert (call.stdout, call.stderr) == (b"partial\n", b"why\n")


async def test_a_failed_command_can_say_why_and_whether_to_try_again(rig):
    script = "import json, sys\nact = json.load(sys.stdin)\nprint(act['say'])\nexit(act['status'])"
    spec = rig.tool(script, command=("python3", "tool.py"))
    async with rig.sandbox(spec) as sandbox:
        for say, error, transient in [
            ('{\n"error": "No order 17."\n}', "No order 17.", False),
            ('working\r\n{"error": "Busy é.", "transient": true}\r\n', "Busy é.", True),
            ('{"error": "Busy.", "transient": "false"}', "Busy.", False),
            ('{"error": 17}', "The tool exited with status 3.", False),
            ("No order 17.", "The tool exited with status 3.", False),
        ]:
            call = await run(sandbox, {"say": say, "status": 3})
            assert (call.outcome, call.exit_code) == ("TOOL_ERROR", 3)
            assert (call.error, call.transient) == (error, transient)
        call = await run(sandbox, {"say": '{"error": "a field"}', "status": 0})
        assert (call.outcome, call.result) == ("OK", {"error": "a field"})


async def test_a_tool_that_cannot_load_says_why(rig):
    with pytest.raises(BrokenTool, match=r"(?s)No module named 'absent'.*tool\.py\", line 2"):
        await rig.call(rig.tool("\nimport absent"))
    with pytest.raises(BrokenTool, match="'absent' is not an executable file"):
        await rig.call(rig.tool(command=("absent",)))


async def test_output_arrives_while_the_tool_runs(rig):
    seen = asyncio.get_running_loop().create_future()
    call = await rig.python(
        "import time\nprint('early', end='')\ntime.sleep(60)",
        watch=lambda data: seen.set_result("Seen enough."),
        cancelled=seen,
    )
    assert (call.outcome, call.error, call.stdout) == ("CANCELLED", "Seen enough.", b"early")
