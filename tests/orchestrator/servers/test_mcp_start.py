"""`toolcell mcp` with no runtime serving, on an engine that is slow to give the base image."""

import asyncio
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress

import pytest

from tests.harness import TOOLCELL, Site
from tests.orchestrator.servers.processes import mcp_over_stdio
from toolcell_runtime.images import docker_host


@asynccontextmanager
async def engine_that_holds_images(released):
    """Passes everything on to Docker, but no request about an image until `released` is set."""

    async def carry(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if b"/images/" in data.partition(b"\r\n")[0]:
                    await released.wait()
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader, writer):
        path = docker_host.find().host.removeprefix("unix://")
        from_engine, to_engine = await asyncio.open_unix_connection(path)
        await asyncio.gather(carry(reader, to_engine), carry(from_engine, writer))

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        async with await asyncio.start_unix_server(connect, f"{folder}/docker.sock"):
            yield f"unix://{folder}/docker.sock"


@pytest.mark.integration
async def test_it_lists_the_accepted_tools_during_the_build_and_a_call_waits_with_progress(
    tmp_path,
):
    site, released, reports = Site(tmp_path), asyncio.Event(), []
    assert (
        site.cli("new", "lookup").returncode == site.cli("accept", "lookup", "-y").returncode == 0
    )
    [proto] = tmp_path.glob("**/lookup/*.proto")
    proto.write_text(proto.read_text().replace("  rpc ", "  // Nobody has read this.\n  rpc "))

    async def on_progress(progress, total, message):
        reports.append(message)
        released.set()

    async with (
        engine_that_holds_images(released) as site.env["DOCKER_HOST"],
        mcp_over_stdio(site, "legacy") as client,
    ):
        early = (await client.list_tools()).tools
        assert {"calculate", "lookup"} <= {tool.name for tool in early}
        assert "Nobody has read" not in str(early)

        arguments = {"expression": "6*7"}
        done = await client.call_tool("calculate", arguments, progress_callback=on_progress)
        assert done.structured_content["value"] == "42"
        assert "builds the sandbox image" in reports[0]
        assert (await client.list_tools(cache_mode="bypass")).tools == early


def test_it_exits_with_the_cause_if_the_runtime_cannot_start(tmp_path):
    site = Site(tmp_path, "[sandbox]\nwram = 1\n")
    pipes = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
    with subprocess.Popen([TOOLCELL, "mcp"], env=site.env, cwd=tmp_path, **pipes) as server:
        assert server.wait(120) == 1 and b"wram" in server.stderr.read()
