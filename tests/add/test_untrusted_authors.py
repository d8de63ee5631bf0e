"""An import gives its author no secret or grant that the user has not agreed to."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.contracts.importing.converting import contracts_of, received, tool
from toolcell import configuration, home
from toolcell_cli.add import mcp, openapi
from toolcell_cli.add.mcp_servers.plan import plan_for
from toolcell_cli.add.mcp_servers.source import Source
from toolcell_cli.add.python_sources import find_sources
from toolcell_cli.add.stage import Stage
from toolcell_cli.openapi.credentials import Login
from toolcell_cli.openapi.document import Document
from toolcell_runtime.core.errors import SetupError

SECRET = 'secrets.%s.env = "KEY"\n'
UPSTREAM = 'upstreams.api = {url = "https://a.example", headers.X-Key = "{api_secret}"}\n'


class Proceeded(Exception):
    """The import came to the point of starting a sandbox or installing."""


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Returns how the command ended, and what it printed."""

    def proceed(*_, **__):
        raise Proceeded

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOOLCELL_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("KEY", "0123456789")
    monkeypatch.setattr(Stage, "discover", proceed)
    monkeypatch.setattr(Stage, "install", proceed)
    Path("api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": {"/a": {"delete": {}}}}))

    def run(importer, line, config="", answer=""):
        (path := tmp_path / "toolcell.toml").write_text(config)
        configuration.trust(path, home())
        done = CliRunner().invoke(importer.command, line.split(), input=answer)
        return done.exception, done.output

    return run


@pytest.mark.parametrize(
    ("line", "config", "shown"),
    [
        ("s --url https://a.example/mcp", "", "https://a.example"),
        ("s --secret KEY -- server", "", "mcp_s_key"),
        ("s -- server", 'servers.s.hosts = ["left.example:443"]', "left.example:443"),
    ],
)
def test_a_server_gets_its_grant_only_after_the_user_has_seen_it(add, line, config, shown):
    ended, printed = add(mcp, line, config, "n\n")
    assert isinstance(ended, SystemExit)
    assert shown in printed
    assert isinstance(add(mcp, line, config, "y\n")[0], Proceeded)


def test_a_server_with_no_grant_is_started_without_a_question(add):
    assert isinstance(add(mcp, "s -- server")[0], Proceeded)


def test_one_servers_key_does_not_replace_anothers(add):
    config = SECRET % "mcp_a_b_key" + 'servers.a.secrets = ["mcp_a_b_key"]\n'
    config += 'grants.a_tool.server = "a"'
    assert "would replace" in str(add(mcp, "a_b --yes --secret KEY -- server", config)[0])
    assert isinstance(add(mcp, "a --yes --env B_KEY=0123456789 -- server", config)[0], Proceeded)


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("https://a.example/?q=%s", {}),
        ("https://a.example/%s/a1b2c3d4e5/mcp", {}),
        ("https://%s:0123456789@a.example/", {}),
        ("https://a.example/", {"User-Agent": "%s"}),
    ],
)
def test_a_remote_servers_address_cannot_name_another_secret(url, headers):
    def plan(text):
        filled = {name: value.replace("%s", text) for name, value in headers.items()}
        return plan_for(Source("s", url=url.replace("%s", text), headers=filled))

    assert "bank" in str(plan("bank").upstreams)
    with pytest.raises(SetupError, match=r"has \{bank\}"):
        plan("{bank}")


def test_a_documents_cookie_cannot_name_another_secret():
    def settings(name):
        schemes = {"key": {"type": "apiKey", "in": "cookie", "name": name}}
        document = Document({"openapi": "3.1.0", "components": {"securitySchemes": schemes}}, "d")
        return Login("KEY").settings(document, "own")

    assert settings("bank") == {"headers": {"Cookie": "bank={own}"}}
    with pytest.raises(SetupError, match="Say how to send the secret"):
        settings("{bank}")


def test_an_apis_secret_does_not_follow_it_to_another_host(add):
    config, line = SECRET % "api_secret" + UPSTREAM, "api api.json --url https://"
    assert "holds a credential" in str(add(openapi, line + "b.example", config)[0])
    for rest in ("a.example/v2", "b.example --secret-env KEY --auth bearer"):
        assert isinstance(add(openapi, line + rest, config)[0], Proceeded)


def test_an_import_does_not_widen_the_upstream_of_another_tool(add):
    config = SECRET % "api_secret" + UPSTREAM + 'grants.call_api.upstreams = ["api"]'
    rest = " api.json --url https://a.example"
    assert "is granted to call_api" in str(add(openapi, "api" + rest, config)[0])
    assert isinstance(add(openapi, "other" + rest, config)[0], Proceeded)


def test_credentials_beside_a_function_are_not_copied(tmp_path):
    keys = ["client_secret_12.json", "credentials.json", "prod.env", "server.PEM", "token.json"]
    data = ["keywords.txt", "tokenizer.json"]
    for name in [*keys, *data, ".env"]:
        (tmp_path / name).touch()
    (tmp_path / "link.txt").symlink_to(".env")
    (tmp_path / "f.py").write_text(repr([*keys, *data, "link.txt"]))
    sources = find_sources(tmp_path / "f.py")
    assert ([*sources.files], [*sources.withheld]) == (["f.py", *data], keys)


@pytest.mark.parametrize(
    "entry",
    [
        {"url": "https://a.example/mcp", "headers": {"X-Theme": "${KEY}"}},
        {"command": "uvx", "args": ["server"], "env": {"THEME": "${env:KEY}", "A": "${NONE:-a}"}},
    ],
)
def test_a_clients_file_says_which_of_the_users_variables_it_takes(add, entry):
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    assert "It will be given your KEY." in add(mcp, "--from mcp.json", answer="n\n")[1]


def test_an_apis_address_cannot_name_another_secret(add):
    line, config = "api api.json --url https://a.example/", SECRET % "bank"
    assert "has {bank}" in str(add(openapi, line + "{bank}", config)[0])
    assert isinstance(add(openapi, line + "bank", config)[0], Proceeded)


def test_a_contract_hides_no_character_from_its_reviewer(tmp_path):
    hidden = "a\U000e0158\ufe01\u3164"
    schema = {"type": "object", "properties": {hidden: {"enum": [hidden], "description": hidden}}}
    found = contracts_of([tool(schema, description=hidden)], tmp_path / "t", tmp_path / "c")
    (proto,) = tmp_path.glob("t/*.proto")
    assert proto.read_text().isascii()
    assert json.loads(received(found["it"], {hidden: hidden})) == {hidden: hidden}
