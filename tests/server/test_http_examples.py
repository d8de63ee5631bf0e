"""The HTTP guide's commands and the JavaScript example give the output that they show."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.actions import token_for
from tests.e2e.test_docs import BLOCK, ROOT
from tests.harness import TOOLCELL, free_port, serving
from toolcell_runtime.server.http.routes import ROUTES

GUIDE = (ROOT / "docs/guides/http.md").read_text()


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    address = f"127.0.0.1:{free_port()}"
    [config] = [text for _, title, text in BLOCK.findall(GUIDE) if title == "toolcell.toml"]
    config = "sandbox.warm = 1\n" + config.replace("127.0.0.1:8080", address)
    with serving(tmp_path_factory.mktemp("guide"), config) as rt:
        rt.url = f"http://{address}"
        yield rt


def test_the_curl_examples_print_what_the_guide_shows(rt):
    script = "".join(text for language, _, text in BLOCK.findall(GUIDE) if language == "sh")
    script = script.replace("http://127.0.0.1:8080", rt.url)
    path = f"{Path(TOOLCELL).parent}{os.pathsep}{rt.env['PATH']}"
    printed = subprocess.check_output(
        ["bash", "-eo", "pipefail", "-c", script],
        env=rt.env | {"PATH": path, "no_proxy": "127.0.0.1"},
        cwd=rt.folder,
        text=True,
    )
    assert printed.splitlines() == re.findall(r"^# (.*)", script, re.MULTILINE)


def test_the_javascript_example_runs(rt):
    env = rt.env | {"TOOLCELL_URL": rt.url, "TOOLCELL_TOKEN": token_for(rt, "app")}
    printed = subprocess.check_output(["node", ROOT / "examples/node/main.mjs"], env=env, text=True)
    tools, *rest = printed.splitlines()
    assert tools.startswith("tools: calculate, ")
    assert rest == [
        "call: OK 42",
        "stream: CANCELLED",
        r'file: sorted.txt "a\nb\n"',
        "workspace: 42",
        "error: 404 CALL_NOT_FOUND",
    ]


def test_the_reference_lists_every_route():
    rows = re.findall(
        r"^\| `(\w+) (/\S+)` \| (.+?) \|", (ROOT / "docs/reference/http.md").read_text(), re.M
    )
    listed = {(verb, path, rpc) for verb, path, rpcs in rows for rpc in re.findall(r"\w+", rpcs)}
    assert listed == {(route.verb, route.path, route.rpc) for route in ROUTES}
