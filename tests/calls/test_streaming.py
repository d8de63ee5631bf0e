"""Output as it is written, and files both ways."""

import asyncio
import hashlib
import random

import grpc
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolcell
from tests.harness import serving
from toolcell.v1 import runtime_pb2 as api
from toolcell.v1 import runtime_pb2_grpc
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.files import BadPath, Files
from toolcell_runtime.server.streaming import Uploads

COPY = {"command": "mkdir out; mv in.bin out/back.bin"}


def round_trip(client, source):
    digest, paths = hashlib.sha256(), set()
    for event in client.stream("run_shell", COPY, files={"in.bin": source}):
        if isinstance(event, toolcell.FileChunk):
            digest.update(event.data)
            paths.add(event.path)
    assert (event.outcome, event.error, paths) == ("OK", None, {"out/back.bin"})
    return digest.digest()


def test_output_arrives_while_the_tool_still_runs(client):
    events = client.stream("run_shell", {"command": "echo early >&2; sleep 60"})
    call_id = next(events).call_id
    assert next(events) == toolcell.Output("stderr", b"early\n")
    assert client.cancel_call(call_id).outcome == "CANCELLED"


@pytest.mark.parametrize("size", [0, 20_000, (4 << 20) + 1, 50 << 20])
def test_a_streamed_file_comes_back_with_the_same_hash(client, size):
    content = random.Random(size).randbytes(size)
    assert round_trip(client, content) == hashlib.sha256(content).digest()


def test_small_files_travel_in_a_plain_call(client):
    call = client.call("run_shell", COPY, files={"in.bin": b"\x00\xff"})
    assert call.files == {"out/back.bin": b"\x00\xff"}


def test_too_many_files_are_not_told_to_stream(client):
    with pytest.raises(toolcell.RpcError, match=r"1,000 files\. Send them as one archive"):
        client.call("run_shell", COPY, files={str(n): b"" for n in range(1001)})


def test_the_largest_file_passes_through_in_flat_memory(tmp_path):
    with (source := tmp_path / "large").open("wb") as file:
        file.truncate(256 << 20)
    with serving(tmp_path, "[sandbox]\nwarm = 0\n[limits]\nscratch_mib = 300\n") as site:
        client = site.client()
        round_trip(client, bytes(20 << 20))
        before = psutil.Process(site.process.pid).memory_info().rss
        with source.open("rb") as file:
            assert round_trip(client, source) == hashlib.file_digest(file, "sha256").digest()
        with open(f"/proc/{site.process.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) << 10
        assert peak - before < 64 << 20
        with pytest.raises(toolcell.RpcError, match="256 MiB"):
            list(client.stream("run_shell", COPY, files={"in.bin": source, "more": b"1"}))


def test_an_upload_that_is_cut_off_runs_nothing(client):
    request = api.ExecuteRequest(tool="echo", request_id="cut")
    parts = [
        api.ExecuteStreamRequest(request=request),
        api.ExecuteStreamRequest(file={"path": "a"}),
    ]
    with pytest.raises(toolcell.RpcError, match="ended early") as raised:
        list(client.service(runtime_pb2_grpc.ToolRuntimeStub).ExecuteStream(iter(parts)))
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert client.call("echo", {"text": "free"}, request_id="cut").outcome == "OK"


def test_bytes_that_are_not_text_survive_the_reply_the_ledger_and_the_trace(site, client):
    code = r"""
import os, time
os.write(1, b"a" * 8191 + b"\xe2"); time.sleep(0.1); os.write(1, b"\x82\xac")
os.write(1, b"\x96\xff\x00"); os.write(2, b"\x96\xff\x00");
"""
    call = client.call("run_python", {"code": code})
    assert call.stdout == b"a" * 8191 + "€".encode() + b"\x96\xff\x00"
    assert call.stderr == b"\x96\xff\x00"
    assert client.get_call(call.call_id) == call
    assert "record_outcome" in site.cli("trace", call.trace_id).stdout


@given(st.dictionaries(st.text("ab./\\\0é", max_size=6), st.binary(max_size=20), max_size=6))
def test_a_bundle_gives_back_what_it_took_and_takes_no_way_out(offered):
    files, taken = Files(1000), {}
    for path, data in offered.items():
        try:
            files.add(path, data[:3])
            files.add(path, data[3:])
        except BadPath:
            continue
        taken[path] = data
        assert not {"", ".", ".."} & set(path.split("/"))
    assert dict(files.chunks()) == taken
    assert [file.sha256 for file in files.describe(content=False)] == [
        hashlib.sha256(data).hexdigest() for data in taken.values()
    ]


async def test_uploads_share_a_budget_of_which_one_caller_gets_half():
    uploads, finish = Uploads(8 << 20), asyncio.Event()

    async def upload(caller):
        async def parts():
            yield api.ExecuteStreamRequest(file={"path": "f", "data": bytes(3 << 20)})
            await finish.wait()
            yield api.ExecuteStreamRequest(start=True)

        try:
            return (await uploads.read(caller, api.ExecuteRequest(), parts())).size >> 20
        except RequestError as refusal:
            return refusal.reason

    together = asyncio.gather(*map(upload, "aabc"))
    await asyncio.sleep(0)
    finish.set()
    assert await together == [3, "TOO_MANY_UPLOADS", 3, "TOO_MANY_UPLOADS"]
    assert await upload("a") == 3
