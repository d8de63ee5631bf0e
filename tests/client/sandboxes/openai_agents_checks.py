"""A session's life, through the SDK's own interfaces."""

import io
import json
from pathlib import Path

import pytest
from agents.sandbox import LocalSnapshotSpec, Manifest, errors
from agents.sandbox.entries import File
from agents.sandbox.manifest import Environment

import toolcell
from toolcell.integrations.openai_agents_sandbox import ToolcellSandboxClient

MANIFEST = Manifest(
    entries={"in/a.txt": File(content=b"a"), "scratch": File(content=b"s", ephemeral=True)},
    environment=Environment(value={"GREETING": "hello"}),
)


@pytest.fixture
def client():
    with toolcell.Client() as client:
        yield ToolcellSandboxClient(client)


@pytest.fixture
async def session(client):
    async with await client.create(manifest=MANIFEST) as session:
        yield session
    await client.delete(session)
    assert not await session.running()


def stored(client, session):
    payload = json.dumps(client.serialize_session_state(session.state))
    return client.deserialize_session_state(json.loads(payload))


async def test_commands_and_files_share_the_manifest_s_folder(session):
    await session.write(Path("new/b.bin"), io.BytesIO(b"\xff"))
    done = await session.exec("cat in/a.txt new/b.bin >c; echo $GREETING $PWD; echo e >&2; exit 3")
    assert (done.exit_code, done.stdout, done.stderr) == (3, b"hello /tmp/work\n", b"e\n")
    assert (await session.read(Path("c"))).read() == b"a\xff"
    assert [Path(entry.path).name for entry in await session.ls("in")] == ["a.txt"]


async def test_failures_are_the_sdk_s_errors(session):
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("missing"))
    await session.exec("ln -s /etc/passwd outside")
    with pytest.raises(errors.InvalidManifestPathError):
        await session.read(Path("outside"))
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("sleep 99", timeout=0.5)
    with pytest.raises(errors.ExecTransportError, match="forbidden"):
        await session.exec("echo FORBIDDEN")
    with pytest.raises(ValueError, match="root"):
        await session.exec("id", user="root")
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.hydrate_workspace(io.BytesIO(b"not an archive"))


async def test_a_resumed_session_attaches_to_its_workspace(client, session):
    await session.exec("echo changed >in/a.txt; echo kept >/tmp/outside")
    async with await client.resume(stored(client, session)) as again:
        assert (await again.exec("cat in/a.txt /tmp/outside")).stdout == b"changed\nkept\n"


@pytest.mark.parametrize("root", ["/workspace", "/tmp/work/project"])
async def test_a_deleted_session_comes_back_from_its_snapshot(client, tmp_path, root):
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    manifest = MANIFEST.model_copy(update={"root": root})
    async with await client.create(manifest=manifest, snapshot=snapshot) as first:
        await first.exec("seq 2000000 >big; ln big same; ln -s /bin/sh sh; echo lost >scratch")
    await client.delete(first)
    async with await client.resume(stored(client, first)) as second:
        done = await second.exec("./sh -c 'cat in/a.txt scratch; tail -n1 same'")
    await client.delete(second)
    assert done.stdout == b"as2000000\n"


async def test_a_root_that_would_not_be_saved_is_refused(client):
    with pytest.raises(ValueError, match="/tmp/work"):
        await client.create(manifest=Manifest(root="/tmp/workshop"))
