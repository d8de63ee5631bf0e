"""Pulling and pushing, with a registry that the test starts on loopback."""

import json
import socket
import subprocess

import pytest

from tests.harness import Site, eventually
from toolcell_runtime.errors import SetupError
from toolcell_runtime.images import ImagesConfig, root
from toolcell_runtime.images.workshop import open_workshop


def listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def registry(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    settings = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (tmp_path / "registry.yml").write_text(json.dumps(settings))
    command = ["docker-registry", "serve", tmp_path / "registry.yml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: listening(port))
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def workshop():
    with open_workshop(ImagesConfig(), print) as workshop:
        yield workshop


def test_pushed_images_are_locked_by_digest_and_a_registrys_image_can_be_the_root(
    registry, tmp_path, workshop, monkeypatch
):
    site = Site(tmp_path, '[images]\nlock = "images.lock.json"')
    assert "toolcell build --push" in site.cli("tools").stderr
    done = site.cli("build", "--push", f"{registry}/sandboxes")
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads((tmp_path / "images.lock.json").read_text())["images"].values()
    assert entry["image"].startswith(f"{registry}/sandboxes@sha256:")
    assert "run_python" in site.cli("tools").stdout

    monkeypatch.setattr(root, "OFFICIAL", entry["image"])
    assert workshop.registry_has(entry["image"])
    try:
        made = root.root_image(workshop)
        assert workshop.ask(made, ["ls", "/opt/toolcell"]) == b"guest\npod\n"
    finally:
        subprocess.run(["docker", "rmi", *workshop.made, entry["image"]], capture_output=True)


def test_a_silent_registry_is_given_up_on_and_a_missing_bootstrap_is_named(workshop, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(root, "OFFICIAL", f"127.0.0.1:{silent.getsockname()[1]}/python")
        monkeypatch.setattr(root, "SUITE", "never-built")
        monkeypatch.setattr("toolcell_runtime.images.workshop.REGISTRY_SECONDS", 0.2)
        monkeypatch.setenv("PATH", "")
        with pytest.raises(SetupError, match=r"^[^\n]*apt-get install mmdebstrap[^\n]*$"):
            root.root_image(workshop)
