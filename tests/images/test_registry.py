"""Pulling and pushing, with a registry that the test starts on loopback."""

import dataclasses
import json
import secrets
import socket
import subprocess

import pytest

from tests.harness import Site, eventually, free_port
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import ImagesConfig, root
from toolcell_runtime.images.builder import open_builder
from toolcell_runtime.images.folder import File


def listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def registry(tmp_path):
    port = free_port()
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
def builder():
    with open_builder(ImagesConfig(), print) as builder:
        yield builder


@pytest.mark.integration
def test_pushed_images_are_locked_by_digest_and_a_registrys_image_can_be_the_root(
    registry, tmp_path, builder, monkeypatch
):
    site = Site(tmp_path, '[images]\nlock = "images.lock.json"')
    assert "toolcell build --push" in site.cli("tools").stderr
    done = site.cli("build", "--push", f"{registry}/sandboxes")
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads((tmp_path / "images.lock.json").read_text())["images"].values()
    assert entry["image"].startswith(f"{registry}/sandboxes@sha256:")
    assert "run_python" in site.cli("tools").stdout

    monkeypatch.setattr(root, "OFFICIAL", entry["image"])
    assert builder.registry_problem(entry["image"]) == ""
    try:
        made = root.root_image(builder)
        assert builder.run(made, ["ls", "/opt/toolcell"]) == b"guest\npod\n"
    finally:
        subprocess.run(["docker", "rmi", *builder.built_tags, entry["image"]], capture_output=True)


@pytest.mark.parametrize("store", ["classic", "containerd"])
@pytest.mark.parametrize("origin", ["pulled", "built", "retagged"])
def test_a_refresh_pulls_only_what_was_pulled(registry, builder, monkeypatch, store, origin):
    repository, tag = f"{registry}/parent", f"toolcell/test:{secrets.token_hex(6)}"
    name = f"{repository}:{tag.removeprefix('toolcell/').replace(':', '-')}"

    def make(target, whose):
        builder.build(
            target, "FROM scratch\nCOPY a /", {"a": File(tag.encode())}, labels={"whose": whose}
        )
        return builder.get(target).id

    def as_in_containerd(name, find=builder.find):
        """There an image's id is its digest, even if no registry has ever seen it."""
        image = find(name)
        digest = next(iter(image.digests), f"{repository}@{image.id}")
        return dataclasses.replace(image, id=digest.partition("@")[2], digests=(digest,))

    made = [make(tag, "older")]
    try:
        older = builder.push(tag, repository)
        made.append(make(tag, "newer"))
        builder.push(tag, repository)
        if origin == "pulled":
            builder.engine.tag(builder.find_or_pull(older).id, *name.rsplit(":", 1))
        else:
            made.append(make(name, "ours"))
        if origin == "retagged":
            builder.engine.tag(name, *tag.split(":"))
            builder.find_or_pull(builder.push(tag, f"{registry}/another"))
        if store == "containerd":
            monkeypatch.setattr(builder, "find", as_in_containerd)
        builder.refresh = True
        assert builder.find_or_pull(name).labels["whose"] == (
            "newer" if origin == "pulled" else "ours"
        )
    finally:
        subprocess.run(["docker", "rmi", "--force", *made], capture_output=True)


def test_a_silent_registry_is_given_up_on(builder, monkeypatch):
    monkeypatch.setattr("toolcell_runtime.images.builder.REGISTRY_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        name = f"127.0.0.1:{silent.getsockname()[1]}/python"
        with pytest.raises(SetupError, match="did not answer within"):
            builder.find_or_pull_promptly(name)
