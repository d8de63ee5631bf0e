"""Files in and out of the work folder. Runs on every engine."""

import hashlib
import random

import pytest

from tests.sandbox.rig import run

pytestmark = pytest.mark.asyncio(loop_scope="module")


def digests(files):
    return {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}


async def test_files_of_every_size_arrive_and_return_whole(rig):
    sizes = {"empty": 0, "a/b/20 KB é": 20_000, "odd": 4 * 2**20 + 1, "large": 50 * 2**20}
    sent = {path: random.Random(size).randbytes(size) for path, size in sizes.items()}
    code = f"import os\nfor path in {list(sent)}: os.renames(path, 'out/' + path)"
    call = await rig.python(code, files=sent)
    assert call.outcome == "OK", call.error
    assert digests(call.files) == digests({f"out/{path}": data for path, data in sent.items()})


async def test_a_workspace_returns_only_what_each_call_made_or_changed(rig):
    async with rig.sandbox() as workspace:
        call = await run(workspace, "log = open('log', 'w'); log.write('1')", files={"in": b"a"})
        assert call.files == {"log": b"1"}
        assert (await run(workspace, "open('in').read()")).files == {}
        for text in "bcdef":  # Same size, and often the same tick of the clock.
            call = await run(workspace, f"open('in', 'w').write('{text}')", files={"in": b"a"})
            assert call.files == {"in": text.encode()}
        call = await run(workspace, "import shutil; shutil.rmtree('/tmp/work')")
        assert (call.outcome, call.files) == ("OK", {})
        assert (await run(workspace, "open('new', 'w').write('2')")).files == {"new": b"2"}


async def test_a_change_through_a_memory_map_is_returned(rig):
    mapping = "import mmap; file = open('in', 'r+b'); held = mmap.mmap(file.fileno(), 0); held[0]\n"
    async with rig.sandbox() as workspace:
        call = await run(workspace, mapping + "held[:] = b'b'", files={"in": b"a", "other": b"a"})
        assert call.files == {"in": b"b"}
        assert (await run(workspace, "held[0]; open('other').read()")).files == {}
        assert (await run(workspace, "held[:] = b'c'")).files == {"in": b"c"}


async def test_only_regular_files_under_the_work_folder_come_back(rig):
    async with rig.sandbox(rig.spec("run_shell")) as shell:
        script = """
            echo outside > /tmp/outside; ln -s /tmp/outside link; ln -s /etc folder; mkfifo pipe
            mkdir locked; echo inside > locked/file; chmod 0 locked/file locked
        """
        call = await rig.shell(script)
        assert (call.outcome, call.files) == ("OK", {"locked/file": b"inside\n"})
        assert call.changes.links == {"link": "/tmp/outside", "folder": "/etc"}
        call = await run(shell, {"command": script})  # A workspace's modes are left as they are.
        assert (call.outcome, call.files, len(call.changes.links)) == ("OK", {}, 2)
        files = {"link": b"new", "pipe": b"er"}
        call = await run(shell, {"command": "cat link pipe /tmp/outside"}, files=files)
        assert call.stdout == b"neweroutside\n"
        call = await run(shell, {"command": "cd /tmp; mv work old; ln -s /proc/self work"})
        assert (call.outcome, call.files) == ("OK", {})


async def test_returned_files_are_bounded_in_count_and_size(rig):
    many = "for n in range({}): open(f'{{n}}', 'w').close()"
    twin = await rig.python(many.format(1000))
    assert (twin.outcome, len(twin.files)) == ("OK", 1000)
    call = await rig.python(many.format(1001))
    assert (call.outcome, call.limit, len(call.files)) == ("OUTPUT_LIMIT", "files", 1000)
    sized = "open('small', 'w').write('s'); open('big', 'w').truncate({})"
    twin = await rig.python(sized.format(2**20 - 1), max_file_bytes=2**20)
    assert (twin.outcome, sorted(twin.files)) == ("OK", ["big", "small"])
    call = await rig.python(sized.format(2**21), max_file_bytes=2**20)
    assert (call.outcome, call.limit, call.files) == ("OUTPUT_LIMIT", "files", {"small": b"s"})


async def test_a_file_whose_name_cannot_be_carried_is_reported(rig):
    call = await rig.python("for name in b'a\\n', b'b\\xff', b'c': open(name, 'w').close()")
    assert (call.outcome, call.files) == ("TOOL_ERROR", {"c": b""})
    assert "'a\\n' is not a file path" in call.error
