"""What only the fork engine must show. The containment tests run on it through `rig`."""

import asyncio
import dataclasses
import json
import uuid
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
import pytest_asyncio

from tests.sandbox.rig import open_rig, run, until
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.images.docker_host import connect
from toolcell_runtime.sandbox.engines.fork import privileges

pytestmark = pytest.mark.asyncio(loop_scope="module")

# What a sandbox can see of its own jail.
SELF_PORTRAIT = """
import json, os, resource, socket
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
wanted = "Uid Gid CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp SigBlk SigIgn Umask"
mounts = {words[1]: set(words[3].split(",")) for words in map(str.split, open("/proc/mounts"))}
print(json.dumps({
    "status": {key: status[key].split() for key in wanted.split()},
    "groups": sorted(set(os.getgroups()) - {os.getgid()}),
    "rlimits": [resource.getrlimit(number) for number in range(16)],
    "mounts": {
        path: sorted(options & {"ro", "rw", "noexec"})
        for path, options in mounts.items()
        if not path.startswith(("/sys/fs/cgroup", "/dev/mqueue", "/proc/"))
    },
    "hidden in /proc": sorted(path for path in mounts if path.startswith("/proc/")),
    "sizes": [os.statvfs(path).f_blocks for path in ("/tmp", "/dev/shm")],
    "host": socket.gethostname(),
    "localhost": socket.gethostbyname("localhost"),
    "environment": dict(os.environ),
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    "processes": len([name for name in os.listdir("/proc") if name.isdigit()]),
    "oom": open("/proc/1/oom_score_adj").read(),
}))
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def forks(tmp_path_factory):
    async with open_rig(tmp_path_factory.mktemp("home"), "fork", engine="fork", warm=0) as rig:
        yield rig


def containers(rig):
    with connect() as client:
        found = client.containers(all=True, filters={"label": f"toolcell.store={rig.store_id}"})
        return [client.inspect_container(each) for each in found]


def helper_process(sandbox):
    with connect() as client:
        return psutil.Process(client.inspect_container(sandbox.id[:12])["State"]["Pid"])


def cgroups_of(sandbox):
    helper, number = sandbox.id.split("-")
    patterns = (f"{'*/' * depth}*{helper}*/{number}" for depth in (1, 2))
    return [path for pattern in patterns for path in Path("/sys/fs/cgroup").glob(pattern)]


def processes_of(sandbox):
    members = (cgroups_of(sandbox)[0] / "cgroup.procs").read_text()
    return [psutil.Process(int(pid)) for pid in members.split()]


async def test_a_fork_is_in_the_same_jail_as_a_container(forks, tmp_path):
    async with open_rig(tmp_path, warm=0) as docker:
        calls = [await rig.python(SELF_PORTRAIT) for rig in (forks, docker)]
    assert [call.usage.engine for call in calls] == ["fork", "docker"]
    assert json.loads(calls[0].stdout) == json.loads(calls[1].stdout)


async def test_a_sandbox_shares_nothing_writable_with_a_sibling(forks):
    leave = dedent("""
        import os, pty, socket
        for path in ("/tmp/mark", "/dev/shm/mark"):
            open(path, "w").close()
        kept = pty.openpty(), socket.create_server(("127.0.0.1", 8000))
        abstract = socket.create_server("\\0mark", family=socket.AF_UNIX)
    """)
    look = dedent("""
        import os, socket
        print(
            *map(os.path.exists, ("/tmp/mark", "/dev/shm/mark", "/dev/pts/0")),
            not socket.socket().connect_ex(("127.0.0.1", 8000)),
            not socket.socket(socket.AF_UNIX).connect_ex("\\0mark"),
        )
        kinds = "pid net mnt ipc uts cgroup".split()
        print(*(os.readlink(f"/proc/self/ns/{kind}") for kind in kinds))
        assert not os.access("/dev/mqueue", os.W_OK) and os.getsid(0) == 1
    """)
    async with forks.sandbox() as first:
        assert (await run(first, leave)).outcome == "OK"
        own, sibling = await run(first, look), await forks.python(look)
    assert (own.outcome, sibling.outcome) == ("OK", "OK")
    own, sibling = own.stdout.split(), sibling.stdout.split()
    assert (own[:5], sibling[:5]) == ([b"True"] * 5, [b"False"] * 5)
    assert len(set(own[5:] + sibling[5:])) == 12


async def test_a_sandbox_sees_its_own_cgroup_alone_and_cannot_change_it(forks):
    code = dedent("""
        import os
        for folder, _, files in os.walk("/sys/fs/cgroup"):
            if "cgroup.procs" in files:
                assert os.statvfs(folder).f_flag & os.ST_RDONLY
                assert sorted(open(f"{folder}/cgroup.procs").read().split()) == ["1", "2"]
            if "pids.max" in files:
                print(open(f"{folder}/pids.max").read(), end="")
    """)
    async with forks.sandbox(keep=False):
        call = await forks.python(code, limits={"processes": 20})
    assert (call.outcome, call.stdout) == ("OK", b"21\n")


async def test_no_byte_of_an_earlier_call_is_in_a_later_sandbox(forks):
    # The marker is searched for by its halves, so that this code does not itself hold it.
    search = dedent("""
        import re
        pattern, found = re.compile(b"%s(?=%s)"), 0
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            for span, mode, *_ in map(str.split, open("/proc/self/maps").readlines()):
                if mode.startswith("rw"):
                    start, end = (int(number, 16) for number in span.split("-"))
                    memory.seek(start)
                    found += bool(pattern.search(memory.read(end - start)))
        print(bool(found))
    """)
    marker = uuid.uuid4().hex
    search %= marker[:16], marker[16:]
    author = forks.tool(f"def handle(code):\n    exec(code, {{}})\n    return {{}}\n'{marker}'")
    clean = forks.tool("def handle(code):\n    exec(code, {})\n    return {}", name="clean")
    given = {"secrets": {"key": marker}, "files": {marker: marker.encode()}}
    for earlier, later in [(forks.spec(), forks.spec()), (author, clean)]:
        twin = await forks.call(earlier, {"code": f"print('{marker}')\n{search}"}, **given)
        assert twin.stdout.split() == [marker.encode(), b"True"]
        assert (await forks.call(later, {"code": search})).stdout == b"False\n"


async def test_each_sandbox_has_its_own_random_state(forks):
    # Marked as built in, so that the template imports it and uses both generators.
    source = dedent("""
        import os, random, ssl
        imported_by = os.getuid(), random.random(), ssl.RAND_bytes(8)
        def handle():
            return [imported_by[0], random.random(), ssl.RAND_bytes(8).hex()]
    """)
    spec = dataclasses.replace(forks.tool(source), built_in=True)
    users, *draws = zip(*[(await forks.call(spec)).result for _ in range(3)], strict=True)
    assert set(users) == {0}
    assert [len(set(each)) for each in draws] == [3, 3]


async def test_an_authors_code_is_loaded_inside_the_jail(forks):
    source = "import os, json\nuser = os.getuid()\ndef handle():\n    return [user, json.__file__]"
    plain = await forks.call(forks.tool(source))
    assert (plain.usage.engine, plain.result[0]) == ("fork", 65534)
    assert plain.result[1].endswith("json/__init__.py")
    shadowing = await forks.call(forks.tool(source, name="other", files={"json.py": ""}))
    assert shadowing.result == [65534, "/tmp/.toolcell/tool/json.py"]


async def test_an_authors_image_gets_a_container(forks):
    source = "def handle():\n    return {}"
    call = await forks.call(forks.tool(source, name="own", program={"base_image": "another"}))
    assert (call.outcome, call.usage.engine, len(call.sandbox_id)) == ("OK", "docker", 64)


@pytest.mark.root
async def test_only_templates_are_privileged_and_they_hold_no_channel(forks):
    async with forks.sandbox(keep=False) as sandbox:
        first = helper_process(sandbox)
        assert {Path(f"/proc/{first.pid}/fd/{fd}").readlink().name for fd in (0, 1)} == {"null"}
        held = {}
        for process in [first, *first.children(recursive=True)]:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            (permitted,) = (int(line.split()[1], 16) for line in lines if line[:6] == "CapPrm")
            held.setdefault(process.uids().real, set()).add(permitted.bit_count())
        (helper,) = (each for each in containers(forks) if each["Id"][:12] == sandbox.id[:12])
    assert held == {0: {len(privileges.CAPABILITIES)}, 65533: {0}, 65534: {0}}
    assert (helper["HostConfig"]["Privileged"], helper["Mounts"]) == (False, [])


@pytest.mark.root
async def test_a_sandbox_that_reads_nothing_holds_up_no_other(forks):
    async with forks.sandbox(keep=False) as stuck:
        for process in processes_of(stuck):
            process.suspend()
        stuck.container.write(bytes(20 * MIB))
        data = bytes(range(256)) * 20_000
        call = await forks.shell("cp in out", files={"in": data})
        assert call.files == {"out": data}
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stuck.container.drain(), 0.1)


async def test_a_call_leaves_only_its_supervisor_and_a_removal_leaves_nothing(forks):
    code = "import subprocess; subprocess.Popen('setsid sleep 60', shell=True)"
    async with forks.sandbox(keep=False) as sandbox:
        cgroups, before = cgroups_of(sandbox), processes_of(sandbox)
        assert len(before) == 2
        assert (await run(sandbox, code)).outcome == "OK"
        await until(lambda: len((cgroups[0] / "cgroup.procs").read_text().split()) == 1, 20)
        await sandbox.container.remove()
        assert not any(each.is_running() for each in before)
        assert not any(each.exists() for each in cgroups)


@pytest.mark.root
@pytest.mark.parametrize("victim", ["first template", "carrier", "tool's template", "stream"])
async def test_sandboxes_end_with_their_helper_and_the_next_call_gets_another(tmp_path, victim):
    async with (
        open_rig(tmp_path, "fork", engine="fork", warm=0) as rig,
        rig.sandbox(keep=False) as sandbox,
    ):
        first, cgroups = helper_process(sandbox), cgroups_of(sandbox)
        family = first.children(recursive=True)
        by_user = {child.uids().real: child for child in first.children()}
        end = {
            "first template": first.kill,
            "carrier": by_user[65533].kill,
            "tool's template": by_user[0].kill,
            # As when the runtime is killed.
            "stream": sandbox.container._helper._container.stream.close,
        }[victim]
        call = await run(
            sandbox, "import time; print(end='.'); time.sleep(60)", watch=lambda _: end()
        )
        assert call.outcome == "UNKNOWN"
        assert cgroups and not any(each.parent.exists() for each in cgroups)
        assert not any(each.is_running() for each in [first, *family])
        assert containers(rig) == []
        assert (await rig.python("print(1)")).stdout == b"1\n"
    assert containers(rig) == []


async def test_a_replaced_folder_is_seen_by_the_next_sandbox(forks, tmp_path):
    spec = forks.spec(folders=(("notes", str(tmp_path / "data")),))
    for name in ("old", "new"):
        (tmp_path / "data" / name).mkdir(parents=True)
        call = await forks.call(spec, {"code": "import os; print(*os.listdir('/data/notes'))"})
        assert call.stdout.split() == [name.encode()]
        (tmp_path / "data").rename(tmp_path / name)
    assert (await forks.python("import os; assert not os.path.exists('/data')")).outcome == "OK"


async def test_unused_templates_and_helpers_end(tmp_path, monkeypatch):
    monkeypatch.setattr("toolcell_runtime.sandbox.engines.fork.engine._IDLE_SECONDS", 0.2)
    async with open_rig(tmp_path, "fork", engine="fork", warm=0) as rig:
        async with rig.sandbox(keep=False) as sandbox:
            first = helper_process(sandbox)
            assert (await rig.shell("true")).outcome == "OK"
            await until(lambda: len(first.children()) == 2)  # The carrier, and run_python's.
            assert (await run(sandbox, "print(1)")).stdout == b"1\n"
        await until(lambda: not first.is_running())
        assert (await rig.shell("true")).outcome == "OK"


async def test_it_refuses_to_start_where_it_cannot_close_a_jail(tmp_path, monkeypatch):
    lacking = tuple(name for name in privileges.CAPABILITIES if name != "NET_ADMIN")
    monkeypatch.setattr(privileges, "CAPABILITIES", lacking)
    async with open_rig(tmp_path, "fork", engine="fork", warm=0) as rig:
        rig.pool.serve([rig.spec()])
        with pytest.raises(SetupError, match=r"cannot confine a sandbox here: .Errno"):
            await rig.pool.check_engine()
        assert containers(rig) == []
