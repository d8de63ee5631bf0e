"""toolcell-client installs where applications run, and works at both ends of its version ranges."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.installs import CACHE, conda_programs, python_environment, uv

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
PROJECT = ROOT / "client/pyproject.toml"
PROGRAM = """
import asyncio, importlib, pkgutil
import toolcell, toolcell.v1
from toolcell.integrations.toolbox import Toolbox

for stub in pkgutil.iter_modules(toolcell.v1.__path__):
    importlib.import_module(f"toolcell.v1.{stub.name}")

code = {"code": "print(6*7)"}
with toolcell.Client() as client:
    assert f"{client.call('run_python', code).outcome}" == "OK"
    assert toolcell.FileChunk("b", b"x") in client.stream(
        "run_shell", {"command": "cp a b"}, files={"a": b"x"}
    )
    assert "42" in asyncio.run(Toolbox(client).arun("run_python", code)).text
    try:
        client.get_call("missing")
    except toolcell.RpcError as error:
        print(error.code.name, bool(error.reason))

async def main():
    async with toolcell.AsyncClient() as client:
        print((await client.call("run_python", code)).stdout)

asyncio.run(main())
"""
# Frameworks must not report their use from a test.
NO_TELEMETRY = {"CREWAI_DISABLE_TELEMETRY": "true", "OTEL_SDK_DISABLED": "true"}


def assert_it_works(python, site, first=""):
    env = {"TOOLCELL_ADDRESS": site.address, "HOME": str(site.folder), **NO_TELEMETRY}
    output = subprocess.check_output([python, "-c", first + PROGRAM], env=env, cwd=site.folder)
    assert output.decode().splitlines() == ["NOT_FOUND True", "b'42\\n'"]


def resolve(*options):
    return uv(
        "pip", "compile", "--quiet", "--no-header", "--no-annotate", *options, PROJECT
    ).split()


@pytest.mark.parametrize(
    "platform",
    [
        "x86_64-unknown-linux-musl",
        "aarch64-unknown-linux-musl",
        "x86_64-pc-windows-msvc",
        "aarch64-apple-darwin",
    ],
)
def test_it_is_at_most_eight_packages_and_needs_no_compiler(platform):
    options = ["--python-platform", platform, "--python-version", "3.10", "--only-binary", ":all:"]
    assert 1 < len(["toolcell-client", *resolve(*options)]) <= 8


@pytest.mark.parametrize(("end", "version"), [("lowest-direct", "3.10"), ("highest", "3.14")])
def test_it_works_at_each_end_of_its_ranges(end, version, client_wheel, site):
    interpreter = conda_programs(f"python={version}") / "python"
    pins = resolve("--resolution", end, "--python", interpreter)
    testing = ["pytest", "pytest-asyncio"]
    python = python_environment(CACHE / end, client_wheel, *pins, *testing, python=interpreter)
    assert_it_works(python, site)
    # These tests depend on a private attribute of gRPC's channel, which could change.
    tests = Path(__file__).with_name("test_connection_errors.py")
    alone = ["--noconftest", "--config-file", PROJECT, "-p", "no:cacheprovider"]
    command = [python, "-m", "pytest", *alone, "--asyncio-mode", "auto", tests]
    # An old grpcio looks at an idle connection only this often, by default every 5 s.
    env = {"GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS": "20"}
    subprocess.check_call(command, cwd=site.folder, env=env)


@pytest.mark.parametrize(
    ("requirement", "module"),
    [
        ("crewai==1.15.44", "crewai"),
        ("langchain-mcp-adapters==0.3.2", "langchain_mcp_adapters.client"),
        ("openai-agents==0.30.0", "agents"),
        ("pydantic-ai==2.85.0", "pydantic_ai"),
    ],
)
def test_it_works_beside_a_framework(requirement, module, client_wheel, site):
    python = python_environment(CACHE / "beside", client_wheel, requirement)
    assert_it_works(python, site, first=f"import {module}")


def test_the_client_installs_from_a_git_url(site, tmp_path):
    url = f"toolcell-client @ git+{ROOT.as_uri()}#subdirectory=client"
    assert_it_works(python_environment(tmp_path, url), site)


def test_the_whole_installs_from_a_git_url_and_refuses_another_client(tmp_path):
    python = python_environment(tmp_path / "env", "--no-deps", f"toolcell @ git+{ROOT.as_uri()}")
    [packages] = python.parents[1].glob("lib/*/site-packages")
    assert (packages / "toolcell/proto/toolcell/v1/tool.proto").is_file()

    other = tmp_path / "client"
    shutil.copytree(PROJECT.parent, other, symlinks=True)
    (other / PROJECT.name).write_text(
        re.sub(r'version = "\d', 'version = "99', PROJECT.read_text())
    )
    uv("pip", "install", "--quiet", "--python", python, other)
    loaded = subprocess.run([python, "-c", "import toolcell"], capture_output=True, text=True)
    assert "pip uninstall toolcell toolcell-client" in loaded.stderr
