"""Real servers from PyPI, a package from an npm registry on loopback, and a prebuilt image."""

import asyncio
import http.server
import io
import json
import shlex
import subprocess
import tarfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.harness import serving
from tests.mcp_servers.conftest import SOURCE, add
from tests.orchestrator.scripted import Say, ScriptedModel, call
from tests.orchestrator.servers.processes import mcp_over_stdio
from toolcell import Outcome

pytestmark = pytest.mark.integration

NEW_REPOSITORY = "git init -q . && echo a > a.txt && exec mcp-server-git"
SERVERS = {
    "time": "--pip mcp-server-time==2026.10.19 --pip mcp==2.4.1 -- mcp-server-time"
    " --local-timezone UTC",
    "git": "--pip mcp-server-git==2026.10.19 --pip mcp==2.4.1 --apt git -- sh -c",
    "fetch": "--pip mcp==2.4.1 --host {web} -- uvx mcp-server-fetch@2026.10.24 --allow-private-ips",
    "sqlite": "--pip mcp-server-sqlite==2025.4.25 --pip mcp==1.30.0 -- mcp-server-sqlite"
    " --db-path data.db",
    "excel": "--pip excel-mcp-server==2.2.2 --pip mcp==2.4.1 -- excel-mcp-server stdio"
    " --allow-dir .",
}
SHEET = {"path": "b.xlsx", "sheet": "Sheet1"}
ROWS = [["n", 6], [True, None], ["x", "=B1*7"]]


def samples(server, web):
    """The calls to make, and what the last one's answer holds once spaces are taken out."""
    zones = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    return {
        "time": ({"convert_time": zones}, "+9.0h"),
        "git": ({"git_add": {"repo_path": ".", "files": ["a.txt"]}}, "Filesstagedsuccessfully"),
        "fetch": ({"fetch": {"url": f"http://{web}/a.txt"}}, "Thestub'sbody"),
        "sqlite": (
            {
                "create_table": {"query": "CREATE TABLE t(n INTEGER)"},
                "write_query": {"query": "INSERT INTO t VALUES (40),(2)"},
                "read_query": {"query": "SELECT sum(n) AS total FROM t"},
            },
            "[{'total':42}]",
        ),
        "excel": (
            {
                "create_workbook": {"path": "b.xlsx"},
                "write_range": SHEET | {"at": "A1", "rows": ROWS},
                "read_range": SHEET,
            },
            '[["n",6],[true],["x",42]]',
        ),
    }[server]


@contextmanager
def web_server(pages):
    class Pages(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = pages.get(self.path.lower())
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(body or b"")

    with ExitStack() as stack:
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pages))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        yield f"127.0.0.1:{server.server_port}"


@pytest.fixture(scope="module")
def web():
    with web_server({"/a.txt": b"The stub's body"}) as address:
        yield address


@pytest.mark.parametrize("server", SERVERS)
def test_a_real_server_answers_through_grpc_an_agent_and_mcp(site, web, server):
    words = SERVERS[server].format(web=web).split()
    done = add(site, server, *words, *([NEW_REPOSITORY] if server == "git" else []))
    assert "Skipped" not in done.stderr
    assert site.cli("check").returncode == 0
    calls, expected = samples(server, web)
    calls = {f"{server}_{tool}": arguments for tool, arguments in calls.items()}
    answers = []

    with site.client().workspace(next(iter(calls))) as workspace:
        for tool, arguments in calls.items():
            ran = workspace.call(tool, arguments)
            assert ran.outcome is Outcome.OK, ran.error
    answers.append(ran.result["content"][0]["text"])

    script = [Say(calls=[call(tool, **arguments)]) for tool, arguments in calls.items()]
    with ScriptedModel([*script, Say("Done.")]) as model:
        env = {"TOOLCELL_MODEL": "openai:m", "TOOLCELL_BASE_URL": model.url}
        asked = site.cli("ask", "Go.", env=env)
    assert asked.returncode == 0, asked.stderr
    answers.append(model.requests[-1].results[-1])

    async def through_mcp():
        async with mcp_over_stdio(site) as host:
            results = [await host.call_tool(tool, arguments) for tool, arguments in calls.items()]
        return results[-1].content[0].text

    answers.append(asyncio.run(through_mcp()))
    for answer in answers:
        assert expected in "".join(answer.split())


def test_the_guides_first_example_works(tmp_path):
    guide = (Path(__file__).parents[2] / "docs/guides/import-mcp.md").read_text()
    with serving(tmp_path) as site:
        for line in guide.partition("```sh\n")[2].partition("```")[0].splitlines():
            done = site.cli(*shlex.split(line)[1:], input="y\n")
            assert done.returncode == 0, done.stderr
    assert "+09:00" in done.stdout


def test_an_unpinned_server_that_dies_is_reported_with_its_stderr(site):
    command = ["--", "uvx", "mcp-server-sqlite@2025.4.25", "--db-path", "data.db"]
    done = site.cli("add", "mcp", "broken", "--yes", *command)
    assert done.returncode == 1 and "no attribute 'list_resources'" in done.stderr


NODE_SERVER = """#!/usr/bin/env node
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method } = JSON.parse(line);
  const result = {
    "initialize": { protocolVersion: "2025-06-18", capabilities: {} },
    "tools/list": { tools: [{ name: "installed", inputSchema: { type: "object" } }] },
    "tools/call": { content: [{ type: "text", text: require("./installed.json").join() }] },
  }[method];
  if (result) console.log(JSON.stringify({ jsonrpc: "2.0", id, result }));
});
"""
# It records the network interfaces that it finds.
INSTALL_SCRIPT = """
const names = Object.keys(require("os").networkInterfaces());
require("fs").writeFileSync("installed.json", JSON.stringify(names), { flag: "wx" });
"""


def test_an_npm_package_is_installed_and_its_script_has_no_network(tmp_path):
    manifest = {
        "name": "@example/server",
        "version": "1.0.0",
        "bin": {"example-mcp": "index.js"},
        "scripts": {"postinstall": "node install.js"},
    }
    files = {"package.json": json.dumps(manifest), "index.js": NODE_SERVER}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in (files | {"install.js": INSTALL_SCRIPT}).items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    pages = {"/server.tgz": buffer.getvalue()}
    with web_server(pages) as registry:
        version = manifest | {"dist": {"tarball": f"http://{registry}/server.tgz"}}
        listing = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        pages["/@example%2fserver"] = json.dumps(listing | {"name": manifest["name"]}).encode()
        with serving(tmp_path, f'[images]\nnpm_registry = "http://{registry}"\n') as site:
            add(site, "node", "--", "npx", "-y", "@example/server")
            ran = site.client().call("node_installed")
    assert ran.result == {"content": [{"type": "text", "text": "lo"}]}, ran.error


def test_an_image_runs_by_its_own_entry_point(site, tmp_path):
    base, name = site.status().tools[0].image, f"toolcell-test/{tmp_path.parent.name}"
    (tmp_path / "server.py").write_text(SOURCE)
    steps = ["COPY server.py /app/", "WORKDIR /app", 'ENTRYPOINT ["python3", "server.py"]']
    (tmp_path / "Dockerfile").write_text("\n".join([f"FROM {base}", *steps]))
    build = ["docker", "build", "--quiet", "--tag", name, tmp_path]
    subprocess.run(build, check=True, env=site.env | {"DOCKER_BUILDKIT": "0"})
    try:
        add(site, "boxed", "--", "docker", "run", "-i", "--rm", name, "stdio")
        ran = site.client().call("boxed_echo")
        assert json.loads(ran.result["content"][0]["text"])["argv"] == ["stdio"]
    finally:
        subprocess.run(["docker", "rmi", name], check=True)
