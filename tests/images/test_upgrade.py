"""An upgrade of Toolcell keeps pins and waiting calls. A change to an author's image does not."""

import json
import re
import secrets
import shutil
import subprocess

import pytest

from tests.catalog.test_versions import answer, approve, run, settled
from tests.harness import Site, serving
from tests.images.folders import write_tool
from tests.images.test_build import INTERFACES, built
from tests.images.wheelhouse import only_from, wheel
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.accepted import find_accepted_in_lock
from toolcell_runtime.images.config import SOURCES, ImagesConfig
from toolcell_runtime.images.layers import BuiltImage, supervised_tag
from toolcell_runtime.images.lock import read_lock, write_lock
from toolcell_runtime.images.recipe import Recipe

CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 0
[[rules]]
name = "review"
tools = ["plain", "wheeled"]
when = "args.text == 'wait'"
effect = "require_approval"
[grants.run_shell]
requires_approval = true
"""
HANDLER = "def run(text):\n    {}\n    return {{'text': WORD}}\n"


@pytest.fixture
def site(tmp_path):
    """Three built tools. Two are pinned as release 0.1.0 pinned: by their finished images."""
    site = Site(tmp_path, CONFIG, only_from(tmp_path))
    site.package = f"word{secrets.token_hex(4)}"
    wheel(tmp_path, site.package, code="WORD = 'old wheel'")
    write_tool(tmp_path / "tools", "plain", {"tool.py": HANDLER.format("WORD = 'plain'")})
    handler = HANDLER.format(f"from {site.package} import WORD")
    write_tool(
        tmp_path / "tools", "wheeled", {"tool.py": handler, "requirements.txt": site.package}
    )
    dockerfile = f"FROM toolcell-base\nENV WORD={site.package}"
    handler = HANDLER.format("import os; WORD = os.environ['WORD']")
    write_tool(tmp_path / "tools", "unpinned", {"tool.py": handler, "Dockerfile": dockerfile})
    images = built(site)["images"]
    for name in ("plain", "wheeled"):
        assert site.cli("accept", name, "--yes").returncode == 0
        pin = rf'(\[grants.{name}\]\npin = .image = ")[^"]+'
        text, count = re.subn(pin, rf"\g<1>{images[name]}", site.config.read_text())
        assert count == 1
        site.configure(text)
    shutil.rmtree(site.home / "accepted")
    return site


def next_release(folder):
    """The environment of a Toolcell whose supervisor and built-in tools differ from this one's."""
    package = shutil.copytree(SOURCES, folder / "release" / SOURCES.name)
    for file in ("guest/layout.py", "tools/run_shell/run_shell.py"):
        with (package / file).open("a") as source:
            source.write("# The next release.\n")
    return {"PYTHONPATH": str(package.parent)}


@pytest.mark.integration
def test_an_upgrade_keeps_pins_and_waiting_calls_but_new_wheels_need_accepting(site, tmp_path):
    calls = {"plain": {"text": "wait"}, "wheeled": {"text": "wait"}, "run_shell": {"command": ":"}}
    with serving(tmp_path, None) as old:
        waiting = [old.client().call(name, arguments) for name, arguments in calls.items()]
        assert {call.outcome for call in waiting} == {"PENDING_APPROVAL"}
        old_images = {tool.image for tool in old.status().tools}
    pins = site.config.read_text()

    with serving(tmp_path, None, only_from(tmp_path) | next_release(tmp_path)) as new:
        status = settled(new)
        assert old_images.isdisjoint(tool.image for tool in status.tools)
        assert not status.problems and not status.notices and site.config.read_text() == pins
        assert [approve(new, call.call_id).outcome for call in waiting] == ["OK"] * 3
        assert answer(new, "unpinned") == site.package

        # As `toolcell build --refresh` would fetch it, without rebuilding the shared images.
        wheel(tmp_path, site.package, version="2.0", code="WORD = 'new wheel'")
        [image] = [tool.image for tool in status.tools if tool.name == "wheeled"]
        [details] = json.loads(subprocess.check_output(["docker", "inspect", image]))
        source = json.loads(details["Config"]["Labels"]["toolcell.start"])["source"]
        [details] = json.loads(subprocess.check_output(["docker", "inspect", source]))
        [cached] = [tag for tag in details["RepoTags"] if tag.startswith("toolcell/source:")]
        subprocess.run(["docker", "rmi", cached], check=True, capture_output=True)
        run(new, "build")
        assert answer(new, "wheeled") == "old wheel"
        assert "differs in its image" in settled(new).notices["wheeled"]

        assert "already pinned" in run(new, "accept", "plain")

        stale = new.client().call("wheeled", {"text": "wait"})
        run(new, "accept", "wheeled", "--yes")
        assert answer(new, "wheeled") == "new wheel"
        assert "(image)" in approve(new, stale.call_id).error
        run(new, "rollback", "wheeled")
        assert answer(new, "wheeled") == "old wheel"


def test_a_lock_gives_the_accepted_image_however_its_pin_names_it(tmp_path):
    path, recipe, config = tmp_path / "lock.json", Recipe(requirements=("a",)), ImagesConfig()

    def publish(**sources):
        start = {"entrypoint": (), "python": (3, 11), "launcher": "", "environment": ()}
        images = {
            supervised_tag(source, recipe, config): BuiltImage(image=image, source=source, **start)
            for image, source in sources.items()
        }
        write_lock(path, images, read_lock(path) if path.exists() else None)
        return read_lock(path)

    publish(first="accepted")
    publish(second="accepted")
    lock = publish(third="accepted", other="rebuilt")
    for pinned in ("first", "source:accepted"):
        assert find_accepted_in_lock(lock, recipe, pinned, config).image == "third"
    with pytest.raises(SetupError, match="lacks the image that was accepted"):
        find_accepted_in_lock(publish(other="rebuilt"), recipe, "first", config)


def test_a_routine_build_gives_no_network_to_a_dockerfile_that_nobody_accepted(tmp_path):
    site = Site(tmp_path, 'tool_folders = ["tools"]\n[grants.online]\nbuild_network = true\n')
    files = {"Dockerfile": INTERFACES.format("online"), "tool.py": ""}
    write_tool(tmp_path / "tools", "online", files)
    routine = built(site)["problems"]["online"]
    assert "eth0" not in routine and "toolcell build online" in routine
    assert "eth0" in built(site, "online")["problems"]["online"]
