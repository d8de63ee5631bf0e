"""`toolcell prune`. It runs only against a private engine, since it removes images."""

import json
from types import SimpleNamespace

import pytest

from tests.actions import approve
from tests.engines import private_engine
from tests.harness import Site
from tests.images.folders import write_tool
from toolcell_runtime.images import ImagesConfig, projects
from toolcell_runtime.images.builder import Image, open_builder
from toolcell_runtime.images.layers import build_image
from toolcell_runtime.images.pruning import find_unused
from toolcell_runtime.images.recipe import BASE
from toolcell_runtime.images.root import root_image

HANDLER = "def run(text):\n    return {'text': open('/version').read()}\n"


def image(name, layers, *tags):
    tags = tuple(tag if ":" in tag else f"toolcell/{tag}:{name[0] * 24}" for tag in tags)
    return Image(name, {}, (), (), (), tags=tags, layers=tuple(layers))


def test_only_toolcells_own_images_that_no_project_needs_are_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    images = [
        image("a parent", "r", "root"),
        image("b needed", "rb", "base"),
        image("c old", "rc", "source"),
        image("d old child", "rcd", "tool"),
        image("e untagged", "re"),
        image("f also the user's", "rf", "source", "mine:1"),
        image("0 accepted", "r0", "source", "accepted"),
        image("1 in a container", "r1", "tool"),
        image("2 shared", "r2", "tool"),
        image("3 of a removed project", "r3", "tool"),
        image("4 unknown", "r54", "tool"),
        image("5 its parent", "r5", "source"),
        image("6 not ours", "r6"),
    ]
    engine = SimpleNamespace(
        all_images=lambda: images, images_of_containers=lambda: {"1 in a container"}
    )
    ours, theirs, removed = (tmp_path / name for name in ("ours", "theirs", "removed"))
    ours.mkdir(), theirs.mkdir()
    projects.note_used(ours, {each.id for each in images if each.id[0] not in "346"})
    projects.note_used(theirs, {"2 shared"})
    projects.note_used(removed, {"3 of a removed project"})

    def chosen(even_unknown):
        found = find_unused(engine, ours, ["b needed"], even_unknown=even_unknown)
        return ["".join(each.id[0] for each in part) for part in (found.removable, found.unknown)]

    assert chosen(False) == ["dce3", "4"]
    assert chosen(True) == ["d4ce35", ""]
    projects.note_unused(theirs, {"2 shared"})
    assert chosen(False) == ["dce23", "4"]


def succeed(site, *args, **options):
    done = site.cli(*args, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(site, name, version):
    files = {"Dockerfile": "FROM toolcell-base\nCOPY version /\n", "version": version}
    write_tool(site.folder / "tools", name, {"tool.py": HANDLER, **files})
    return json.loads(succeed(site, "build", name, "--json"))["images"][name]


@pytest.mark.integration
def test_prune_removes_old_builds_and_everything_in_use_still_runs(tmp_path):
    with open_builder(ImagesConfig(), lambda _: None) as builder:
        loaded = root_image(builder).id, build_image(builder, BASE).image
    with private_engine(*loaded) as engine, engine.client() as docker:
        env = engine.env | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        config = 'tool_folders = ["tools"]\n[sandbox]\nwarm = 0\n'
        waits = "[grants.asks]\nrequires_approval = true\npin = false\n"
        ours, theirs = (Site(tmp_path / name, config, env) for name in ("ours", "theirs"))
        shared = build(theirs, "plain", "shared")
        assert build(ours, "plain", "shared") == shared
        old, held, current = (build(ours, "plain", each) for each in ("old", "held", "current"))
        docker.create_container(held, ["true"])
        for version in ("first", "second"):
            build(ours, "pinned", version)
            succeed(ours, "accept", "pinned", "--yes")
        waited_for = build(ours, "asks", "waited for")
        ours.configure(ours.config.read_text() + waits)
        ours.start()
        try:
            waiting = ours.client().call("asks", {})
        finally:
            ours.stop()
        assert waiting.outcome == "PENDING_APPROVAL"
        build(ours, "asks", "newer")

        def present():
            return set(docker.images(quiet=True, all=True))

        before = present()
        refused = ours.cli("prune", input="n\n")
        assert (refused.returncode, present()) == (1, before) and old[7:19] in refused.stdout
        (broken := ours.folder / "tools/plain/extra.proto").write_text("not a contract")
        assert "Fix it first" in ours.cli("prune", "--yes").stderr and present() == before
        broken.unlink()
        assert "Images removed: 2." in succeed(ours, "prune", input="y\n")  # With its source.
        assert old not in present() and present() >= {shared, held, current, waited_for, *loaded}
        assert "Images removed: 0." in succeed(ours, "prune", "--yes", "--all")

        succeed(ours, "rollback", "pinned", "--yes")
        build(ours, "asks", "waited for")
        ours.start()
        try:
            assert ours.client().call("pinned", {}).result == {"text": "first"}
            assert ours.client().call("plain", {}).result == {"text": "current"}
            approve(ours, waiting.call_id)
            assert ours.client().wait_call(waiting.call_id).result == {"text": "waited for"}
        finally:
            ours.stop()
        build(theirs, "plain", "theirs")
        succeed(theirs, "prune", "--yes")
        assert shared not in present() and current in present()
