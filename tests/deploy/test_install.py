"""What `make install` and the targets that need outside folders tell their user."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECK = runpy.run_path(str(ROOT / "scripts/check_platform.py"))
# Python, system, machine, glibc or macOS release, uv's name for it, and what the refusal names.
PLATFORMS = [
    ("3.11", "Linux", "x86_64", "2.28", "x86_64-manylinux_2_28", ""),
    ("3.14", "Linux", "aarch64", "2.28", "aarch64-manylinux_2_28", ""),
    ("3.14", "Darwin", "arm64", "15.0", "aarch64-apple-darwin", ""),
    ("3.15", "Linux", "x86_64", "2.36", "x86_64-manylinux_2_36", "CPython 3.15"),
    ("3.11", "Linux", "x86_64", "2.17", "x86_64-manylinux_2_17", "glibc 2.17"),
    ("3.11", "Linux", "x86_64", "", "x86_64-unknown-linux-musl", "Alpine"),
    ("3.11", "Darwin", "x86_64", "15.0", "x86_64-apple-darwin", "macOS on x86_64"),
    ("3.11", "Darwin", "arm64", "14.0", "aarch64-apple-darwin", "macOS 14"),
]


@pytest.mark.parametrize("row", PLATFORMS)
def test_a_platform_without_wheels_is_named(monkeypatch, row):
    python, system, machine, release, _, named = row
    monkeypatch.setattr(platform, "python_version", lambda: f"{python}.0")
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc" if release else "", release))
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, (), machine))
    found = CHECK["unsupported"]()
    assert named in found and bool(found) == bool(named)


@pytest.mark.integration
@pytest.mark.parametrize("row", PLATFORMS)
def test_the_locked_versions_have_wheels_for_just_the_supported_platforms(row):
    python, _, _, release, target, refused = row
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", "--only-binary=:all:"]
    command += [f"--python-version={python}", f"--python-platform={target}", "requirements.lock"]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": release}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert "wheels" in done.stderr if refused else done.returncode == 0, done.stderr


def test_the_readme_names_the_same_platforms():
    assert CHECK["SUPPORTED"] in " ".join((ROOT / "README.md").read_text().split())


@pytest.mark.parametrize(
    ("first_error", "succeeds"), [("apt-get install mmdebstrap", True), ("no space", False)]
)
def test_an_install_prints_an_error_only_if_it_fails(tmp_path, first_error, succeeds):
    programs = {
        "id": "echo 0",
        "apt-get": "",
        "installer": ': > "$1.done"',
        "toolcell": f'[ -e mmdebstrap.done ] || {{ echo "Error: {first_error}" >&2; exit 1; }}',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    command = [ROOT / "scripts/build_images.sh", "toolcell", "installer"]
    env = {"PATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds == ("Error" not in done.stdout + done.stderr)


@pytest.mark.parametrize(
    ("target", "variable"),
    [("conformance", "CORPORA"), ("test-model", "RIGS"), ("test-cluster", "RIGS")],
)
def test_a_target_whose_folder_is_absent_says_so_before_it_installs(tmp_path, target, variable):
    (checkout := tmp_path / "checkout").mkdir()
    shutil.copy(ROOT / "Makefile", checkout)

    def make(*words):
        env = {"PATH": os.environ["PATH"]}
        return subprocess.run(["make", *words], cwd=checkout, env=env, capture_output=True)

    done = make(target)
    assert done.returncode and f"{variable}=DIR".encode() in done.stdout
    assert make(variable.lower(), f"{variable}={tmp_path}").returncode == 0
