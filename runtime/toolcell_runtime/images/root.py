"""Builds the root image: Debian, Python and curl. It is slow to build, so it omits our code."""

import os
import shutil
import subprocess
import tempfile
from collections import deque
from pathlib import Path

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.builder import Image, ImageBuilder, dockerfile
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.folder import content_tag, fingerprint

# Pulling and bootstrapping give the same Debian and Python, so tools behave alike on both.
OFFICIAL = "python:3.11-slim-bookworm"
SUITE = "bookworm"
# A static shell is what starts a tool in a pod.
PACKAGES = ("busybox-static", "ca-certificates", "curl")
BOOTSTRAPPED = ("python3", "python-is-python3", "netbase", "tzdata", *PACKAGES)


def root_key(config: ImagesConfig) -> str:
    return fingerprint(config.base or OFFICIAL, dockerfile("root"), *BOOTSTRAPPED)


def root_image(builder: ImageBuilder) -> Image:
    config = builder.config
    tag = f"toolcell/root:{root_key(config)[:24]}"

    def make() -> None:
        parent, pulled = _parent(builder)
        instructions = dockerfile("root").format(parent=parent.id, packages=" ".join(PACKAGES))
        builder.build(tag, instructions, network=pulled)

    return builder.ensure(tag, make)


def _parent(builder: ImageBuilder) -> tuple[Image, bool]:
    """The image to start from, and whether it is a registry's, which lacks some packages."""
    if builder.config.base:
        return builder.find_or_pull(builder.config.base), True
    if builder.config.debian_mirror:
        return _debian(builder), False
    can_bootstrap = shutil.which("mmdebstrap") or builder.find(_debian_tag())
    try:
        pull = builder.find_or_pull_promptly if can_bootstrap else builder.find_or_pull
        return pull(OFFICIAL), True
    except SetupError as error:
        problem = str(error)
    if not can_bootstrap:
        raise SetupError(f"{problem}\n{_remedies()}")
    try:
        return _debian(builder), False
    except SetupError as error:
        raise SetupError(f"{problem}\n{error}") from error


def _remedies() -> str:
    remedies = (
        "Try again later, run `docker login` if the registry limits your pulls, or set [images] "
        "base to a copy of that image in a registry that you can reach."
    )
    if shutil.which("apt-get"):
        remedies += " Or run `sudo apt-get install mmdebstrap`, which needs only a Debian mirror."
    return remedies


def _debian_tag() -> str:
    return content_tag("debian", SUITE, *BOOTSTRAPPED)


def _debian(builder: ImageBuilder) -> Image:
    def make() -> None:
        with tempfile.TemporaryDirectory(prefix="toolcell-") as folder:
            archive = Path(folder, "root.tar")
            _bootstrap(builder, archive)
            builder.progress("Importing Debian")
            builder.import_root(archive, _debian_tag())

    return builder.ensure(_debian_tag(), make)


def _bootstrap(builder: ImageBuilder, archive: Path) -> None:
    if not shutil.which("mmdebstrap"):
        raise SetupError(
            "Building the base image from a Debian mirror needs mmdebstrap. On Debian or Ubuntu, "
            "run `sudo apt-get install mmdebstrap`. Elsewhere, remove [images] debian_mirror."
        )
    mirror = builder.config.debian_mirror
    builder.progress("Bootstrapping Debian, once")
    command = [
        "mmdebstrap",
        "--variant=apt",
        f"--include={','.join(BOOTSTRAPPED)}",
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("man", "info", "locale")),
        # These are copies of the host's, and a mirror's address can hold a password.
        '--customize-hook=cd "$1/etc" && rm -f hostname resolv.conf'
        + (" apt/sources.list" if mirror else ""),
        SUITE,
        str(archive),
        *([mirror] if mirror else []),
    ]
    recent: deque[str] = deque(maxlen=10)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTHON")},
    ) as process:
        try:
            for line in process.stdout or ():
                recent.append(line.rstrip())
                builder.progress(f"Bootstrapping Debian: {line.removeprefix('I: ').rstrip()}")
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise SetupError("\n  ".join(["mmdebstrap could not build the base image:", *recent]))
