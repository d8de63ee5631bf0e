import pytest

from toolcell_orchestrator import AsyncAgent


@pytest.fixture
def cloud_settings(monkeypatch):
    """Made-up regions, a project and a key."""
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("CLOUD_ML_REGION", "europe-west1")
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "shop")
    monkeypatch.setenv("MOCK_KEY", "made-up-key")


@pytest.fixture
def agent_with(unconnected_client, http, cloud_settings):
    """Makes agents from whole settings. They have no runtime, so each call gets an error result."""
    return lambda **settings: AsyncAgent(
        client=unconnected_client, http_client=http, tools=[], **settings
    )
