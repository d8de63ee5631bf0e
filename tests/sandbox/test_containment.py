"""What a tool cannot do, each beside what it can. Runs on every engine."""

import asyncio
import json
import socket
from textwrap import dedent

import pytest

from tests.sandbox.rig import Workspace, run, until
from toolcell_images.guest import frames

pytestmark = pytest.mark.asyncio(loop_scope="module")

ATTEMPT = """
import errno, json, os, socket
def attempt(action):
    try:
        action()
        return "allowed"
    except OSError as error:
        return errno.errorcode[error.errno]
"""
# Lists the state of each process but the supervisor and the one that asks.
OTHERS = """
import os
for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {"1", str(os.getpid())}:
    try:
        print(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[0])
    except OSError:
        pass
"""


async def attempts(rig, *expressions):
    listed = ", ".join(f"attempt(lambda: {expression})" for expression in expressions)
    call = await rig.python(f"{ATTEMPT}\nprint(json.dumps([{listed}]))")
    assert call.outcome == "OK", call.error + call.stderr.decode()
    return json.loads(call.stdout)


async def test_a_tool_is_not_root_and_cannot_become_it(rig):
    call = await rig.python(
        "import ctypes, os\n"
        "print(os.getuid(), os.getgid(), ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))\n"
        "print(*(line.split()[1] for line in open('/proc/self/status') if line[:3] == 'Cap'))"
    )
    uid, gid, no_new_privileges, *capabilities = (int(word, 16) for word in call.stdout.split())
    assert uid and gid and no_new_privileges
    assert set(capabilities) == {0}
    results = await attempts(rig, "os.setuid(os.getuid())", "os.setuid(0)")
    assert results == ["allowed", "EPERM"]


async def test_only_scratch_space_is_writable(rig):
    allowed = ["/tmp/a", "a", "/dev/shm/a", "/var/tmp/b"]
    denied = [
        "/a",
        "/run/lock/a",  # Anyone may write there, but for the read-only mount.
        "/opt/toolcell/guest/boot.py",
        "/dev/a",
        "/proc/sys/vm/swappiness",
    ]
    results = await attempts(rig, *(f"open({path!r}, 'a')" for path in allowed + denied))
    assert [result == "allowed" for result in results] == [True] * 4 + [False] * 5


async def test_there_is_no_network_but_the_sandboxs_own_loopback(rig):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        address = outside.getsockname()
        results = await attempts(
            rig,
            f"socket.create_connection({address})",
            f"(socket.create_server({address}), socket.create_connection({address}))",
        )
    assert results == ["ECONNREFUSED", "allowed"]
    call = await rig.python("import socket; print([name for _, name in socket.if_nameindex()])")
    assert call.stdout == b"['lo']\n"


async def test_no_call_sees_anothers_files_or_container(rig):
    code = "import os; print(os.listdir(), os.path.exists('/tmp/a')); open('/tmp/a', 'w');"
    calls = [await rig.python(code, files={"own": b""} if n else None) for n in (1, 0)]
    assert [call.stdout for call in calls] == [b"['own'] False\n", b"[] False\n"]
    assert calls[0].sandbox_id != calls[1].sandbox_id


async def test_the_supervisors_memory_is_out_of_reach(rig):
    results = await attempts(rig, "open('/proc/self/mem').close()", "open('/proc/1/mem').close()")
    assert [result == "allowed" for result in results] == [True, False]


async def test_a_tool_cannot_answer_for_its_supervisor(rig):
    end = frames.encode(frames.END, bytes(frames.SEAL_BYTES + frames.REPORT.size) + b"{}")
    code = f"import os, time; os.write(os.open('/proc/%s/fd/1', os.O_WRONLY), {end}); time.sleep(1)"
    twin = await rig.python(code % "self")
    assert (twin.outcome, twin.stdout) == ("OK", end)
    call = await rig.python(code % 1)
    assert call.outcome == "TOOL_ERROR"
    # Debian's runsc lets it open the channel, and there the missing seal gives it away.
    assert b"PermissionError" in call.stderr or (rig.kind == "gvisor" and "broke" in call.error)


async def test_a_tool_that_kills_or_stops_its_supervisor_harms_its_own_call_alone(rig):
    code = "import os, signal, time; os.kill(1, signal.{}); time.sleep(60)"
    async with rig.sandbox() as bystander:
        for name in ("SIGKILL", "SIGSTOP"):
            call = await rig.python(code.format(name), time_seconds=0.5)
            assert call.outcome in ("TIMEOUT", "TOOL_ERROR")
        assert (await run(bystander, "print(1)")).stdout == b"1\n"


async def test_garbage_written_to_every_descriptor_ends_that_call(rig):
    code = ATTEMPT + dedent("""
        import time
        for fd in map(int, os.listdir("/proc/self/fd")):
            attempt(lambda: os.write(fd, b"\\xff" * 100))
        time.sleep(60)
    """)
    call = await rig.python(code)
    assert (call.outcome, call.stdout) == ("TOOL_ERROR", b"\xff" * 100)
    assert "garbage" in call.error


async def test_no_process_of_a_call_outlives_it(rig):
    code = dedent("""
        import subprocess
        subprocess.run("trap '' TERM HUP; setsid sleep 60 & (sleep 60 &)", shell=True)
    """)
    async with rig.sandbox(keep=False) as sandbox:
        assert set((await run(sandbox, code + OTHERS)).stdout.split()) - {b"Z"}
        # Only a call can look inside, so the used sandbox is made a workspace for one.
        sandbox.alive = True
        workspace, spec = Workspace(sandbox), rig.spec(limits={"cpu_seconds": 29})
        # A killed process is listed as running until it gets a core to exit on. A live one sleeps.
        async with asyncio.timeout(30):
            while b"R" in (after := await run(workspace, OTHERS, spec=spec)).stdout:
                await asyncio.sleep(0.1)
        assert after.outcome == "OK"
        assert set(after.stdout.split()) <= {b"Z"}


async def test_a_tool_that_wakes_itself_before_its_call_is_destroyed(rig):
    source = dedent("""
        import ctypes, signal
        libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, signal.{})
        assert libc.timer_create(1, event, ctypes.byref(timer)) == 0
        assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(1, 0, 1, 0), 0) == 0
        def handle(): return dict()
    """)
    async with (
        rig.sandbox(rig.tool(source.format("SIGWINCH")), keep=False) as twin,
        rig.sandbox(rig.tool(source.format("SIGCONT")), keep=False) as waking,
    ):
        await until(lambda: not waking.alive)
        assert (await run(twin, {})).outcome == "OK"


async def test_a_fork_bomb_ends_with_its_call(rig):
    bomb = "f() { f | f & }; f 2>/dev/null; read -t 60 <> <(:); while :; do :; done"
    call = await rig.shell(bomb, limits={"processes": 16}, time_seconds=1)
    assert call.outcome == "TIMEOUT"
    assert (await rig.python("print(1)")).stdout == b"1\n"
