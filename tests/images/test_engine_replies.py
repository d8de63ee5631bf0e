"""What builds make of an engine's replies. A loopback server plays the engine and its registry."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import installs, root
from toolcell_runtime.images.builder import open_builder
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.sandbox import SandboxConfig
from toolcell_runtime.sandbox.engines.docker import hardening
from toolcell_runtime.sandbox.engines.docker.engine import DockerEngine

PRIVATE = "registry.example.com/team/image"
RATE_LIMIT = "toomanyrequests: You have reached your pull rate limit"


class _Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        engine, url = self.server, urlsplit(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(url.path).removeprefix("/v1.44")
        query = dict(parse_qsl(url.query))
        if sent := self.headers.get("X-Registry-Auth") or self.headers.get("X-Registry-Config"):
            engine.credentials.append(json.loads(base64.urlsafe_b64decode(sent)))
        if path in ("/version", "/info"):
            return self.send(200, {"ApiVersion": "1.44", **engine.info})
        if path.startswith("/images/") and path.endswith("/json"):
            name = path.removeprefix("/images/").removesuffix("/json")
            known = name in engine.images or f"{name}:latest" in engine.images
            return self.send(200 if known else 404, {"Id": name, "RootFS": {}, "message": "Absent"})
        if path.startswith("/distribution/"):
            time.sleep(engine.delay)
            return self.send(429 if engine.refuses_lookups else 200, {"message": RATE_LIMIT})
        if "fromImage" in query and engine.refuses_pulls:
            return self.send(500, {"message": RATE_LIMIT})
        if not engine.last_event:
            name = query.get("fromImage") or query.get("repo")
            engine.images.add(query.get("t") or f"{name}:{query.get('tag')}")
        return self.send(200, engine.last_event or {"status": "digest: sha256:1"})

    do_GET = do_POST = do_DELETE = answer

    def send(self, status, value):
        body = json.dumps(value).encode() + b"\r\n"
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))

    def log_message(self, *_):
        pass


@pytest.fixture
def engine(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Engine) as server:
        server.images, server.credentials, server.info, server.last_event = set(), [], {}, None
        server.delay, server.refuses_lookups, server.refuses_pulls = 0, False, False
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.server_port}")
        for variable in ("DOCKER_CONFIG", "XDG_CACHE_HOME", "PATH"):
            monkeypatch.setenv(variable, str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def builder(engine):
    with open_builder(ImagesConfig(), print) as builder:
        yield builder


def install(folder, name, script=""):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.filterwarnings("ignore:docker-credential-absent")
@pytest.mark.parametrize("helper", ["absent", "expired", "garbled"])
@pytest.mark.parametrize("key", ["credHelpers", "credsStore"])
def test_a_broken_helper_matters_only_where_it_is_needed(engine, tmp_path, key, helper):
    install(tmp_path, "docker-credential-expired", ": > $0.asked; echo token expired; exit 1")
    install(tmp_path, "docker-credential-garbled", ": > $0.asked; echo not JSON")
    setting = helper if key == "credsStore" else {"registry.example.com": helper}
    (tmp_path / "config.json").write_text(json.dumps({key: setting}))
    with open_builder(ImagesConfig(), print) as builder:
        builder.build("local:1", "FROM scratch")
        assert "local:1" in engine.images and not list(tmp_path.glob("*.asked"))
        assert builder.find_or_pull("registry.example.com/public:1")

        engine.last_event = {"error": "authentication required"}
        for attempt in (builder.find_or_pull, lambda name: builder.push("local:1", name)):
            with pytest.raises(SetupError, match=f"(?s)required.*credential-{helper} failed"):
                attempt(PRIVATE)


def test_a_helpers_credentials_go_only_to_its_own_registry(engine, builder, tmp_path):
    install(tmp_path, "docker-credential-good", """echo '{"Username": "u", "Secret": "s"}'""")
    (tmp_path / "config.json").write_text('{"credHelpers": {"registry.example.com": "good"}}')
    builder.find_or_pull("other.example.com/image:1")
    builder.build("local:1", "FROM scratch")
    assert not any(engine.credentials)
    builder.find_or_pull_promptly(f"{PRIVATE}:1")
    builder.push("local:1", PRIVATE)
    assert [sent["Password"] for sent in engine.credentials if sent] == ["s"] * 3


@pytest.mark.parametrize(
    "event", [{"errorDetail": {"message": "no space left"}}, {"error": "no space left"}]
)
def test_an_error_in_a_stream_is_read_from_either_field(engine, builder, tmp_path, event):
    engine.last_event = event
    (tmp_path / "root.tar").write_bytes(b"tar")
    for attempt in (
        lambda: builder.build("local:1", "FROM scratch"),
        lambda: builder.find_or_pull(PRIVATE),
        lambda: builder.push("local:1", PRIVATE),
        lambda: builder.import_root(tmp_path / "root.tar", "local:1"),
    ):
        with pytest.raises(SetupError, match="no space left"):
            attempt()


def test_progress_has_no_colour_codes(engine):
    engine.last_event, lines = {"stream": "\x1b[91mA warning\n\x1b[0m"}, []
    with open_builder(ImagesConfig(), lines.append) as builder:
        builder.build("local:1", "FROM scratch")
    assert lines == ["A warning"]


def test_without_mmdebstrap_a_slow_registry_is_waited_for(engine, builder, monkeypatch):
    monkeypatch.setattr("toolcell_runtime.images.builder.REGISTRY_SECONDS", 0.01)
    engine.delay = 1
    assert root.root_image(builder) and root.OFFICIAL in engine.images


@pytest.mark.parametrize("has_apt", [False, True])
def test_a_refusal_gives_the_registrys_reason_and_remedies_that_work_here(
    engine, builder, tmp_path, has_apt
):
    engine.refuses_lookups = engine.refuses_pulls = True
    if has_apt:
        install(tmp_path, "apt-get")
    with pytest.raises(SetupError, match=RATE_LIMIT) as refused:
        root.root_image(builder)
    assert ("mmdebstrap" in str(refused.value)) == has_apt
    assert "docker login" in str(refused.value) and "docker load" not in str(refused.value)


@pytest.mark.parametrize("refused", ["refuses_lookups", "refuses_pulls"])
def test_a_refusal_at_either_step_falls_back_to_debian(engine, builder, tmp_path, refused):
    setattr(engine, refused, True)
    install(tmp_path, "mmdebstrap", "echo no mirror; exit 1")
    with pytest.raises(SetupError, match=f"(?s){RATE_LIMIT}.*no mirror"):
        root.root_image(builder)
    install(tmp_path, "mmdebstrap", 'for last; do :; done; echo tar > "$last"')
    assert installs.with_node(builder, root.root_image(builder)).id.startswith("toolcell/apt:")


@pytest.mark.parametrize("architecture", ["amd64", "x86_64"])
async def test_podman_is_refused_by_name(engine, architecture):
    engine.info = {
        **dict.fromkeys(("MemoryLimit", "SwapLimit", "CpuCfsQuota", "PidsLimit"), True),
        "OSType": "linux",
        "Architecture": "x86_64",
        "MemTotal": 2**30,
        "SecurityOptions": ["name=seccomp"],
        "DefaultRuntime": "crun",
        "Runtimes": {"crun": {}},
    }
    (await DockerEngine.open(SandboxConfig(), {}, list)).client.close()
    engine.info |= {"Architecture": architecture, "BuildahVersion": "1.41.0", "Rootless": True}
    with pytest.raises(SetupError, match="This engine is Podman"):
        await DockerEngine.open(SandboxConfig(), {}, list)


def test_every_warning_of_a_dropped_limit_is_recognised():
    dropped = [
        "Your kernel does not support swap limit capabilities. Memory limited without swap.",
        "PIDs limit discarded.",
    ]
    assert hardening.dropped_limits([*dropped, "IPv4 forwarding is disabled."]) == dropped
