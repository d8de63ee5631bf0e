"""The codec and the runtime's reading of frames, fuzzed with no container."""

import asyncio
import itertools
import json
import socket
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sandbox.rig import run
from toolcell_images.guest import dns, fast_json, frames
from toolcell_runtime.core.limits import Limits
from toolcell_runtime.sandbox import Sandbox, Spec
from toolcell_runtime.sandbox.engines.engine import ContainerExit


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


CUTS = st.lists(st.integers(0, 10_000), max_size=20)


@given(st.lists(st.tuples(st.integers(0, 255), st.binary(max_size=300))), CUTS)
def test_frames_survive_any_cutting_of_the_stream(sent, cuts):
    decoder = frames.Decoder(300)
    stream = b"".join(frames.encode(*frame) for frame in sent)
    assert [frame for piece in pieces(stream, cuts) for frame in decoder.feed(piece)] == sent


def test_a_frame_past_the_limit_is_refused_at_its_header():
    assert frames.Decoder(10).feed(frames.HEADER.pack(1, 10)) == []
    with pytest.raises(frames.BadFrame):
        frames.Decoder(10).feed(frames.HEADER.pack(1, 11))


KINDS = st.sampled_from([*range(7), *range(16, 23), *range(32, 37)])
TUNNEL = st.builds(
    frames.ID_AND_NUMBER.pack, st.integers(0, 2), st.sampled_from([0, 80, 2**32 - 1])
)
PAYLOADS = st.one_of(st.binary(max_size=40), TUNNEL, st.just(b"a/b\0x"), st.just(b"a\0x"))
FRAMES = st.one_of(
    st.builds(frames.encode, KINDS, PAYLOADS),
    st.builds(
        frames.encode,
        st.sampled_from([frames.STDOUT, frames.FILE, frames.OPEN, frames.DATA]),
        TUNNEL,
    ),
    st.binary(max_size=6),
)
REPORTS = st.none() | st.binary(min_size=frames.REPORT.size, max_size=60)


@settings(max_examples=600)
@given(st.lists(FRAMES, max_size=8), REPORTS, CUTS)
def test_any_bytes_from_a_sandbox_end_the_call_with_a_name(stream, report, cuts):
    async def fuzz():
        sandbox = Sandbox(Spec("tool", "1", None, Limits(), ports=(80,)))

        def answer(seal):
            ending = frames.encode(frames.END, seal + report) if report else b""
            for piece in pieces(b"".join(stream) + ending, cuts):
                sandbox.data_received(piece)
            sandbox.stream_ended()

        def write(frame):
            if frame[0] == frames.CALL:
                seal = frame[frames.HEADER.size :][: frames.SEAL_BYTES]
                asyncio.get_running_loop().call_soon(answer, seal)

        sandbox.container = SimpleNamespace(
            engine="docker",
            write=write,
            kill=lambda: asyncio.sleep(0),
            exit_status=lambda: asyncio.sleep(0, ContainerExit(1)),
        )
        call = await asyncio.wait_for(run(sandbox, {}, output_bytes=30, parse=bytes), 10)
        assert len(asyncio.all_tasks()) == 1
        return call

    call = asyncio.run(fuzz())
    assert call.outcome != "UNSPECIFIED"
    assert (call.outcome == "OK") != bool(call.error)
    assert call.outcome != "OK" or report
    assert len(call.stdout + call.stderr) <= 30


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(st.dictionaries(st.text(), JSON, max_size=4))
def test_the_guests_json_agrees_with_the_standard_librarys(value):
    assert json.loads(fast_json.encode(value)) == value
    assert fast_json.decode(json.dumps(value, ensure_ascii=False).encode()) == value


@given(
    st.binary(max_size=12),
    st.sampled_from([b"LocalHost", b"box", b"example", b"\xff"]),
    st.binary(max_size=9),
)
def test_only_the_sandboxs_own_names_resolve(header, label, tail):
    query = header.ljust(12, b"\0") + bytes([len(label)]) + label + b"\0\0\1\0\1" + tail
    resolved = dns.answer(query, b"box").endswith(socket.inet_aton("127.0.0.1"))
    assert resolved == (label in (b"LocalHost", b"box"))
