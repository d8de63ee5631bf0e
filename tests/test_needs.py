"""The plugin that marks tests by what they need, run on a small file of tests."""

import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import HELPERS

SAMPLE = """
import contextlib, os, socket
import pytest
from tests import harness
from tests.store.small_disk import small_disk

@pytest.fixture
def disk(tmp_path):
    return lambda: small_disk(tmp_path / "disk")

def test_pure(): pass
def test_through_a_fixture(disk): pass
def test_through_a_helper(): assert harness.serving

def test_hides_its_use_of_docker():
    with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(OSError):
        client.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
        client.recv(1)
"""
AS_ANOTHER_USER = "import os; os.geteuid = lambda: 1000"


@pytest.fixture
def run_sample(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_sample.py").write_text(SAMPLE)

    def run_sample(*options, conftest="", ci=""):
        (tmp_path / "conftest.py").write_text(conftest)
        command = [sys.executable, "-m", "pytest", "-p", "tests.needs", "-p", "xdist", "-rA"]
        env = os.environ | {
            "CI": ci,
            "DOCKER_HOST": f"unix://{tmp_path}/none",
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        command += ["--import-mode=importlib", "--rootdir=.", *options]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run_sample


@pytest.mark.parametrize("name", HELPERS)
def test_each_helper_is_still_defined_under_its_listed_name(name):
    helper = pkgutil.resolve_name(name)
    assert f"{helper.__module__}.{helper.__qualname__}" == name


@pytest.mark.slow
def test_quick_leaves_out_what_needs_more_and_fails_a_hidden_use_of_docker(run_sample):
    output = run_sample("--quick").stdout
    assert "2 passed, 2 deselected, 1 error" in output
    assert "ERROR tests/test_sample.py::test_hides_its_use_of_docker" in output


@pytest.mark.slow
def test_a_user_who_is_not_root_is_told_what_did_not_run(run_sample):
    output = run_sample("--numprocesses=1", conftest=AS_ANOTHER_USER).stdout
    assert "NOT RUN: 1 tests need root" in output and "3 passed" in output


@pytest.mark.slow
def test_ci_refuses_to_leave_tests_out(run_sample):
    done = run_sample(conftest=AS_ANOTHER_USER, ci="true")
    assert done.returncode != 0 and "CI must run as root" in done.stderr
