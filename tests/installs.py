"""Installs other projects for the integration tests, under the git-ignored .cache/."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(__file__).parents[1] / ".cache"
UV = Path(sys.executable).with_name("uv")


def uv(*arguments, **options):
    """Runs uv, and returns what it printed."""
    return subprocess.check_output([UV, *map(str, arguments)], text=True, **options)


def python_environment(folder, *requirements, python=sys.executable):
    """Makes a fresh environment with these arguments to `uv pip install`. Returns its Python.

    uv links files from its own cache, so only the first installation of a package is slow.
    """
    uv("venv", "--quiet", "--clear", "--no-project", "--python", python, folder)
    uv("pip", "install", "--quiet", "--python", folder, *requirements)
    return Path(folder, "bin", "python")


def conda_programs(*packages):
    """Installs conda-forge packages, such as "python=3.10", once. Returns their `bin` folder."""
    prefix = CACHE / "conda" / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    if not (prefix / "installed").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--no-pyc", "--prefix", prefix]
        subprocess.check_output([*create, "--channel", "conda-forge", *packages])
        (prefix / "installed").touch()
    return prefix / "bin"
