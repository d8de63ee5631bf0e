"""What a workspace survives, and what goes on in it between calls. Runs on every engine."""

import asyncio
import io
import random
import re
import tarfile

import pytest
import pytest_asyncio

from tests.sandbox.rig import run
from toolcell_runtime.sandbox import TransferFailed

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def workspace(rig):
    """Shared by the tests that need no particular limit."""
    async with rig.sandbox() as opened:
        yield opened


@pytest.fixture
def shell(rig, workspace):
    async def command(text, inside=workspace, **options):
        return await run(inside, {"command": text}, spec=rig.spec("run_shell"), **options)

    return command


async def test_a_timeout_interrupts_the_code_and_kills_only_what_it_started(workspace):
    await run(workspace, "import subprocess as s; x = 1; old = s.Popen(['sleep', '60'])")
    code = "new = s.Popen(['sleep', '60']); open('partial', 'w').close()\nwhile True: pass"
    late = await run(workspace, code, time_seconds=3)
    assert (late.outcome, late.changes.state_reset, late.files) == (
        "TIMEOUT",
        False,
        {"partial": b""},
    )
    after = await run(workspace, "print(x, old.poll(), new.wait()); old.kill()")
    assert after.stdout == b"1 None -9\n"


async def test_code_that_ignores_the_interrupt_loses_its_variables_and_no_file(workspace):
    code = "x = 1; open('n', 'w').write('kept'); import signal; signal.signal(2, signal.SIG_IGN)"
    await run(workspace, code)
    late = await run(workspace, "while True: pass", time_seconds=0.2)
    assert (late.outcome, late.changes.state_reset) == ("TIMEOUT", True)
    after = await run(workspace, "print('x' in dir(), open('n').read())")
    assert (after.stdout, after.changes.state_reset) == (b"False kept\n", False)


async def test_each_call_has_its_own_cpu_time(rig, workspace):
    spec = rig.spec(limits={"cpu_seconds": 1})
    call = await run(workspace, "x = 5\nwhile True: pass", spec=spec)
    assert (call.outcome, call.limit) == ("TIMEOUT", "cpu_seconds")
    assert (await run(workspace, "import time; time.sleep(1.1); x", spec=spec)).outcome == "OK"


async def test_cpu_time_is_reported_during_calls_and_between_them(rig):
    burn = "from time import process_time as t\nend = t() + 0.5\nwhile t() < end: pass"
    async with rig.sandbox() as workspace:
        reports = []
        workspace.on_cpu_used = reports.append
        call = await run(workspace, burn)
        assert 0 < sum(reports) <= (call.usage.cpu_seconds + 0.1) * 1e6
        await run(workspace, "import os\nif not os.fork():\n  while True: pass")
        reports.clear()
        async with asyncio.timeout(60):
            while sum(reports) < 200_000:
                await asyncio.sleep(0.05)


async def test_a_cancelled_call_leaves_its_files_for_the_next(workspace):
    cancelled = asyncio.get_running_loop().create_future()
    code = "y = 2; open('c', 'w').close(); print(end='.')\nwhile True: pass"

    def cancel(_):
        return cancelled.done() or cancelled.set_result("Enough.")

    assert (await run(workspace, code, cancelled=cancelled, watch=cancel)).outcome == "CANCELLED"
    after = await run(workspace, "print(y)")
    assert (after.stdout, after.files) == (b"2\n", {"c": b""})


@pytest.mark.parametrize("code", ["b'x' * 2**30", "a = []\nwhile True: a.append(b'x' * 10**5)"])
async def test_running_out_of_memory_keeps_the_files(workspace, code):
    await run(workspace, "x = 1; open('m', 'w').write('kept')")
    call = await run(workspace, code)
    assert (call.outcome, call.changes.state_reset) == ("OUT_OF_MEMORY", True)
    assert (await run(workspace, "print('x' in dir(), open('m').read())")).stdout == b"False kept\n"


async def test_an_interpreter_that_was_killed_between_calls_is_reported(workspace, shell):
    pid = (await run(workspace, "import os; print(os.getpid())")).stdout.decode().strip()
    kill = await shell(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.02; done")
    assert (kill.outcome, kill.changes.state_reset) == ("OK", False)
    call = await run(workspace, "1")
    assert (call.outcome, call.changes.state_reset) == ("OK", True)


async def test_long_output_keeps_both_ends_and_all_of_it_is_in_a_file(workspace, shell):
    call = await run(workspace, "print('first' + 'x' * 5_000_000 + 'last')")
    assert (call.outcome, call.stdout[:5], call.stdout[-5:]) == ("OK", b"first", b"last\n")
    assert 4_000_000 < len(call.stdout) <= 4 * 2**20
    [path] = re.findall(r"All of it is in (\S+)\.$", call.changes.notes[0])
    assert (await shell(f"wc -c < {path}")).stdout == b"5000010\n"


async def test_every_byte_of_output_is_either_shown_or_counted(workspace):
    generator = random.Random(1)
    for _ in range(25):
        limit = generator.choice([1, 1000, 100_000])
        out, err = (generator.choice([0, 1, limit // 2, limit, 3 * limit]) for _ in range(2))
        code = f"import os; os.write(1, b'@' * {out}); os.write(2, b'@' * {err});"
        call = await run(workspace, code, output_bytes=limit)
        assert call.outcome == "OK"
        assert bool(call.changes.notes) == (out + err > limit)
        for text, size in ((call.stdout, out), (call.stderr, err)):
            left_out = re.search(rb"\[([\d,]+) bytes were left out", text)
            assert text.count(b"@") + int(left_out[1].replace(b",", b"") if left_out else 0) == size


async def test_cd_and_export_last_however_the_command_ends(shell):
    await shell("mkdir src; cd src; export A='1\n2' B=2; unset LANG; set -x; exit 3")
    call = await shell('pwd; echo "$A|$B|$LANG"; touch made; unset B')
    assert (call.stdout, call.stderr) == (b"/tmp/work/src\n1\n2|2|\n", b"")
    assert list(call.files) == ["src/made"]
    assert (await shell("(cd /); kill -TERM $$")).exit_code == 143
    assert (await shell('rm -r "$PWD"; echo "$B"')).changes.removed_paths == ["src/made"]
    call = await shell("pwd")
    assert (call.stdout, b"No such file" in call.stderr) == (b"/tmp/work\n", True)
    assert (await shell("pwd")).stderr == b""


async def test_a_background_process_outlives_calls_and_prints_in_none(shell):
    await shell("while sleep 0.02; do echo tick; done & echo $! > /tmp/pid")
    late = await shell("sleep 61 & setsid sleep 61 & sleep 61", time_seconds=0.5)
    assert (late.outcome, late.stdout) == ("TIMEOUT", b"")
    others = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -c 'sleep 6[1]'"
    log = "/tmp/output/background.log"
    # A killed process is listed until it gets a core to exit on. A live one outlasts this wait.
    wait = f"until [ $({others}) = 0 -a -s {log} ]; do sleep 0.05; done"
    call = await shell(f"{wait}; {others}; head -1 {log}; kill $(cat /tmp/pid)", time_seconds=30)
    assert (call.outcome, call.stdout) == ("OK", b"0\ntick\n")


async def test_commands_run_side_by_side(shell):
    meet = "touch /tmp/at{}; until [ $(echo /tmp/at? | wc -w) = 6 ]; do sleep 0.05; done; echo {}"
    calls = await asyncio.gather(*(shell(meet.format(n, n)) for n in range(6)))
    assert [call.stdout for call in calls] == [b"%d\n" % n for n in range(6)]


async def test_a_command_of_two_megabytes_runs(shell):
    assert (await shell(f"printf %s {'x' * 2**21} | wc -c")).stdout == b"2097152\n"


async def test_what_is_too_large_to_return_stays_and_is_named(workspace):
    call = await run(workspace, "open('big', 'w').truncate(2**21)", max_file_bytes=2**20)
    assert (call.outcome, call.files) == ("OK", {})
    assert "still in the workspace: 'big'" in call.changes.notes[0]
    assert (await run(workspace, "import os; os.remove('big')")).changes.notes == []


async def test_modes_links_and_removals_are_reported_once(shell):
    call = await shell("echo true > b.sh; ln -s b.sh latest; mkdir d; touch d/e")
    assert (call.executable, call.changes.links) == (set(), {"latest": "b.sh"})
    call = await shell("chmod +x b.sh; chmod 0 d")
    assert (call.executable, call.changes.links, call.changes.removed_paths) == ({"b.sh"}, {}, [])
    call = await shell("chmod 755 d; rm -r d latest")
    assert (call.files, call.changes.removed_paths) == ({}, ["d/e", "latest"])


async def test_leftover_processes_cannot_lock_the_shell_out(rig, shell):
    async with rig.sandbox(rig.spec(limits={"processes": 16})) as small:
        fill = "import subprocess as s\nwhile True: s.Popen(['sleep', '60'])"
        assert (await run(small, fill)).limit == "processes"
        call = await shell("echo $(echo free)", small)
        assert (call.stdout, "were killed" in call.changes.notes[0]) == (b"free\n", True)
        bomb = "f() { f | f & }; f 2>/dev/null; read -t 60 <> <(:); while :; do :; done"
        assert (await shell(bomb, small, time_seconds=1)).outcome == "TIMEOUT"
        assert (await run(small, "print(1)")).stdout == b"1\n"


async def test_an_exported_folder_comes_back_whole_in_another_workspace(rig, shell):
    make = """mkdir -p empty "a b/é" locked; head -c 3000000 /dev/urandom > big; ln big hard
        ln -s /etc/passwd link; echo x > run; chmod 750 run; touch locked/f
        chmod 0 locked/f locked"""
    show = (
        "chmod u+rx locked; stat -c '%N %a %h %Y' big hard run empty */?; readlink link; cksum big"
    )
    async with rig.sandbox() as first, rig.sandbox() as second:
        await shell(make, first)
        await second.import_files(first.export_files())
        before, after = await shell(show, first), await shell(show, second)
        assert (after.outcome, after.stdout) == ("OK", before.stdout)
        assert "big" not in after.files
        archive = b"".join([chunk async for chunk in first.export_files()])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            assert tar.getmember("link").linkname == "/etc/passwd"

        async def damaged():
            yield archive[:100_000]

        with pytest.raises(TransferFailed):
            await second.import_files(damaged())
        assert (await shell("true", second)).outcome == "OK"
