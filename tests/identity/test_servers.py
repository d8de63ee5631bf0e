"""OIDC tokens on MCP over HTTP and on the Agent service, which run as workloads themselves."""

import asyncio
import time
from contextlib import asynccontextmanager

import httpx2
import mcp
import pytest
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.actions import refusal
from tests.harness import free_port
from tests.identity.company import company, pod_token, record
from tests.orchestrator.scripted import ScriptedModel, call
from tests.orchestrator.servers.processes import mcp_over_http, started
from toolcell import Client
from toolcell.v1.agent_pb2 import RunRequest
from toolcell.v1.agent_pb2_grpc import AgentStub


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture(scope="module")
def rt(issuer, model, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("servers"), f"127.0.0.1:{free_port()}"
    agent = f'agents.helper = {{ model = "openai-chat:scripted", base_url = "{model.url}" }}'
    (folder / "token").write_text(pod_token(issuer, "gateway"))

    def with_mcp_audience(config):
        return config.replace("https://tools.example.com", f"http://{address}")

    with company(folder, issuer.url, agent, with_mcp_audience) as site:
        site.mcp_address, site.as_pod = address, {"TOOLCELL_TOKEN_FILE": str(folder / "token")}
        yield site


@pytest.fixture(scope="module")
def url(rt):
    options = ["--listen", rt.mcp_address, "--scope", "email groups", "--workspace"]
    with started(rt, "mcp", *options, env=rt.as_pod) as server:
        yield server.address


def post(url, token=None):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return httpx2.post(url, headers=headers, json={}, trust_env=False, timeout=60)


@asynccontextmanager
async def connected(url, auth, mode):
    async with (
        httpx2.AsyncClient(auth=auth, timeout=120, trust_env=False) as http,
        mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_stock_client_signs_in_knowing_only_the_url(rt, issuer, url, mode):
    visits = []

    async def visit(link):
        async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
            await browser.get(link)

    async def open_url(link):
        visits.append(asyncio.create_task(visit(link)))

    issuer.sign_in_as("wen", "staff")
    async with connected(url, BrowserAuth("test", open_url=open_url), mode) as client:
        assert not (await client.call_tool("calculate", {"expression": "6 * 7"})).is_error
        # A rule denies this to her alone.
        assert (await client.call_tool("calculate", {"expression": "13"})).is_error
    await asyncio.gather(*visits)
    asked = issuer.authorizations[-1]
    assert (asked["resource"], asked["scope"]) == (url, "email groups")


def test_a_refusal_points_to_the_metadata(issuer, url):
    where = url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
    pointer = f'resource_metadata="{where}", scope="email groups"'
    assert post(url).headers["www-authenticate"] == f'Bearer realm="toolcell", {pointer}'
    expired = post(url, issuer.token("ben", "staff", aud=url, exp=1))
    assert expired.status_code == 401
    assert expired.headers["www-authenticate"].endswith(f'error="invalid_token", {pointer}')
    metadata = httpx2.get(where, trust_env=False).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (url, [issuer.url])


def test_a_token_must_be_for_this_server_and_able_to_call(issuer, url):
    for audience in ("wiki", "toolcell"):
        assert post(url, issuer.token("ben", "staff", aud=audience)).status_code == 401
    for group in ("sales", "security"):
        assert post(url, issuer.token("ben", group, aud=url)).status_code == 403
    assert post(url, issuer.token("ben", "staff", aud=["toolcell", url])).status_code not in (
        401,
        403,
    )


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_session_and_its_workspace_outlast_a_token(issuer, url, mode):
    def new_token_each_time(request):
        request.headers["authorization"] = f"Bearer {issuer.token('cy', 'staff', aud=url)}"
        return request

    async with connected(url, new_token_each_time, mode) as client:
        await client.call_tool("run_python", {"code": "x = 41"})
        assert (
            "42" in (await client.call_tool("run_python", {"code": "print(x + 1)"})).content[0].text
        )
    async with mcp_over_http(url, issuer.token("cy", "staff", aud=url, sub="other"), mode) as other:
        assert (await other.call_tool("run_python", {"code": "print(x)"})).is_error


async def test_a_waiting_call_is_withdrawn_while_its_token_can_still_do_so(issuer, url):
    seconds = 3600

    def token(request):
        expiring = issuer.token("ben", "staff", aud=url, exp=int(time.time()) + seconds)
        request.headers["authorization"] = f"Bearer {expiring}"
        return request

    async with connected(url, token, "auto") as client:
        seconds = 6
        result = await client.call_tool("calculate", {"expression": "1000"})
    assert "before the caller's token expired" in result.content[0].text


def test_the_agent_service_runs_as_the_tokens_holder(rt, issuer, model):
    with started(rt, "agent-server", "--listen", "127.0.0.1:0", env=rt.as_pod) as server:

        def run(token, **credentials):
            with Client(server.address, token=token, **credentials) as client:
                return list(client.service(AgentStub).Run(RunRequest(prompt="6*7?")))

        model.play([[call("calculate", expression="6*7")], "42"])
        token = issuer.token("ben", "staff", *(f"group-{number:030}" for number in range(280)))
        assert refusal(lambda: run(issuer.token("ben", "staff", aud="wiki"))) == "WRONG_AUDIENCE"
        assert refusal(lambda: run(token, end_user="cy")) == "END_USER_MISMATCH"
        assert not model.requests
        intent = record(rt, run(token)[1].tool_finished.call_id).intent
    assert intent.end_user == "ben@example.com"
    assert intent.acting_identity.workload == "system:serviceaccount:shop:gateway"
