"""The parts of the jail that Toolcell sets on a Docker host: on runc, gVisor and forks."""

import dataclasses
import json
import os
import socket
from textwrap import dedent

import pytest

from tests.sandbox.conftest import CONTAINER_RUNTIMES
from tests.sandbox.rig import built_in, run, until
from toolcell_runtime.images.docker_host import connect
from toolcell_runtime.sandbox import BrokenTool

pytestmark = pytest.mark.asyncio(loop_scope="module")
# These inspect a sandbox's own container. test_fork_engine.py has what stands in for them.
in_containers = pytest.mark.parametrize("rig", CONTAINER_RUNTIMES, indirect=True)

# Numbers on x86-64 and arm64.
REFUSED = {
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "add_key": (248, 217),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    "mount": (165, 40),
    "unshare": (272, 97),
    "setns": (308, 268),
}
ALLOWED = {"getcwd": (79, 17), "fstat": (5, 80)}
CLONE, SOCKET = (56, 220), (41, 198)


@pytest.fixture
def client(rig, request):
    with (
        request.getfixturevalue("engine").client() if rig.kind == "gvisor" else connect() as client
    ):
        yield client


async def test_the_seccomp_allowlist_refuses_what_a_tool_never_needs(rig, client):
    """Each call has arguments that make no sense, so one that gets through fails another way."""
    column = ["x86_64", "aarch64"].index(client.info()["Architecture"])
    calls = {name: [numbers[column], *[-1] * 5] for name, numbers in (REFUSED | ALLOWED).items()}
    # CLONE_SIGHAND without CLONE_VM is invalid, with or without CLONE_NEWUSER.
    calls["clone"] = [CLONE[column], 0x800]
    calls["user namespace"] = [CLONE[column], 0x10000800]
    families = {"inet": 2, "packet": 17, "crypto": 38, "vsock": 40}
    calls |= {name: [SOCKET[column], family, 0x101, 0] for name, family in families.items()}
    calls["sctp"] = [SOCKET[column], 2, 0x101, 132]
    call = await rig.python(
        dedent(f"""
        import ctypes, errno, json
        libc, errors = ctypes.CDLL(None, use_errno=True), {{}}
        for name, arguments in {calls}.items():
            assert libc.syscall(*map(ctypes.c_long, arguments)) == -1, name
            errors[name] = errno.errorcode[ctypes.get_errno()]
        print(json.dumps(errors))
        """)
    )
    assert call.outcome == "OK", call.stderr
    passed = {n for n, error in json.loads(call.stdout).items() if error not in ("ENOSYS", "EPERM")}
    assert passed == {*ALLOWED, "clone", "inet"}


@in_containers
async def test_nothing_runs_in_a_container_once_its_call_is_answered(rig, client):
    code = "import subprocess; subprocess.Popen('setsid sleep 60', shell=True); print('started')"
    async with rig.sandbox(keep=False) as sandbox:

        def processes():
            command = ["/bin/sh", "-c", "/bin/cat /proc/[0-9]*/stat"]
            listing = client.exec_start(client.exec_create(sandbox.id, command)).decode()
            names = [line.split()[1] for line in listing.splitlines() if " (" in line]
            return [name for name in names if name not in ("(sh)", "(cat)")]

        assert processes().count("(python3)") == 2
        assert (await run(sandbox, code, secrets={"key": "hush-hush"})).stdout == b"started\n"
        # A killed process is listed until it gets a core to exit on. A live one outlasts this wait.
        await until(lambda: processes() == ["(python3)"], 20)
        settings = client.inspect_container(sandbox.id)
    assert "hush-hush" not in json.dumps(settings)
    assert settings["HostConfig"]["LogConfig"]["Type"] == "none"


@in_containers
async def test_an_images_own_settings_never_take_effect(rig, client):
    base = built_in("run_python")
    asked = {
        "User": "root",
        "Env": ["LD_PRELOAD=/absent.so"],
        "Volumes": {"/run//lock/": {}, "/dev/shm": {}},
        "WorkingDir": "/etc",
        "Healthcheck": {"Test": ["CMD", "true"]},
        "Entrypoint": ["false"],
        "Cmd": ["worker"],
    }
    blank = client.create_container(base.image, "true")
    image = client.commit(blank, conf=asked)["Id"]
    client.remove_container(blank)
    environment = (("LD_PRELOAD", "libm.so.6"), ("LD_LIBRARY_PATH", "/tmp"))
    program = dataclasses.replace(base, image=image, environment=environment)
    code = """
        import os
        print(os.getuid(), os.getcwd(), os.access("/run/lock", os.W_OK), os.environ["LD_PRELOAD"])
    """
    try:
        spec = dataclasses.replace(rig.spec(), program=program)
        async with rig.sandbox(spec, keep=False) as sandbox:
            call = await run(sandbox, dedent(code))
            settings = client.inspect_container(sandbox.id)
            await sandbox.container.kill()
    finally:
        client.remove_image(image, force=True)
    assert call.stdout == b"65534 /tmp/work False libm.so.6\n"
    assert not [variable for variable in settings["Config"]["Env"] if "=" in variable]
    assert sandbox.container.stream.stderr_tail == b""  # The loader would have complained.
    assert [mount for mount in settings["Mounts"] if mount["Type"] == "volume"] == []
    assert "Health" not in settings["State"]


async def test_a_granted_folder_is_read_only_and_no_way_out(rig, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "note").write_text("granted")
    (tmp_path / "private").write_text("not granted")
    (folder / "link").symlink_to(tmp_path / "private")
    spec = rig.spec(folders=(("notes", str(folder)),))
    async with rig.sandbox(spec) as sandbox:
        assert (await run(sandbox, "print(open('/data/notes/note').read())")).stdout == b"granted\n"
        assert b"Read-only" in (await run(sandbox, "open('/data/notes/new', 'w')")).stderr
        assert b"FileNotFound" in (await run(sandbox, "open('/data/notes/link')")).stderr
        twin = "import asyncio, socket; asyncio.run(asyncio.sleep(0))"
        assert (await run(sandbox, twin)).outcome == "OK"
        with socket.socket(socket.AF_UNIX) as late:
            late.bind(str(folder / "late"))
            os.chmod(folder / "late", 0o777)
            late.listen()
            for code in (
                "socket.socket(socket.AF_UNIX).connect('/data/notes/late')",
                "socket.socketpair(type=socket.SOCK_DGRAM)",
            ):
                assert b"Errno" in (await run(sandbox, code)).stderr


async def test_a_folder_that_is_unsafe_or_unreadable_is_refused(rig, tmp_path):
    for name in ("socket", "closed"):
        (tmp_path / name / "deep").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "socket/deep/s"))
    (tmp_path / "closed").chmod(0o700)
    (tmp_path / "alias").symlink_to(rig.home)
    for name, why in [
        ("socket", "holds the socket"),
        ("alias", "Toolcell's own"),
        ("absent", "no such folder"),
        ("closed", "not readable by the sandbox's user"),
    ]:
        with pytest.raises(BrokenTool, match=why):
            await rig.call(rig.spec(folders=(("data", str(tmp_path / name)),)))
