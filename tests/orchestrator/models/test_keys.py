"""A key goes only to an address that the user chose for it."""

import json

import pytest

from tests.orchestrator.models.replay import Exchange
from tests.orchestrator.scripted import Fail
from toolcell import ConfigError
from toolcell_orchestrator import ModelError, ModelSettings
from toolcell_orchestrator.core.settings import named_settings
from toolcell_orchestrator.models.destination import NO_KEY, resolve_destination
from toolcell_orchestrator.models.model import Model


@pytest.fixture
def signed_in(monkeypatch):
    """Everything that either SDK takes from the environment and would send."""
    for provider in ("OPENAI", "ANTHROPIC"):
        for name in ("API_KEY", "AUTH_TOKEN", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"{provider}_{name}", f"secret-{provider}-{name}")
        monkeypatch.setenv(f"{provider}_CUSTOM_HEADERS", "X-Gateway: secret-gateway")


async def headers_sent(server, api, http, **settings):
    server.play(["Done."])
    await Exchange(server, f"{api}:m", http, **settings).ask()
    return server.requests[0].headers


@pytest.mark.parametrize("custom", ["X-Gateway: secret", "AUTHORIZATION: Bearer secret\nX: secret"])
async def test_another_address_gets_only_the_key_named_for_it(
    api, custom, server, http, signed_in, monkeypatch
):
    for provider in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{provider}_CUSTOM_HEADERS", custom)
    assert "secret" not in json.dumps(await headers_sent(server, api, http))
    monkeypatch.setenv("MY_KEY", "sk-mine\r\n")
    headers = await headers_sent(server, api, http, api_key_env="MY_KEY")
    assert headers["authorization"] == "Bearer sk-mine"
    assert "secret" not in json.dumps(headers)


async def test_the_providers_own_base_url_variable_gets_its_key(
    api, server, http, signed_in, monkeypatch
):
    provider = "ANTHROPIC" if api == "anthropic" else "OPENAI"
    monkeypatch.setenv(f"{provider}_BASE_URL", f"{server.url}/")
    headers = await headers_sent(server, api, http)
    assert headers["authorization"] == f"Bearer secret-{provider}-API_KEY"
    assert headers["x-gateway"] == "secret-gateway"


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        (None, True),
        ("https://API.openai.com:443/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example.com/v1", False),
        ("https://api.openai.com@example.com/v1", False),
        ("https://api.anthropic.com", False),
    ],
)
def test_only_the_provider_itself_counts_as_the_provider(url, sent, signed_in):
    key = resolve_destination(ModelSettings(model="openai:m", base_url=url)).key
    assert key == ("secret-OPENAI-API_KEY" if sent else NO_KEY)


async def test_a_missing_key_is_named(api, server, http, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path))
    with pytest.raises(ConfigError, match="_API_KEY"):
        Model(ModelSettings(model=f"{api}:m"), http)
    with pytest.raises(ConfigError, match="MY_KEY"):
        Exchange(server, f"{api}:m", http, api_key_env="MY_KEY")
    server.play([Fail(401)])
    with pytest.raises(ModelError, match=r"sent no key.*--api-key-env"):
        await Exchange(server, f"{api}:m", http).ask()


URL = 'base_url = "http://127.0.0.1:9"'
KEY = 'api_key_env = "OPENAI_API_KEY"'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TOOLCELL_CONFIG", raising=False)
    return lambda text: (tmp_path / "toolcell.toml").write_text(
        f'[agents.a]\nmodel = "openai:m"\n{text}'
    )


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        (f"{URL}\n{KEY}", {}),
        (KEY, {}),
        (URL, {"api_key_env": "OPENAI_API_KEY"}),
        (f'fallback = {{ model = "openai:n", {URL}, {KEY} }}', {}),
        (f'delegates = ["b"]\n[agents.b]\n{URL}\n{KEY}', {"model": "openai:n"}),
    ],
)
def test_the_current_folders_file_directs_a_key_only_once_it_is_named(
    text, overrides, write, monkeypatch
):
    write(text)
    with pytest.raises(ConfigError, match="toolcell trust"):
        named_settings("a", **overrides)
    monkeypatch.setenv("TOOLCELL_CONFIG", "toolcell.toml")
    assert named_settings("a", **overrides).key_variables == {"OPENAI_API_KEY"}


def test_a_named_agents_local_server_gets_no_key(write, signed_in, monkeypatch):
    write(URL)
    monkeypatch.setenv("TOOLCELL_CONFIG", "toolcell.toml")
    assert resolve_destination(named_settings("a")).key == NO_KEY


def test_a_key_does_not_follow_to_another_address(write, monkeypatch):
    write(f'{KEY}\ndelegates = ["near", "far"]\n[agents.near]\n[agents.far]\n{URL}')
    monkeypatch.setenv("TOOLCELL_CONFIG", "toolcell.toml")
    near, far = named_settings("a").delegates
    assert (near.api_key_env, far.api_key_env) == ("OPENAI_API_KEY", None)
    assert named_settings("a", base_url="http://127.0.0.1:8").api_key_env is None
