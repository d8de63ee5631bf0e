"""What `toolcell add mcp` makes of command lines and desktop clients' files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell.mcp_results import readable_result
from toolcell_cli.add.keys import looks_secret
from toolcell_cli.add.mcp_servers.definitions import tool_name
from toolcell_cli.add.mcp_servers.desktop_file import read_servers
from toolcell_cli.add.mcp_servers.plan import plan_for
from toolcell_cli.add.mcp_servers.source import Source, without_launcher
from toolcell_images.guest.api.toolcell_mcp.drift import differences
from toolcell_runtime.core.errors import SetupError

KEY = "abcdEFGH-ijkl"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("uvx a@1.2 -v x", {"pip": ("a==1.2",), "command": ("a", "-v", "x")}),
        ("/bin/uvx -p 3.12 --with b a[c]@latest", {"pip": ("a[c]", "b"), "command": ("a",)}),
        ("uv tool run --from a==1 run-a", {"pip": ("a==1",), "command": ("run-a",)}),
        ("npx -y @s/a@1 -y", {"npm": ("@s/a@1",), "command": ("npx", "@s/a", "-y")}),
        ("cmd /c npx.cmd -y -p a run-a", {"npm": ("a",), "command": ("run-a",)}),
        (
            "npx mcp-remote https://a.example/mcp --header A:b",
            {"url": "https://a.example/mcp", "headers": {"A": "b"}},
        ),
        (
            "docker run -i --rm -e A=b mcp/a --rm",
            {
                "image": "mcp/a",
                "command": ("--rm",),
                "uses_entrypoint": True,
                "environment": {"A": "b"},
            },
        ),
        ("python3 -m a", {"command": ("python3", "-m", "a")}),
    ],
)
def test_a_launcher_becomes_what_it_would_fetch(line, expected):
    assert without_launcher(Source("s", tuple(line.split()))) == Source("s", **expected)


def test_an_option_with_no_equivalent_is_named():
    with pytest.raises(SetupError, match="option -v has no equivalent"):
        without_launcher(Source("s", ("docker", "run", "-v", "/:/host", "a")))


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("BRAVE_API_KEY", KEY, True),
        ("GITHUB_PAT", KEY, True),
        ("DB_PASS", KEY, True),
        ("DATABASE_URL", "postgresql://ana:pw@db/shop", True),
        ("OPENAPI_MCP_HEADERS", '{"Authorization": "Bearer ntn_abcdefgh"}', True),
        ("ANYTHING", "ghp_16C7e42F292c6912E7710c838347Ae178B4a", True),
        ("DATABASE_URL", "postgresql://db/shop", False),
        ("AUTH_URL", "https://login.example.com/a", False),
        ("MAX_TOKENS", "4096", False),
        ("USE_API_KEY", "false", False),
        ("MEMORY_FILE_PATH", "/tmp/work/memory.json", False),
    ],
)
def test_keys_are_told_from_settings(name, value, secret):
    assert looks_secret(name, value) == secret


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "uvx", "args": ["a"], "env": {"API_KEY": KEY}},
        {"command": "uvx", "args": ["a", "--with=${API_KEY}"], "env": {"API_KEY": KEY}},
        {"command": "uvx", "args": ["a", "--api-key", KEY]},
        {"command": "uvx", "args": ["a", f"--token={KEY}"]},
        {"command": "npx", "args": ["a", f"postgresql://ana:{KEY}@db/shop"]},
        {"url": "https://a.example/mcp", "headers": {"X-Anything": KEY}},
        {"serverUrl": f"https://a.example/mcp?apiKey={KEY}"},
        {"url": f"https://ana:{KEY}@a.example/mcp"},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_goes_only_to_a_secret(tmp_path, entry, encoding):
    path = tmp_path / "desktop.json"
    path.write_text(json.dumps({"mcpServers": {"My Server": entry}}), encoding)
    plan = plan_for(read_servers(path)["My_Server"])
    [secret] = plan.secrets.values()
    assert KEY in secret
    assert KEY not in json.dumps([plan.server, plan.files, plan.grant, plan.upstreams])


def test_comments_and_trailing_commas_are_read_as_vs_code_reads_them(tmp_path):
    (path := tmp_path / "mcp.json").write_text(
        r"""{ // "a comment
        "servers": {
            /* "old": {"command": "uvx", "args": ["old"]}, */
            "a": {"command": "uvx", "args": ["a", "http://b/*c*/", "\",]", "d\\",], /**/ },
        },}"""
    )
    [(name, source)] = read_servers(path).items()
    assert (name, source.command) == ("a", ("a", "http://b/*c*/", '",]', "d\\"))
    path.write_text('/*\n*/{"servers": ?}')
    with pytest.raises(SetupError, match="line 2 column 15"):
        read_servers(path)


@given(st.text(st.sampled_from('"\\/*,]} \na')))
def test_plain_json_is_read_unchanged(tmp_path_factory, word):
    path = tmp_path_factory.getbasetemp() / "plain.json"
    path.write_text(json.dumps({"servers": {"a": {"command": "uvx", "args": ["a", word]}}}))
    assert read_servers(path)["a"].command == ("a", word)


def test_a_server_is_not_imported_without_the_variables_of_its_env_file(tmp_path):
    entry = {"command": "uvx", "args": ["a"], "envFile": ".env"}
    (path := tmp_path / "mcp.json").write_text(json.dumps({"servers": {"a": entry}}))
    assert '"envFile" is not read' in str(read_servers(path)["a"])


WORDS = st.sampled_from(["uvx", "npx", "docker", "run", "-e", "--", "-p", "a", "${A}", "", "@"])
ENTRIES = st.dictionaries(
    st.sampled_from(["command", "args", "env", "url", "headers", "type"]),
    WORDS | st.lists(WORDS, max_size=5) | st.dictionaries(WORDS, WORDS) | st.none(),
)


@given(ENTRIES | WORDS)
def test_any_entry_gives_a_plan_or_a_reason(tmp_path_factory, entry):
    path = tmp_path_factory.getbasetemp() / "desktop.json"
    path.write_text(json.dumps({"mcpServers": {"a": entry}}))
    source = read_servers(path)["a"]
    assert isinstance(source, SetupError) or plan_for(source).name == "a"


def test_names_fit_the_model_apis():
    assert tool_name("fs", "files.readAll") == "fs_files_readAll"
    long = {tool_name("fs", "a" * 100 + end) for end in "12"}
    assert [len(name) for name in long] == [64, 64]


def test_the_order_of_a_set_is_no_change():
    accepted = {"s_a": {"name": "a", "inputSchema": {"required": ["x", "y"]}}}
    assert not differences(accepted, {"a": {"name": "a", "inputSchema": {"required": ["y", "x"]}}})
    assert differences(accepted, {"a": {"name": "a", "inputSchema": {"required": ["y"]}}})


def test_a_model_reads_each_part_of_a_result_once():
    def result(text, structured):
        return {"content": [{"type": "text", "text": text}], "structuredContent": structured}

    assert readable_result(result("Hi", {"result": "Hi"})) == {"content": "Hi"}
    assert readable_result(result('{"a": 1}', {"a": 1})) == {"structured": {"a": 1}}
    assert readable_result(result("Hi", {"a": 1})) == {"content": "Hi", "structured": {"a": 1}}
