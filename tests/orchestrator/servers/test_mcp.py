"""The official MCP client, against `toolcell mcp` and a real runtime."""

import asyncio
import base64
import json
import secrets
import signal
import ssl
import subprocess
from contextlib import nullcontext

import httpx2
import mcp
import pytest
from mcp.shared.exceptions import MCPError

from tests.actions import approve
from tests.harness import TOOLCELL, eventually
from tests.orchestrator.servers.operator_actions import open_calls, spans
from tests.orchestrator.servers.processes import mcp_over_http, mcp_over_stdio, started
from toolcell_orchestrator.servers.mcp import tools
from toolcell_orchestrator.servers.mcp.server import make_server

REVISIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}
PNG = b"\x89PNG\r\n\x1a\n and the rest"
SUM, REVIEWED = {"expression": "6*7"}, {"expression": "1000 + 1"}


@pytest.fixture(scope="module")
def url(site, tokens):
    env = {"TOOLCELL_TOKEN": tokens["service"]}
    with started(site, "mcp", "--listen", "127.0.0.1:0", env=env) as server:
        yield server.address


def told(result):
    return json.loads(result.content[0].text)


def until(predicate):
    return asyncio.to_thread(eventually, predicate)


@pytest.mark.parametrize("mode", REVISIONS)
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_official_client_lists_calls_and_cancels(site, url, tokens, transport, mode):
    async def on_progress(done, total, message):
        reports.append(message)

    over_http, reports = transport == "http", []
    way = mcp_over_http(url, tokens["ana"], mode) if over_http else mcp_over_stdio(site, mode)
    async with way as client:
        assert client.protocol_version == REVISIONS[mode]
        listed = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert listed["calculate"].annotations.read_only_hint
        assert listed["run_python"].annotations.open_world_hint is False
        assert "expression" in listed["calculate"].input_schema["properties"]

        done = await client.call_tool("calculate", SUM)
        assert not done.is_error
        assert done.structured_content == told(done) == site.client().call("calculate", SUM).result

        code = f"print('héllo'); open('plot.png', 'wb').write({PNG!r});"
        drawn = await client.call_tool("run_python", {"code": code})
        assert (told(drawn)["stdout"], drawn.structured_content) == ("héllo\n", None)
        image = drawn.content[1]
        assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", PNG)

        wrong = await client.call_tool("calculate", {"sum": "6*7"})
        assert wrong.is_error and told(wrong)["error"] == "INVALID_ARGUMENTS"
        failed = await client.call_tool("run_python", {"code": "1/0"})
        assert failed.is_error and "ZeroDivisionError" in told(failed)["stderr"]
        with pytest.raises(MCPError, match="calculate") as unknown:
            await client.call_tool("calculator", SUM)
        assert unknown.value.error.code == -32602

        owner = site.client(token=tokens["ana"] if over_http else None)
        for name, arguments, pending in [
            ("run_python", {"code": "import time; time.sleep(300)"}, False),
            ("calculate", REVIEWED, True),
        ]:
            calling = client.call_tool(name, arguments, progress_callback=on_progress)
            calling = asyncio.create_task(calling)
            [intent] = await until(lambda pending=pending: open_calls(site, pending=pending))
            if pending:  # The ledger has the call before the server knows that it waits.
                await until(lambda call_id=intent.call_id: call_id in str(reports))
            calling.cancel()
            ended = await asyncio.to_thread(owner.wait_call, intent.call_id, timeout=25)
            assert ended.outcome == "CANCELLED"
        assert not (await client.call_tool("calculate", SUM)).is_error


async def test_an_http_caller_has_only_the_rights_that_it_and_the_service_have(url, tokens):
    async with mcp_over_http(url, tokens["ana"]) as ana, mcp_over_http(url, tokens["ben"]) as ben:
        assert [t.name for t in (await ana.list_tools()).tools] == ["calculate", "run_python"]
        assert [t.name for t in (await ben.list_tools()).tools] == ["calculate"]
        assert not (await ana.call_tool("run_python", {"code": "pass"})).is_error
        with pytest.raises(MCPError):
            await ben.call_tool("run_python", {"code": "pass"})
        with pytest.raises(MCPError):
            await ana.call_tool("run_shell", {"command": "true"})


def test_http_refuses_what_it_must_and_keeps_a_session_to_its_caller(site, url, tokens):
    def post(token, method="initialize", **headers):
        client = {"name": "test", "version": "1"}
        params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["accept"] = "application/json, text/event-stream"
        if token is not None:
            headers["authorization"] = f"Bearer {token}".strip()
        return httpx2.post(url, json=body, headers=headers, trust_env=False, timeout=60)

    for token in (None, "", "wrong", "x" * 20_000, site.operator_token):
        refused = post(token)
        assert refused.status_code == 401
        assert refused.headers["www-authenticate"].startswith("Bearer")
    assert post(tokens["maria"]).status_code == 403
    assert post(tokens["ana"], origin="https://example.com").status_code == 403
    assert post(tokens["ana"], toolcell_end_user="%ff").status_code == 400
    assert post(tokens["ana"], toolcell_acting_for=tokens["ben"]).status_code == 400
    session = post(tokens["ana"]).headers["mcp-session-id"]
    assert post(tokens["ana"], "ping", mcp_session_id=session).status_code == 200
    assert post(tokens["ben"], "ping", mcp_session_id=session).status_code == 404


async def test_a_call_waits_for_its_approval_and_says_so(site, url, tokens):
    messages = asyncio.Queue()

    async def progress(done, total, message):
        messages.put_nowait((done, message))

    async with mcp_over_http(url, tokens["ana"]) as client:
        calling = client.call_tool("calculate", REVIEWED, progress_callback=progress)
        calling = asyncio.create_task(calling)
        done, message = await messages.get()
        assert done > 0  # Progress must rise, also after the reports of a slow start.
        [intent] = open_calls(site, pending=True)
        assert message == f"Call {intent.call_id} waits for approval."
        assert (intent.caller, intent.acting_service) == ("ana", "service")
        approve(site, intent.call_id, wait=True)
        assert "1001" in json.dumps((await calling).structured_content)


async def test_an_unapproved_call_is_withdrawn_unless_it_has_a_request_id(site):
    async with site.async_client() as runtime:
        server = make_server(lambda _: nullcontext(runtime), approval_seconds=0.1)
        async with mcp.Client(server) as client:
            assert "withdrawn" in told(await client.call_tool("calculate", REVIEWED))["message"]
            assert not open_calls(site, pending=True)

            meta = {tools.REQUEST_ID: "once"}
            waiting = await client.call_tool("calculate", REVIEWED, meta=meta)
            assert waiting.is_error and told(waiting)["error"] == "PENDING_APPROVAL"
            approve(site, waiting.meta["toolcell/call_id"], wait=True)
            done = await client.call_tool("calculate", REVIEWED, meta=meta)
            assert not done.is_error
            assert done.meta["toolcell/call_id"] == waiting.meta["toolcell/call_id"]


async def test_tools_come_in_pages(site, monkeypatch):
    monkeypatch.setattr(tools, "PAGE_SIZE", 2)
    async with site.async_client() as runtime:
        async with mcp.Client(make_server(lambda _: nullcontext(runtime), 1)) as client:
            first = await client.list_tools()
            last = await client.list_tools(cursor=first.next_cursor)
            with pytest.raises(MCPError) as refused:
                await client.list_tools(cursor="?")
        names = [tool.name for tool in await runtime.list_tools()]
    assert [tool.name for tool in first.tools + last.tools] == names
    assert (len(first.tools), last.next_cursor, first.cache_scope) == (2, None, "private")
    assert refused.value.error.code == -32602


async def test_a_call_is_one_tool_span_in_the_clients_trace(site, url, tokens):
    trace_id = secrets.token_hex(16)
    meta = {"traceparent": f"00-{trace_id}-{'ab' * 8}-01"}
    async with mcp_over_http(url, tokens["ben"]) as client:
        done = await client.call_tool("calculate", SUM, meta=meta)
    assert done.meta["toolcell/trace_id"] == trace_id
    ben = site.client(token=tokens["ben"])
    wanted = {"tools/call calculate", "toolcell.v1.ToolRuntime/Execute"}
    eventually(lambda: wanted <= {span.name for span in spans(ben, trace_id)}, timeout=20)
    found = spans(ben, trace_id)
    [tool] = [s for s in found if s.attributes.get("gen_ai.operation.name") == "execute_tool"]
    assert tool.parent_span_id == "ab" * 8
    assert {s.parent_span_id for s in found if s is not tool} <= {s.span_id for s in found}


async def test_https_carries_large_arguments_and_results(site, tokens, tls):
    flags, authority = tls
    verify = ssl.create_default_context(cafile=authority)
    with started(site, "mcp", "--listen", "127.0.0.1:0", *flags) as server:
        assert server.address.startswith("https://")
        async with mcp_over_http(server.address, tokens["ana"], verify=verify) as client:
            code = f"print({'é' * 900_000!r})"
            done = await client.call_tool("run_python", {"code": code})
    assert told(done)["stdout"] == "é" * 900_000 + "\n"


def test_ctrl_c_ends_a_stdio_server_that_waits_for_input(site):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([TOOLCELL, "mcp"], env=site.env, **pipes) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert json.loads(server.stdout.readline())["id"] == 1
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == -signal.SIGINT


def test_http_takes_arguments_near_the_limit_from_a_client_that_escapes_them(url, tokens):
    headers = {
        "authorization": f"Bearer {tokens['ana']}",
        "accept": "application/json, text/event-stream",
        "content-type": "application/json",
    }

    def post(method, **params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return httpx2.post(url, content=body, headers=headers, trust_env=False, timeout=60)

    def count(letters):
        code = f"print(len('{'я' * letters}'))"
        return post("tools/call", name="run_python", arguments={"code": code}).text

    client = {"name": "test", "version": "1"}
    opened = post("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
    headers["mcp-session-id"] = opened.headers["mcp-session-id"]
    assert "4000000" in count(4_000_000)
    assert "8 MiB" in count(4_500_000)
