"""Egress and secrets from inside real sandboxes."""

import json
import re
import secrets
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from bench.egress import measure
from tests.egress.built import built_and_serving
from tests.egress.servers import http_server, reply, server_context
from tests.harness import eventually

BROKERED = f"brokered-{secrets.token_hex(12)}"
HELD = f"held-{secrets.token_hex(12)}"
CLIENTS = ["curl", "urllib", "requests", "httpx"]

CONFIG = """
tool_folders = ["tools"]

[secrets]
brokered = {{ env = "BROKERED" }}
held = {{ env = "HELD" }}

[upstreams.api]
url = "{api.url}/v1"
ca = "ca.pem"
headers = {{ Authorization = "Bearer {{brokered}}" }}

[grants.fetch]
hosts = ["{plain.host}", "{tls.host}"]
upstreams = ["api"]
folders.public = "public"
environment.SSL_CERT_FILE = "/data/public/ca.pem"
environment.REQUESTS_CA_BUNDLE = "/data/public/ca.pem"
environment.CURL_CA_BUNDLE = "/data/public/ca.pem"
pin = false

[grants.leak]
secrets = ["held"]
pin = false

[grants.bare_fetch]
upstreams = ["api"]
pin = false

[grants.run_python]
hosts = ["{plain.host}"]
upstreams = ["api"]
limits = {{ time_seconds = 200, cpu_seconds = 200 }}
"""


def copy_bash(root):
    bash = shutil.which("bash")
    for library in re.findall(r"/\S+", subprocess.check_output(["ldd", bash], text=True)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    shutil.copy(bash, root / "bash")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("egress"), trustme.CA()
    (folder / "public").mkdir()
    for name in ("ca.pem", "public/ca.pem"):
        ca.cert_pem.write_to_path(folder / name)
    shutil.copytree(Path(__file__).with_name("tools"), folder / "tools")
    copy_bash(folder / "tools/bare/root")
    context = server_context(ca, "127.0.0.1")
    with (
        http_server() as plain,
        http_server(context) as tls,
        http_server(context) as api,
        http_server(context) as ungranted,
        built_and_serving(
            folder,
            CONFIG.format(plain=plain, tls=tls, api=api),
            {"BROKERED": BROKERED, "HELD": HELD},
        ) as rt,
    ):
        api.routes["/v1/me"] = lambda request: reply(
            {"user": "ana" if request.headers["Authorization"] == f"Bearer {BROKERED}" else "?"}
        )
        call = rt.client().call
        yield SimpleNamespace(rt=rt, call=call, plain=plain, tls=tls, api=api, ungranted=ungranted)


@pytest.mark.parametrize("client", CLIENTS)
def test_an_unmodified_client_reaches_what_is_granted(world, client):
    for url, server in (
        (world.plain.url, world.plain),
        (world.tls.url, world.tls),
        ("${TOOLCELL_UPSTREAM_API}", world.api),
    ):
        call = world.call("fetch", {"client": client, "url": f"{url}/{client}"})
        assert call.outcome == "OK", call.error
        assert json.loads(call.result["text"])["target"].endswith(client)
        assert [(each.port, each.allowed) for each in call.connections] == [(server.port, True)]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_refusal_reaches_the_model_as_a_reason(world, client):
    call = world.call("fetch", {"client": client, "url": world.ungranted.url})
    assert call.outcome == "TOOL_ERROR"
    assert f"{world.ungranted.host} is not among the hosts granted" in call.error
    assert world.ungranted.requests == []


def test_a_tool_with_no_grant_reaches_nothing(world):
    call = world.call("run_shell", {"command": f"curl -fsS --noproxy '' {world.plain.url}/none"})
    assert call.outcome == "TOOL_ERROR"
    assert [each.allowed for each in call.connections] == [False]
    assert "/none" not in [seen.target for seen in world.plain.requests]


def test_a_granted_port_carries_plain_tcp_both_ways(world):
    world.plain.routes["/mirror"] = lambda request: reply(request.body)
    code = f"""
import os, socket, toolcell_tool
data = os.urandom(5_000_000)
link = socket.create_connection(("127.0.0.1", toolcell_tool.local_port("127.0.0.1", {world.plain.port})))
link.sendall(b"POST /mirror HTTP/1.1\\r\\nContent-Length: 5000000\\r\\n\\r\\n" + data)
link.shutdown(socket.SHUT_WR)
print(link.makefile("rb").read().endswith(data))
"""  # noqa: E501
    call = world.call("run_python", {"code": code})
    assert call.stdout == b"True\n", call.stderr
    assert min(call.connections[0].bytes_sent, call.connections[0].bytes_received) > 5_000_000


def test_each_connection_is_in_the_ledger_and_the_trace(world):
    code = f"""
import urllib.request
urllib.request.urlopen("{world.plain.url}").read()
urllib.request.urlopen("{world.ungranted.url}")
"""
    call = world.call("run_python", {"code": code})
    stored = world.rt.client().get_call(call.call_id).connections
    assert [(each.port, each.allowed) for each in stored] == [
        (world.plain.port, True),
        (world.ungranted.port, False),
    ]

    def traced():
        shown = world.rt.cli("trace", call.trace_id, "--json").stdout or '{"spans": []}'
        spans = [span["attributes"] for span in json.loads(shown)["spans"]]
        key = "toolcell.connection.allowed"
        return [(int(span["server.port"]), span[key] == "true") for span in spans if key in span]

    assert eventually(traced) == [(world.plain.port, True), (world.ungranted.port, False)]


# The tool is not told the secret, only its shape. It prints backwards, which no masking hides.
SEARCH = r"""
import os, re, stat, urllib.request
found, read = set(), []

def scan(name, data):
    read.append(name)
    found.update(re.findall(rb"brokered-[0-9a-f]{24}", data))

scan("echo", urllib.request.urlopen(os.environ["TOOLCELL_UPSTREAM_API"] + "/echo").read())
scan("environment", repr(os.environ).encode())
with open("/tmp/planted", "w") as file:
    file.write("brokered-" + "0" * 24)
for folder, _, names in os.walk("/"):
    for path in (os.path.join(folder, name) for name in names):
        try:
            if stat.S_ISREG(os.lstat(path).st_mode):
                with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    scan(path, file.read(64 << 20 if path[:5] != "/proc" else 1 << 20) or b"")
        except OSError:
            pass
print(len(read), "/proc/%d/cmdline" % os.getpid() in read, [each[::-1] for each in found])
"""


def test_a_tool_that_searches_everything_finds_no_brokered_secret(world):
    call = world.call("run_python", {"code": SEARCH})
    assert call.outcome == "OK", call.stderr
    count, read_proc, found = call.stdout.decode().split(maxsplit=2)
    assert int(count) > 1000 and read_proc == "True"
    assert found.strip() == repr([(b"brokered-" + b"0" * 24)[::-1]])
    echoed = next(seen for seen in world.api.requests if seen.target == "/v1/echo")
    assert echoed.headers["Authorization"] == f"Bearer {BROKERED}"


def test_a_from_scratch_tool_reaches_an_authenticated_upstream(world):
    call = world.call("bare_fetch", {})
    assert call.result == {"user": "ana"}, call.error


def test_a_held_secret_reaches_the_tool_and_is_masked_on_the_way_back(world):
    call = world.call("leak", {})
    assert call.stdout == f"{HELD[::-1]}\n[secret]".encode()
    assert call.stderr.startswith(b"[secret]")
    assert call.result == {"text": "[secret]"}
    assert call.files == {"notes.txt": b"[secret]"}
    assert "bad key [secret]" in world.call("leak", {"text": "fail"}).error


def test_no_secret_is_in_a_container_a_log_or_the_store(world):
    assert world.call("leak", {"text": "fail"}).outcome == "TOOL_ERROR"
    assert world.call("bare_fetch", {}).outcome == "OK"
    inspected = subprocess.run(["docker", "inspect", *world.rt.containers()], capture_output=True)
    assert b"toolcell.instance" in inspected.stdout
    files = [path.read_bytes() for path in world.rt.folder.rglob("*") if path.is_file()]
    for data in (inspected.stdout, *files):
        assert BROKERED.encode() not in data and HELD.encode() not in data


def test_the_benchmark_measures_every_route(tmp_path):
    figures = measure(tmp_path, requests=3, mib=1)
    assert figures.keys() == {"proxy", "tunnel", "port", "upstream"}
    assert all(route["mib_per_second"] > 0 for route in figures.values())
