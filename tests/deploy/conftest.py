import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness import Site
from tests.images.folders import write_compiled_tool

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Sandbox images in an archive, their lock, and the tool folders that they were built for."""
    folder = tmp_path_factory.mktemp("published")
    write_compiled_tool(folder / "tools")
    site = Site(folder, 'tool_folders = ["tools"]\n[images]\nlock = "images.lock.json"\n')
    done = site.cli("build", "--save", "sandboxes.tar")
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(
        archive=folder / "sandboxes.tar", lock=folder / "images.lock.json", tools=folder / "tools"
    )


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The tag of newly built runtime and orchestrator images."""
    tag = f"test-{uuid.uuid4().hex[:8]}"
    subprocess.run([sys.executable, DEPLOY / "build_images.py", "--tag", tag], check=True)
    yield tag
    subprocess.run(["docker", "rmi", f"toolcell-orchestrator:{tag}", f"toolcell-runtime:{tag}"])
