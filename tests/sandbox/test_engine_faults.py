"""An engine that stalls, dies or lacks something. Only a private engine is ever disturbed."""

import asyncio
import contextlib
import hashlib
import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from tests.harness import Site
from tests.sandbox.rig import open_rig, until
from toolcell_runtime.core.errors import ErrorCode, RequestError, SetupError
from toolcell_runtime.images import docker_host as endpoint
from toolcell_runtime.images.docker_host import connect
from toolcell_runtime.sandbox.engines.docker import hardening


@pytest.fixture
def private(engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    return engine


async def refused(work):
    with pytest.raises(RequestError) as caught:
        await asyncio.wait_for(work, 15)
    assert caught.value.code == ErrorCode.UNAVAILABLE


async def test_a_stalled_engine_is_unavailable_and_then_recovers(private, tmp_path):
    async with open_rig(tmp_path, warm=1) as rig:
        rig.pool.serve([rig.spec()])
        await until(lambda: rig.status(rig.spec()).warm)
        with private.stalled():
            await asyncio.gather(refused(rig.python("pass")), refused(rig.shell("true")))
            assert "did not answer" in rig.pool.status().engine_problem
            await refused(rig.python("pass"))
        await until(lambda: not rig.pool.status().engine_problem)
        assert (await rig.python("print(1)")).stdout == b"1\n"
    assert not private.containers(f"toolcell.store={rig.store_id}")


async def test_a_call_under_a_killed_engine_is_unknown_and_the_next_ones_recover(private, tmp_path):
    async with open_rig(tmp_path, warm=1) as rig:
        rig.pool.serve([rig.spec()])
        code = "import time; print('began', end=''); time.sleep(60)"
        call = await rig.python(code, watch=lambda _: private.kill())
        assert (call.outcome, call.stdout) == ("UNKNOWN", b"began")
        await refused(rig.python("pass"))
        await asyncio.to_thread(private.start)
        await until(lambda: not rig.pool.status().engine_problem)
        assert (await rig.python("print(1)")).stdout == b"1\n"
    assert not private.containers(f"toolcell.store={rig.store_id}")


@pytest.fixture(scope="module")
def info():
    with connect() as client:
        return client.info()


def test_start_up_refuses_an_engine_without_memory_limits_and_says_why(info, tmp_path):
    class Engine(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(info | {"ApiVersion": "1.41", "MemoryLimit": False}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = Site(tmp_path, env={"DOCKER_HOST": f"tcp://127.0.0.1:{server.server_port}"})
        done = site.cli("serve")
        server.shutdown()
    assert done.returncode == 1
    assert "no support for memory limits" in done.stderr


@pytest.mark.parametrize(
    ("change", "runtime", "words"),
    [
        ({"SwapLimit": False}, "", "swap limits"),
        ({"PidsLimit": False, "CpuCfsQuota": False}, "", "CPU limits; process limits"),
        ({"SecurityOptions": ["name=apparmor"]}, "", "seccomp"),
        ({"Architecture": "s390x"}, "", "not s390x"),
        ({"OSType": "windows"}, "", "Linux containers"),
        ({}, "absent", "no runtime 'absent'"),
    ],
)
def test_an_engine_that_cannot_keep_a_promise_is_refused(info, change, runtime, words):
    assert hardening.examine(info, "").memory_bytes == info["MemTotal"]
    with pytest.raises(SetupError, match=words):
        hardening.examine(info | change, runtime)


async def test_the_engine_is_found_through_the_current_context(engine, tmp_path, monkeypatch):
    meta = tmp_path / "contexts/meta" / hashlib.sha256(b"private").hexdigest()
    meta.mkdir(parents=True)
    (meta / "meta.json").write_text(json.dumps({"Endpoints": {"docker": {"Host": engine.host}}}))
    (tmp_path / "config.json").write_text('{"currentContext": "private"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    async with open_rig(tmp_path) as rig, rig.sandbox() as sandbox:
        assert sandbox.id in {found["Id"] for found in engine.containers()}
    monkeypatch.setenv("DOCKER_CONTEXT", "default")
    assert endpoint.find().host == "unix:///var/run/docker.sock"
    monkeypatch.setenv("DOCKER_CONTEXT", "absent")
    with pytest.raises(SetupError, match="context 'absent'"):
        endpoint.find()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(SetupError, match=r"No Docker engine answers at tcp://127\.0\.0\.1"):
            connect()


async def test_an_engine_is_reached_over_mutual_tls(engine, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    identity = authority.issue_cert("client")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    identity.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    identity.private_key_pem.write_to_path(tmp_path / "key.pem")

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        back, forth = await asyncio.open_unix_connection(engine.host.removeprefix("unix://"))
        await asyncio.gather(copy(reader, forth), copy(back, writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
    with contextlib.closing(server):
        async with open_rig(tmp_path / "home") as rig:
            assert (await rig.python("print(1)")).stdout == b"1\n"


@pytest.mark.parametrize("runtime", ["", "runsc"])
def test_doctor_trips_each_limit(engine, tmp_path, runtime):
    site = Site(tmp_path, f'[sandbox]\nruntime = "{runtime}"', engine.env if runtime else {})
    done = site.cli("doctor", "--json")
    findings = {finding["check"]: finding for finding in json.loads(done.stdout or "[]")}
    assert [finding for finding in findings.values() if not finding["holds"]] == []
    assert done.returncode == 0, done.stderr
    assert findings["Memory"]["seen"] == "OUT_OF_MEMORY memory_mib"
