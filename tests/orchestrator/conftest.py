import os
from pathlib import Path

import httpx2
import pytest

from tests.harness import serving
from tests.orchestrator.scripted import APIS, ScriptedModel
from toolcell import AsyncClient
from toolcell_orchestrator import AsyncAgent


@pytest.fixture(autouse=True)
def _no_model_settings(monkeypatch):
    """A developer's keys and addresses must not send a test anywhere but to its own server."""
    for provider in ("OPENAI", "ANTHROPIC"):
        for setting in ("API_KEY", "AUTH_TOKEN", "BASE_URL"):
            monkeypatch.delenv(f"{provider}_{setting}", raising=False)
    for name in ("TOOLCELL_MODEL", "TOOLCELL_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    clouds = ("AWS_", "AZURE_", "GOOGLE_", "CLOUD_ML_", "ANTHROPIC_BEDROCK_", "ANTHROPIC_VERTEX_")
    for name in [name for name in os.environ if name.startswith((*clouds, "OPENAI_API_VERSION"))]:
        monkeypatch.delenv(name)
    # No SDK may read the developer's profiles, or ask a cloud's metadata address for credentials.
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")


@pytest.fixture
def server():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
async def http():
    # Loading certificates is slow, and the scripted server has no TLS.
    async with httpx2.AsyncClient(verify=False, trust_env=False) as client:
        yield client


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture(scope="package")
def shop(tmp_path_factory):
    """A runtime with one more tool, in which any sum with 777 needs approval and 666 is denied."""
    config = f"""
        tool_folders = ["{Path(__file__).with_name("shop_tools")}"]

        [sandbox]
        engine = "fork"  # These tests make many calls, and no engine is their subject.
        warm = 4

        [[rules]]
        name = "lucky"
        tools = ["calculate"]
        when = 'args.expression.contains("777")'
        effect = "require_approval"

        [[rules]]
        name = "unlucky"
        tools = ["calculate"]
        when = 'args.expression.contains("666")'
        effect = "deny"
        reason = "Not that number."
    """
    with serving(tmp_path_factory.mktemp("shop"), config) as runtime:
        yield runtime


@pytest.fixture
async def client(shop):
    async with shop.async_client() as opened:
        yield opened


def _agent_maker(server, client, http, **defaults):
    """Makes agents on the scripted model, which must end up having refused nothing."""

    def make(api="openai", **settings):
        settings = {"base_url": server.url, **defaults, **settings}
        return AsyncAgent(f"{api}:scripted", client=client, http_client=http, **settings)

    yield make
    assert not server.refusals


@pytest.fixture
def agent(server, client, http):
    """Makes agents that have the tools of a real runtime."""
    yield from _agent_maker(server, client, http)


@pytest.fixture
async def unconnected_client(tmp_path):
    async with AsyncClient(f"unix:{tmp_path}/none") as opened:
        yield opened


@pytest.fixture
def offline_agent(server, unconnected_client, http):
    """Makes agents with only the loop's own tools, which need no runtime."""
    yield from _agent_maker(server, unconnected_client, http, tools=[])
