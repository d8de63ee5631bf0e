import subprocess
import sys

import pytest

from tests.images.wheelhouse import only_from, source_package, wheel
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.interpreter import Interpreter
from toolcell_runtime.images.wheels import fetch

pytestmark = pytest.mark.slow  # Each test runs pip.

# No host that runs these tests is this one.
ELSEWHERE = Interpreter(path="/python3", version=(3, 30, 1), machine="s390x", glibc="2.36")


@pytest.fixture(autouse=True)
def house(tmp_path, monkeypatch):
    for name, value in only_from(tmp_path).items():
        monkeypatch.setenv(name, value)


def fetched(*names):
    return sorted(name[7:] for name in fetch(names, ELSEWHERE, 120) if name.startswith("wheels/"))


def test_wheels_and_markers_are_chosen_for_the_image_and_not_the_host(tmp_path):
    wheel(
        tmp_path, "top", requires=["there; python_version == '3.30'", "here; python_version<'3.30'"]
    )
    wheel(tmp_path, "there", tag="cp330-cp330-manylinux_2_28_s390x")
    wheel(tmp_path, "there", version="2.0", tag="cp330-cp330-manylinux_2_39_s390x")
    wheel(tmp_path, "there", version="3.0", tag="cp330-cp330-manylinux_2_28_x86_64")
    assert fetched("top") == [
        "there-1.0-cp330-cp330-manylinux_2_28_s390x.whl",
        "top-1.0-py3-none-any.whl",
    ]


def test_a_package_with_no_wheel_is_refused_unbuilt(tmp_path):
    source_package(tmp_path, "source", tmp_path / "ran")
    with pytest.raises(SetupError, match="no wheel needs a Dockerfile"):
        fetched("source")
    assert not (tmp_path / "ran").exists()


def test_a_wheel_cannot_have_its_dependency_built_on_the_host(tmp_path):
    source = source_package(tmp_path, "source", tmp_path / "ran")
    wheel(tmp_path, "top", requires=[f"source @ {source.as_uri()}"])
    with pytest.raises(SetupError, match="asks for source by URL"):
        fetched("top")
    assert not (tmp_path / "ran").exists()

    plain_pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "top"]
    subprocess.run(plain_pip, cwd=tmp_path, capture_output=True)
    assert (tmp_path / "ran").exists()
