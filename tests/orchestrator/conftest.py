import httpx2
import pytest

from tests.orchestrator.scripted import APIS, ScriptedModel


@pytest.fixture(autouse=True)
def _no_model_settings(monkeypatch):
    """A developer's keys and addresses must not send a test anywhere but to its own server."""
    for provider in ("OPENAI", "ANTHROPIC"):
        for setting in ("API_KEY", "AUTH_TOKEN", "BASE_URL"):
            monkeypatch.delenv(f"{provider}_{setting}", raising=False)
    for name in ("TOOLCELL_MODEL", "TOOLCELL_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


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
