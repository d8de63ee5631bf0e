"""A remote server, written with the official SDK, reached through the broker."""

import asyncio
import json
import socket
import threading
import warnings
from typing import Annotated

import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import Field
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse

from tests.harness import eventually
from toolcell import Outcome

TOKEN = "remote-0123456789"
Region = Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        wanted, _ = self.events[int(last_event_id) - 1]
        for number, (stream_id, message) in enumerate(self.events, 1):
            if number > int(last_event_id) and stream_id == wanted and message:
                await send_callback(EventMessage(message, str(number)))
        return wanted


class Remote:
    """Checks the credential, and can refuse the stateless protocol as an older server does."""

    def __init__(self):
        self.older = False
        self.resumes = True
        self.slow_runs = 0
        self.requests = []
        self.cancelled = threading.Event()
        self.server = server = MCPServer("remote")

        @server.tool()
        async def greet(region: Region, context: Context) -> str:
            await context.report_progress(1, 1)
            return f"Hello, {region}. {context.request_context.meta['traceparent']} {TOKEN}"

        @server.tool()
        async def roots(context: Context) -> str:
            with warnings.catch_warnings(action="ignore"):
                return str((await context.session.list_roots()).roots[0].uri)

        @server.tool()
        async def hang(context: Context) -> str:
            try:
                await context.report_progress(0)
                await asyncio.sleep(600)
            finally:
                self.cancelled.set()

        @server.tool()
        async def slow(context: Context) -> str:
            self.slow_runs += 1
            await context.close_sse_stream()
            return f"Run {self.slow_runs}"

        self._app = server.streamable_http_app(event_store=Events(), retry_interval=100)

    async def __call__(self, scope, receive, send):
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            self.requests.append((scope["method"], headers))
            if headers.get("authorization") != f"Bearer {TOKEN}":
                app = PlainTextResponse("Who are you?", 401)
            elif self.older and "mcp-method" in headers:
                app = PlainTextResponse("Missing session ID", 400)
            elif "last-event-id" in headers and not self.resumes:
                app = PlainTextResponse("No such session", 404)
        await app(scope, receive, send)


@pytest.fixture(scope="module")
def remote():
    app = Remote()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        eventually(lambda: server.started)
        yield app
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def client(site, remote):
    file = site.folder / "desktop.json"
    servers = {
        "far": {"url": remote.url, "headers": {"Authorization": f"Bearer {TOKEN}"}},
        "no key": {"url": remote.url},
        "mine": {"command": "/home/ana/server"},
    }
    file.write_text(written := json.dumps({"mcpServers": servers}))
    done = site.cli("add", "mcp", "--from", file, "--yes")
    assert "These servers were not imported: no_key, mine." in done.stderr, done.stderr
    assert "HTTP 401" in done.stderr
    assert file.read_text() == written
    return site.client()


@pytest.mark.parametrize("older", [False, True])
def test_a_call_carries_the_credential_that_the_sandbox_never_sees(site, remote, client, older):
    remote.older = older
    ran = client.call("far_greet", {"region": "Zürich"})
    assert ran.outcome is Outcome.OK, ran.error
    text = ran.result["structuredContent"]["result"]
    assert text.startswith("Hello, Zürich.") and ran.trace_id in text
    assert text.endswith("[secret]") and TOKEN not in site.config.read_text()
    assert json.loads(ran.stdout)["progress"] == 1
    assert not any(connection.reason for connection in ran.connections)
    eventually(lambda: (remote.requests[-1][0] == "DELETE") == older)


def test_a_workspace_keeps_one_session_and_answers_the_servers_requests(remote, client):
    remote.older = True
    remote.requests.clear()
    with client.workspace("far_roots") as workspace:
        for _ in range(2):
            ran = workspace.call("far_roots")
            assert ran.result, ran.error
            assert ran.result["content"][0]["text"] == "file:///tmp/work"
    assert len({headers.get("mcp-session-id") for _, headers in remote.requests} - {None}) == 1


@pytest.mark.parametrize("older", [False, True])
def test_a_cancellation_reaches_the_server(remote, client, older):
    remote.older = older
    remote.cancelled.clear()
    remote.requests.clear()
    with client.workspace("far_hang") as workspace:
        events = workspace.stream("far_hang")
        started, _progress = next(events), next(events)
        assert client.cancel_call(started.call_id).outcome is Outcome.CANCELLED
        assert remote.cancelled.wait(20)
    assert older or all("mcp-method" in headers for _, headers in remote.requests)


def test_an_answer_is_fetched_after_the_server_closes_its_stream(remote, client):
    remote.older = True
    remote.slow_runs = 0
    ran = client.call("far_slow")
    assert ran.outcome is Outcome.OK, ran.error
    assert ran.result["content"][0]["text"] == "Run 1"
    assert any("last-event-id" in headers for _, headers in remote.requests)


def test_a_call_is_not_repeated_if_its_stream_cannot_be_resumed(remote, client, monkeypatch):
    remote.older = True
    remote.slow_runs = 0
    monkeypatch.setattr(remote, "resumes", False)
    ran = client.call("far_slow")
    assert ran.outcome is Outcome.TOOL_ERROR and "may have run" in ran.error
    assert remote.slow_runs == 1


def test_a_credential_is_not_sent_to_a_new_address(site, client):
    done = site.cli("add", "mcp", "far", "--url", "https://elsewhere.invalid/mcp", "--yes")
    assert done.returncode == 1 and "would be sent to the new address" in done.stderr


def test_a_tool_that_the_server_dropped_is_withdrawn(site, remote, client):
    remote.server.remove_tool("roots")
    assert client.call("far_greet", {"region": "here"}).outcome is Outcome.OK
    assert "no longer lists it" in site.status().problems["far_roots"]
