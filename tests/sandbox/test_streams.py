"""A workspace's streams, the fork helper's messages and tar files, fuzzed with no container."""

import asyncio
import os
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sandbox.memory_engine import memory_spec
from tests.sandbox.rig import Workspace, run
from tests.sandbox.test_frames import CUTS, PAYLOADS, REPORTS, pieces
from toolcell_images.guest import frames, layout, work_folder
from toolcell_images.guest.fork import messages
from toolcell_images.guest.workspace import archive
from toolcell_runtime.images.folder import File, pack
from toolcell_runtime.sandbox import Sandbox, TransferFailed
from toolcell_runtime.sandbox.engines.engine import ContainerExit
from toolcell_runtime.sandbox.engines.fork.helper import Helper
from toolcell_runtime.sandbox.engines.fork.preloading import Plan
from toolcell_runtime.sandbox.spec import unpack_bundle

CALL_STREAM, EXPORT_STREAM = 1, 2


def in_stream(number, kind, payload):
    return frames.encode(frames.STREAM, frames.ID.pack(number), frames.encode(kind, payload))


KINDS = st.sampled_from([*range(16, 22), *range(32, 36), *range(48, 63)])
BODIES = PAYLOADS | st.sampled_from([b"", b"\x10cut", b"\0\0\0\1"])
FRAMES = st.one_of(
    st.builds(in_stream, st.integers(1, 3), KINDS, BODIES),
    st.builds(in_stream, st.just(CALL_STREAM), st.sampled_from([16, 32, 48, 49, 50, 56]), BODIES),
    st.builds(in_stream, st.just(EXPORT_STREAM), st.sampled_from([59, 60]), BODIES),
    st.builds(frames.encode, KINDS, BODIES),
)


@given(st.lists(FRAMES, max_size=5), REPORTS, CUTS)
def test_any_frames_from_a_workspace_end_its_call_and_its_export(sent, report, cuts):
    async def fuzz():
        written = bytearray()
        sandbox = Sandbox(memory_spec(ports=(80,)))
        sandbox.container = SimpleNamespace(
            engine="docker",
            write=written.extend,
            kill=lambda: asyncio.sleep(0),
            exit_status=lambda: asyncio.sleep(0, ContainerExit(1)),
        )
        workspace = Workspace(sandbox)

        async def export():
            with suppress(TransferFailed):
                return [chunk async for chunk in workspace.export_files()]

        both = asyncio.gather(run(workspace, {}, output_bytes=30, parse=bytes), export())
        await asyncio.sleep(0)
        request, _ = (
            body for kind, body in frames.Decoder().feed(written) if kind == frames.STREAM
        )
        seal = request[frames.STREAM_HEADER.size :][: frames.SEAL_BYTES]
        ending = in_stream(CALL_STREAM, frames.END, seal + report) if report else b""
        for piece in pieces(b"".join(sent) + ending, cuts):
            sandbox.data_received(piece)
            await asyncio.sleep(0)
        sandbox.stream_ended()
        call, _ = await asyncio.wait_for(both, 10)
        await workspace.close_tunnels()
        assert len(asyncio.all_tasks()) == 1
        return call

    call = asyncio.run(fuzz())
    assert call.outcome != "UNSPECIFIED"
    assert (call.outcome == "OK") != bool(call.error)
    assert call.outcome != "OK" or report


@given(st.lists(st.tuples(st.integers(1, 3), st.binary(max_size=40))), st.binary(), CUTS)
def test_each_fork_gets_its_own_bytes_of_the_helpers_stream(sent, stderr, cuts):
    received = {number: bytearray() for number in (1, 2, 3)}

    async def fuzz():
        helper = Helper()
        helper.send = lambda *message: None
        forks = [
            helper.fork(
                Plan(b"", b"", {}), SimpleNamespace(data_received=each.extend, stream_ended=dict)
            )
            for each in received.values()
        ]
        stream = [messages.encode(messages.DATA, *each) for each in sent]
        stream += [
            messages.encode(messages.ENDED, number, messages.EXIT.pack(number, False) + stderr)
            for number in received
        ]
        for piece in pieces(b"".join(stream), cuts):
            helper.data_received(piece)
        return [(await each.exit_status()).exit_code for each in forks]

    assert asyncio.run(fuzz()) == list(received)
    for number, data in received.items():
        assert data == b"".join(part for to, part in sent if to == number)


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=60)
FILES = st.dictionaries(
    NAMES.filter(lambda name: name not in (".", "..")),
    st.builds(File, st.binary() | st.just(bytes(tarfile.BLOCKSIZE)), st.booleans()),
    max_size=4,
)


@given(FILES)
def test_a_bundle_unpacks_to_the_files_that_were_packed(files):
    unpacked = unpack_bundle(pack(files))
    assert {name: File(data, mode == 0o755) for name, mode, data in unpacked} == files


@given(FILES, CUTS)
def test_a_work_folder_comes_back_however_its_archive_is_cut(files, cuts):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, file in files.items():
            work_folder.store(f"{folder}/old/in/{name}", file.data, 0o644 + 0o111 * file.executable)
        patch.setattr(layout, "WORK", f"{folder}/old")
        patch.setattr(work_folder, "WORK", layout.WORK)
        chunks = filter(None, pieces(b"".join(archive.pack(packages=False)), cuts))
        patch.setattr(layout, "WORK", f"{folder}/new")
        archive.unpack(lambda: next(chunks, b""))
        found = Path(folder).glob("new/in/*")
        assert {p.name: File(p.read_bytes(), os.access(p, os.X_OK)) for p in found} == files
