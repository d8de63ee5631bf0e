"""grpcurl and the Go example, against a live runtime."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import trustme

from tests.harness import TOOLCELL, serving

pytestmark = pytest.mark.interop

TYPED = "toolcell.tools.calculate.v1.CalculatorService/Calculate"
GO_OUTPUT = 'Execute: OUTCOME_OK {"value":"42"}\nCalculate: 42\n'
CONFIG = """
[sandbox]
warm = 2

[server]
listen = "127.0.0.1:{port}"
certificate = "server.pem"
key = "server.key"

[roles.sums]
tools = ["calculate"]

[callers.billing]
role = "sums"
"""


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    server = authority.issue_cert("127.0.0.1")
    server.cert_chain_pems[0].write_to_path(folder / "server.pem")
    server.private_key_pem.write_to_path(folder / "server.key")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = f"{Path(TOOLCELL).parent}:{os.environ['PATH']}"
    with serving(folder, CONFIG.format(port=port), {"PATH": path}) as runtime:
        runtime.tcp_address = f"127.0.0.1:{port}"
        yield runtime


def run(live, *command, cwd=None, **env):
    options = {"capture_output": True, "text": True, "cwd": cwd or live.folder}
    return subprocess.run(command, env=live.env | env, **options)


def grpcurl(live, method, request, *options):
    return run(
        live, "grpcurl", "-plaintext", *options, "-d", json.dumps(request), live.address, method
    )


def test_grpcurl_calls_execute_and_a_typed_method_by_reflection(live):
    request = {"tool": "calculate", "arguments_json": '{"expression": "6 * 7"}'}
    executed = grpcurl(live, "toolcell.v1.ToolRuntime/Execute", request)
    assert executed.returncode == 0, executed.stderr
    assert '{"value":"42"}' in json.loads(executed.stdout)["call"].values()
    typed = grpcurl(live, TYPED, {"expression": "6 * 7"})
    assert typed.returncode == 0, typed.stderr
    assert json.loads(typed.stdout) == {"value": "42"}
    assert "InvalidArgument" in grpcurl(live, TYPED, {}).stderr


@pytest.mark.parametrize(
    "options",
    [
        ["-protoset", "api/descriptors.binpb"],
        ["-import-path", "api", "-proto", "toolcell/tools/calculate/v1/calculate.proto"],
    ],
    ids=["descriptors", "text"],
)
def test_grpcurl_calls_a_typed_method_from_an_export(live, options):
    assert live.cli("export").returncode == 0
    typed = grpcurl(live, TYPED, {"expression": "6 * 7"}, *options)
    assert typed.returncode == 0, typed.stderr
    assert json.loads(typed.stdout) == {"value": "42"}


@pytest.fixture(scope="module")
def go_client(live, tmp_path_factory):
    """Built from Debian's packages, with no module proxy."""
    gopath = tmp_path_factory.mktemp("go")
    source = gopath / "src" / "example.com" / "client"
    shutil.copytree(Path(__file__).parents[2] / "examples" / "go", source)
    env = {"GO111MODULE": "off", "GOPATH": f"{gopath}:/usr/share/gocode", "CGO_ENABLED": "0"}
    for command in (["./generate.sh"], ["go", "build", "./gen/..."], ["go", "build"]):
        step = run(live, *command, cwd=source, **env)
        assert step.returncode == 0, step.stderr
    return source / "client"


def test_go_calls_execute_and_a_typed_method(live, go_client):
    done = run(live, go_client, "-address", live.address, "6 * 7")
    assert (done.stdout, done.stderr) == (GO_OUTPUT, "")


def test_go_calls_over_tls_only_with_a_token_and_the_right_authority(live, go_client):
    token = live.cli("tokens", "create", "billing").stdout.strip()
    command = [go_client, "-address", live.tcp_address]
    done = run(live, *command, "-ca", "ca.pem", "6 * 7", TOOLCELL_TOKEN=token)
    assert (done.stdout, done.stderr) == (GO_OUTPUT, "")
    assert "Unauthenticated" in run(live, *command, "-ca", "ca.pem", "6 * 7").stderr
    assert "unknown authority" in run(live, *command, "6 * 7", TOOLCELL_TOKEN=token).stderr
