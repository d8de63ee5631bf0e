"""A key in a remote server's path is stored only in a secret file."""

import socket
import threading

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer

from tests.harness import eventually
from tests.mcp_servers.conftest import add
from toolcell import Outcome
from toolcell_cli.add.mcp_servers.plan import plan_for
from toolcell_cli.add.mcp_servers.source import Source

KEY = "Zk3vQ9xT-41b7-LmW2pR8s"


@pytest.mark.parametrize(
    ("path", "base", "rest", "keys"),
    [
        (f"/s/{KEY}/mcp", "/s/{mcp_s_path}", "/mcp", [KEY]),
        (f"/{KEY}", "/{mcp_s_path}", "", [KEY]),
        ("/YWJjZA%3D%3D/", "/{mcp_s_path}", "/", ["YWJjZA=="]),
        ("/qwfpgjluyarstdh/mcp", "/{mcp_s_path}", "/mcp", ["qwfpgjluyarstdh"]),
        ("/token/swordfish", "/token/{mcp_s_path}", "", ["swordfish"]),
        (f"/12345678/a/{KEY}", "/{mcp_s_path}/a/{mcp_s_path_1}", "", ["12345678", KEY]),
        ("/v1alpha1/2025-06-18/streamable-http", "", "/v1alpha1/2025-06-18/streamable-http", []),
        ("", "", "/", []),
    ],
)
def test_segments_that_may_be_keys_become_secrets(path, base, rest, keys):
    plan = plan_for(Source("s", url=f"https://a.example{path}"))
    upstream = plan.upstreams["mcp_s"]
    assert (upstream["url"], upstream["paths"]) == (f"https://a.example{base}", [rest])
    assert [*plan.secrets.values()] == keys


@pytest.fixture(params=[f"/api/mcp/s/{KEY}/mcp", f"/mcp/{KEY}"], ids=["middle", "end"])
def url(request):
    remote = MCPServer("remote")

    @remote.tool()
    def where() -> str:
        return request.param

    app = remote.streamable_http_app(streamable_http_path=request.param)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}{request.param}"
        server.should_exit = True
        thread.join()


def test_only_secret_files_hold_the_key(site, url):
    name = "middle" if url.endswith("/mcp") else "end"
    done = add(site, name, "--url", url)
    ran = site.client().call(f"{name}_where")
    assert ran.outcome is Outcome.OK, ran.error
    assert url.endswith(ran.result["structuredContent"]["result"].replace("[secret]", KEY))
    assert KEY not in done.stdout + done.stderr + repr(ran)
    stored = {file: file.read_bytes() for file in site.folder.rglob("*") if file.is_file()}
    assert any(ran.call_id.encode() in data for file, data in stored.items() if ".db" in file.name)
    holders = {file.parent for file, data in stored.items() if KEY.encode() in data}
    assert holders == {site.home / "secrets"}
