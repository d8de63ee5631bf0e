"""A call to a never-used MCP server from the warm pool, beside starting it with `docker run -i`."""

import json
import subprocess
import time

from bench.baselines import HARDENED
from bench.environment import image_of
from bench.timing import Row, check, p50, timed
from tests.harness import Site, eventually, serving

_PACKAGES = ("--pip", "mcp-server-time==2026.10.19", "--pip", "mcp==2.4.1")
_COMMAND = ("mcp-server-time", "--local-timezone", "UTC")
_ARGUMENTS = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
_OTHER_TOOLS = ("time_get_current_time",)
_HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}


def mcp_server(env):
    folder = env.folder()
    added = Site(folder, None).cli("add", "mcp", "time", "--yes", *_PACKAGES, "--", *_COMMAND)
    assert added.returncode == 0, added.stderr
    pooled, python, started, own = [], [], [], []
    with serving(folder, None) as runtime:
        client, image = runtime.client(), image_of(runtime, "time_convert_time")

        def from_the_pool():
            call = client.call("time_convert_time", _ARGUMENTS)
            _check(call.result)
            assert call.usage.warm, "the pool had no sandbox ready"

        def settle():
            eventually(lambda: all(t.warm for t in runtime.status().tools if "time" in t.name), 300)
            env.settle(runtime, _OTHER_TOOLS)

        def run_python():
            env.verify(client.call("run_python", {"code": "print(6*7)"}))

        settle()
        from_the_pool()
        # Each round starts two servers, which takes seconds.
        for _ in range(max(env.calls // 10, 2)):
            for times, call in ((pooled, from_the_pool), (python, run_python)):
                settle()
                times.append(timed(call))
            settle()
            whole, call_alone = _with_docker_run(image)
            started.append(whole)
            own.append(call_alone)
    added_ms = p50(pooled) - p50(own)
    return [
        Row(
            "Call to a never-used MCP server, p50",
            p50(pooled),
            "ms",
            "docker run -i",
            p50(started),
            50,
        ),
        Row(
            "What Toolcell adds to that server's own time",
            added_ms,
            "ms",
            "run_python",
            p50(python),
            1,
        ),
    ]


def _with_docker_run(image):
    """The milliseconds from the start to the answer, and those of the call alone."""
    command = ["docker", "run", "-i", *HARDENED, "--entrypoint", _COMMAND[0], image, *_COMMAND[1:]]
    began = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def send(**message):
            server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            server.stdin.flush()
            return json.loads(server.stdout.readline())["result"] if "id" in message else None

        send(id=1, method="initialize", params=_HELLO)
        send(method="notifications/initialized")
        handshake = (time.perf_counter() - began) * 1000
        # Not timed. It leaves the server in the state in which a warm sandbox has it.
        send(id=2, method="tools/list")
        params = {"name": "convert_time", "arguments": _ARGUMENTS}
        call = timed(lambda: _check(send(id=3, method="tools/call", params=params)))
    return handshake + call, call


def _check(result):
    check(result["structuredContent"]["time_difference"], "+9.0h")
