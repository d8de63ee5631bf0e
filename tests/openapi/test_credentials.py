"""Importing an API that uses OAuth client credentials, or has a key in its URL."""

import json
import tomllib
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from click.testing import CliRunner

from tests.egress.servers import http_server, reply
from tests.harness import Site
from toolcell import configuration, home
from toolcell_cli.add import openapi
from toolcell_cli.add.stage import Stage
from toolcell_cli.config_editing import merged

KEY, UUID = "k3y9Zq81LmXw4f9Q", "0f8fad5b-d9cb-469f-a165-70867728950e"
CLIENT = "--client-id app --secret-env KEY"


def document(token_url="/oauth/token"):
    flows = {"clientCredentials": {"tokenUrl": token_url, "scopes": {}}}
    writes = {"operationId": "write", "security": [{"login": ["write"]}, {"login": ["admin"]}]}
    return {
        "openapi": "3.1.0",
        "servers": [{"url": "https://api.example/RestService2"}],
        "components": {"securitySchemes": {"login": {"type": "oauth2", "flows": flows}}},
        "security": [{"login": ["read"]}],
        "paths": {"/a": {"get": {"operationId": "read"}, "post": writes}},
    }


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Returns the upstream that would be installed and the secrets to keep, or else the error."""
    installed = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOOLCELL_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setattr(Stage, "install", lambda *_, **given: installed.append(given))

    def run(line, content=None, config=""):
        Path("api.json").write_text(json.dumps(content or document()))
        (path := tmp_path / "toolcell.toml").write_text(config)
        configuration.trust(path, home())
        done = CliRunner().invoke(openapi.command, f"api api.json {line}".split())
        if done.exception:
            return f"{done.exception}{done.output}"
        values = merged(tomllib.loads(config), installed[-1]["settings"])
        return values["upstreams"]["api"], installed[-1]["secrets"]

    return run


def test_the_flow_gives_the_token_url_and_the_operations_give_the_scopes(add):
    upstream, secrets = add(f"--url https://api.example {CLIENT}")
    assert secrets == {"api_secret": KEY}
    assert upstream["oauth"] == {
        "token_url": "https://api.example/oauth/token",
        "client_id": "app",
        "client_secret": "{api_secret}",
        "scopes": ["read", "write"],
    }
    for options, scopes in (("--only read", ["read"]), ("--scope a --scope b", ["a", "b"])):
        assert add(f"--url https://api.example {CLIENT} {options}")[0]["oauth"]["scopes"] == scopes


def test_swaggers_application_flow_is_the_same(add):
    scheme = {"type": "oauth2", "flow": "application", "tokenUrl": "https://api.example/t"}
    content = {"swagger": "2.0", "securityDefinitions": {"s": scheme}, "paths": {"/a": {"get": {}}}}
    upstream, _ = add(f"--url https://api.example {CLIENT} --auth s", content)
    assert upstream["oauth"]["token_url"] == "https://api.example/t"


@pytest.mark.parametrize(
    "named", ["https://login.example/t", "//login.example/t", "https://api.example@login.example/"]
)
def test_only_the_user_can_send_the_clients_secret_to_another_host(add, named):
    line = f"--url https://api.example {CLIENT}"
    assert "give it as --token-url" in add(line, document(named))
    upstream, _ = add(f"{line} --token-url https://login.example/t", document(named))
    assert upstream["oauth"]["token_url"] == "https://login.example/t"


def test_a_client_replaces_a_token_and_a_token_a_client(add):
    config = 'secrets.api_secret.env = "KEY"\n[upstreams.api]\nurl = "https://api.example"\n'
    bearer = 'headers.Authorization = "Bearer {api_secret}"'
    upstream, _ = add(f"--url https://api.example {CLIENT}", config=config + bearer)
    assert (upstream["headers"], "oauth" in upstream) == ({}, True)
    client = (
        'oauth = {token_url = "https://a.example", client_id = "a", client_secret = "{api_secret}"}'
    )
    upstream, _ = add("--url https://api.example --secret-env KEY", config=config + client)
    assert (list(upstream["headers"]), "oauth" in upstream) == (["Authorization"], False)


@pytest.mark.parametrize(
    ("rest", "path", "query", "keys"),
    [
        (f"/bot{KEY}/v1", "/{api_url_1}/v1", None, [f"bot{KEY}"]),
        (
            f"/v1?appid={UUID}&units=metric",
            "/v1",
            {"appid": "{api_url_1}", "units": "metric"},
            [UUID],
        ),
        ("?api_key=lowercase", "/RestService2", {"api_key": "{api_url_1}"}, ["lowercase"]),
        (
            "/RestService2?api-version=2024-02-01",
            "/RestService2",
            {"api-version": "2024-02-01"},
            [],
        ),
    ],
)
def test_a_key_in_the_url_becomes_a_secret(add, rest, path, query, keys):
    upstream, secrets = add(f"--url https://api.example{rest}")
    assert (upstream["url"], upstream.get("query")) == (f"https://api.example{path}", query)
    assert list(secrets.values()) == keys


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--url https://api.example/?a={bank}", "Replace that with the value"),
        ("--url https://api.example/?a=%7Bbank%7D", "Replace that with the value"),
        ("--url https://api.example/{bank}", "Replace that with the value"),
        ("--url https://api.example/?key=short", "too few to mask"),
        (f"--url https://me:{KEY}@api.example/", "must hold no user"),
        (f"--url http://api.example/{KEY}", "in the clear"),
        ("--url https://api.example --client-id app", "Say where the secret is"),
        ("--url https://api.example --secret-env KEY --scope a", "with --client-id"),
        ("--url https://api.example --secret-env KEY --client-id {bank}", "cannot hold a brace"),
    ],
)
def test_a_mistake_is_named_without_the_key(add, line, cause):
    assert cause in (said := add(line))
    assert KEY not in said


def test_the_imported_tool_works_and_no_key_is_written_or_recorded(tmp_path):
    site = Site(tmp_path, "[sandbox]\nwarm = 0\n")
    (tmp_path / "api.json").write_text(json.dumps(document()))
    with http_server() as server:
        server.routes["/oauth/token"] = reply({"access_token": "the-access-token"})
        line = f"api api.json --url {server.url}/{KEY}/v1?appid={UUID} --only read {CLIENT} --yes"
        added = site.cli("add", "openapi", *line.split(), env={"KEY": "the-clients-secret"})
        assert added.returncode == 0, added.stderr
        site.start()
        try:
            call = site.client().call("api_read", {})
            shown = site.cli("audit", "show", call.call_id).stdout
        finally:
            site.stop()
    assert call.outcome == "OK", call.error
    asked, seen = server.requests
    assert dict(parse_qsl(asked.body.decode()))["scope"] == "read"
    assert seen.target == f"/{KEY}/v1/a?appid={UUID}"
    assert seen.headers["Authorization"] == "Bearer the-access-token"
    assert f"GET {server.host} /api_url_1/v1/a status=200" in shown
    written = [each.read_text() for each in (site.config, *(tmp_path / "tools/api").glob("*.*"))]
    everything = f"{written}{added.stdout}{call.result}{shown}{site.log()}"
    for secret in (KEY, UUID, "the-clients-secret", "the-access-token"):
        assert secret not in everything
