"""Fetches wheels on the host, for the image's platform. Nothing in them is run or unpacked here."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.images.folder import File, read_folder
from toolcell_runtime.images.interpreter import Interpreter

MAX_WHEEL_BYTES = 4096 * MIB


def fetch(requirements: Sequence[str], python: Interpreter, seconds: float) -> dict[str, File]:
    """The build context that installs these: `wheels/`, and `pip/` to install them with."""
    major, minor, patch = python.version
    with tempfile.TemporaryDirectory(prefix="toolcell-") as name:
        folder = Path(name)
        (folder / "requirements.txt").write_text("\n".join(requirements), encoding="utf-8")
        (folder / "wheels").mkdir()
        command = [
            *(sys.executable, "-P", str(Path(__file__).with_name("guarded_pip.py"))),
            json.dumps(markers(python)),
            *("download", "--only-binary=:all:", "--no-input", "--disable-pip-version-check"),
            *("--quiet", "--dest=wheels", "--requirement=requirements.txt", "--implementation=cp"),
            f"--python-version={major}.{minor}.{patch}",
            f"--abi=cp{major}{minor}",
            *(f"--platform={platform}" for platform in platforms(python)),
        ]
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, errors="replace", timeout=seconds
            )
        except subprocess.TimeoutExpired as error:
            raise SetupError("Cannot fetch the wheels within [images] build_seconds.") from error
        if done.returncode:
            output = [line[:300] for line in done.stderr.splitlines()[-6:]]
            problem = (
                f"Cannot fetch requirements.txt as wheels for Python {major}.{minor} on "
                f"{python.machine}. A package with no wheel needs a Dockerfile. pip said:"
            )
            raise SetupError("\n  ".join([problem, *output]))
        wheels = read_folder(folder / "wheels", max_bytes=MAX_WHEEL_BYTES, remedy="Use an image.")
    if not wheels:
        return {}
    spec = importlib.util.find_spec("pip")
    assert spec and spec.origin
    pip = read_folder(Path(spec.origin).parent, max_bytes=MAX_WHEEL_BYTES, remedy="Reinstall pip.")
    return {
        f"{prefix}/{name}": file
        for prefix, files in (("wheels", wheels), ("pip", pip))
        for name, file in files.items()
    }


def platforms(python: Interpreter) -> list[str]:
    """The wheel platforms that fit, best first. pip adds the older aliases of manylinux2014."""
    newest = int(python.glibc.partition(".")[2] or 17)
    names = [f"manylinux_2_{minor}" for minor in range(newest, 4, -1)]
    names.insert(names.index("manylinux_2_17") + 1, "manylinux2014")
    return [f"{name}_{python.machine}" for name in names]


def markers(python: Interpreter) -> dict[str, str]:
    """The image's values for the environment markers in requirements."""
    version = "{}.{}.{}".format(*python.version)
    return {
        "implementation_name": "cpython",
        "implementation_version": version,
        "os_name": "posix",
        "platform_machine": python.machine,
        "platform_python_implementation": "CPython",
        "platform_system": "Linux",
        "python_full_version": version,
        "python_version": version.rpartition(".")[0],
        "sys_platform": "linux",
    }
