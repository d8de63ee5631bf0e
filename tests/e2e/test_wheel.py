"""The wheel holds all that the product reads, and works with no checkout in sight."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.harness import Site

pytestmark = pytest.mark.slow  # The wheel is built.

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """By way of the source distribution, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("wheel")
    uv = Path(sys.executable).with_name("uv")
    subprocess.check_call([uv, "build", "--quiet", "--out-dir", folder, ROOT])
    (wheel,) = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_has_every_file_of_every_package(installed):
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    sources = {Path("toolcell_tool.py"): ROOT / "sandbox_images/toolcell_tool.py"}
    for package in build["targets"]["wheel"]["packages"]:
        for folder, _, names in os.walk(ROOT / package, followlinks=True):
            if Path(folder).name != "__pycache__":
                files = [Path(folder, name) for name in names]
                sources |= {file.relative_to((ROOT / package).parent): file for file in files}
    assert Path("toolcell/proto/toolcell/v1/tool.proto") in sources
    assert [name for name in sources if not (installed / name).is_file()] == []


def test_the_wheel_alone_makes_a_tool_and_calls_it(installed, tmp_path):
    # -S leaves out the .pth file that leads to the checkout; the libraries are named instead.
    path = os.pathsep.join([str(installed), sysconfig.get_path("purelib")])
    site = Site(tmp_path, config=None, env={"PYTHONPATH": path})

    def toolcell(*arguments):
        command = [sys.executable, "-S", "-m", "toolcell_cli", *arguments]
        return subprocess.check_output(command, env=site.env, cwd=tmp_path, text=True)

    toolcell("new", "count")
    assert '"words": 2' in toolcell("call", "count", '{"text": "two words"}')
