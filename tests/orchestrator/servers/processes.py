"""Starts the Agent service and the MCP server beside a runtime, for tests and benchmarks."""

import signal
import subprocess
import tempfile
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from tests.harness import TOOLCELL


@dataclass
class Started:
    process: subprocess.Popen
    address: str


@contextmanager
def started(site, *args, env=None):
    """A command whose first line ends with its address."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [TOOLCELL, *map(str, args)],
            env=site.env | (env or {}),
            cwd=site.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            if line := process.stdout.readline():
                yield Started(process, line.split()[-1])
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            finally:
                process.kill()
        log.seek(0)
        said = log.read()
        assert line and "Traceback" not in said, said


def mcp_over_stdio(site, mode="auto", flags=()):
    server = mcp.StdioServerParameters(
        command=TOOLCELL, args=["mcp", *flags], env=site.env, cwd=site.folder
    )
    return mcp.Client(server, mode=mode)


@asynccontextmanager
async def mcp_over_http(url, token, mode="auto", **options):
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False, **options) as http:
        transport = streamable_http_client(url, http_client=http, max_sse_event_size=None)
        async with mcp.Client(transport, mode=mode) as client:
            yield client
