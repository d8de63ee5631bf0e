"""Tools that echo, and a function to call them through each of Toolcell's interfaces.

Each function takes the text to echo and makes the call. It returns another function that reads the
echo, so that checking the answer is not timed.
"""

import json
import time
from contextlib import ExitStack, contextmanager

import grpc
import httpx2
from anyio.from_thread import start_blocking_portal
from google.protobuf.wrappers_pb2 import StringValue

from bench.over_http import HttpClient
from bench.timing import check
from tests.actions import token_for
from tests.orchestrator.scripted import ScriptedModel, call
from tests.orchestrator.servers.processes import mcp_over_http, mcp_over_stdio, started
from toolcell import Client
from toolcell.v1.agent_pb2 import RunRequest
from toolcell.v1.agent_pb2_grpc import AgentStub

BUILT_IN = 4
TOOL = "echo_0"

_CONTRACT = """
syntax = "proto3";
package bench.{name};
import "toolcell/v1/tool.proto";

service Echo {{
  // Gives the text back.
  rpc Run(Request) returns (Text) {{
    option (toolcell.v1.tool) = {{name: "{name}" handler: "handler:run" read_only: true}};
  }}
}}
message Request {{
  // Any text.
  string text = 1;
  // These are ignored.
  repeated int32 numbers = 2;
}}
message Text {{
  // Any text.
  string text = 1;
}}
"""

_CONFIG = """
tool_folders = ["tools"]
roles.bench.tools = ["*", "run_python", "run_shell"]
callers.bench.role = "bench"
"""

_AGENT = """
[agents.echo]
model = "openai-chat:scripted"
base_url = "{url}"
tools = ["echo_0"]
context_tokens = 10_000_000
"""


def write_tools(folder, count):
    """Returns the configuration that serves them."""
    for name in (f"echo_{number}" for number in range(count)):
        tool = folder / "tools" / name
        tool.mkdir(parents=True)
        (tool / f"{name}.proto").write_text(_CONTRACT.format(name=name))
        handler = f'def run(text, numbers):  # {name}\n    return {{"text": text}}\n'
        (tool / "handler.py").write_text(handler)
    return _CONFIG + "".join(f"grants.echo_{number}.pin = false\n" for number in range(count))


def echo_ms(way, text):
    began = time.perf_counter()
    answer = way(text)
    elapsed = (time.perf_counter() - began) * 1000
    if (echo := answer()) != text:
        raise SystemExit(f"Wrong answer: {echo[:200]!r}")
    return elapsed


def execute(client, tool=TOOL):
    def way(text):
        done = client.call(tool, {"text": text})
        return lambda: done.error or done.result["text"]

    return way


@contextmanager
def every_way(runtime):
    client, token = runtime.client(), token_for(runtime, "bench")

    http = HttpClient(runtime)

    def streaming(client):
        def way(text):
            *_, done = client.stream(TOOL, {"text": text})
            return lambda: done.error or done.result["text"]

        return way

    def typed(text):
        # StringValue is the same on the wire as the tool's own message.
        reply = StringValue.FromString(method(StringValue(value=text).SerializeToString()))
        return lambda: reply.value

    def command(text):
        done = runtime.cli("call", TOOL, "-", "--json", input=json.dumps({"text": text}))
        return lambda: done.stderr if done.returncode else json.loads(done.stdout)["result"]["text"]

    def mcp(session):
        def way(text):
            done = session("call_tool", TOOL, {"text": text})
            return lambda: (
                done.content[0].text if done.is_error else done.structured_content["text"]
            )

        return way

    def agent(text):
        model.play([[call(TOOL, text=text)], "Done."])
        replies = list(agents.Run(RunRequest(prompt="Echo.")))
        check(replies[-1].result.text, "Done.")
        return lambda: client.get_call(replies[1].tool_finished.call_id).result["text"]

    with ExitStack() as stack:
        enter = stack.enter_context
        channel = enter(grpc.insecure_channel(runtime.address))
        method = channel.unary_unary(f"/bench.{TOOL}.Echo/Run")
        model = enter(ScriptedModel(checked=False))
        config = runtime.folder / "agents.toml"
        config.write_text(_AGENT.format(url=model.url))
        service = enter(started(runtime, "--config", config, "agent-server"))
        agents = enter(Client(service.address)).service(AgentStub)
        url = enter(started(runtime, "mcp", "--listen", "127.0.0.1:0")).address
        yield {
            "Execute": execute(client),
            "Typed method": typed,
            "ExecuteStream": streaming(client),
            "HTTP": execute(http),
            "HTTP with server-sent events": streaming(http),
            "MCP over stdio": mcp(enter(blocking(mcp_over_stdio(runtime)))),
            "MCP over HTTP": mcp(enter(blocking(mcp_over_http(url, token)))),
            "Agent service, two scripted turns": agent,
            "`toolcell call`": command,
        }


@contextmanager
def blocking(mcp_client):
    """Gives a function that calls the asynchronous client's method of a name."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(mcp_client) as client:
        yield lambda name, *args, **named: portal.call(
            lambda: getattr(client, name)(*args, **named)
        )


@contextmanager
def console(runtime):
    """Gives a function that loads a page, which must show some text."""
    with (
        started(runtime, "console", "--no-browser") as server,
        httpx2.Client(trust_env=False, timeout=120) as browser,
    ):
        signed_in = browser.get(server.address, follow_redirects=True).raise_for_status()
        base = str(signed_in.url).removesuffix("/runs")

        def load(path, shown):
            if shown not in browser.get(base + path).raise_for_status().text:
                raise SystemExit(f"Wrong page: {path} does not show {shown!r}")

        yield load
