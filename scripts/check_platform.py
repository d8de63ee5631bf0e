"""Stops `make install` at once on a platform for which some locked dependency has no wheel.

It runs before anything is installed, on whichever Python the user has.
"""

import platform
import sys

SUPPORTED = (
    "CPython 3.11 to 3.14, on Linux with glibc 2.28 or later (x86-64 or arm64), or on macOS 15 or "
    "later on Apple silicon"
)


def _version(text: str) -> "tuple[int, ...]":
    return tuple(int(part) for part in text.split(".")[:2] if part.isdigit())


def unsupported() -> str:
    """What is not supported about this platform, or "" if it is supported."""
    python, version = platform.python_implementation(), platform.python_version()
    if python != "CPython" or not (3, 11) <= _version(version) <= (3, 14):
        return f"{python} {version}. Set PYTHON to another one, as in `make PYTHON=python3.13`"
    system, machine = platform.system(), platform.machine()
    if system == "Linux" and machine in ("x86_64", "aarch64"):
        library, release = platform.libc_ver()
        if library != "glibc":
            return "a Linux without glibc, such as Alpine"
        return "" if _version(release) >= (2, 28) else f"glibc {release}"
    if system == "Darwin" and machine == "arm64":
        release = platform.mac_ver()[0]
        return "" if _version(release) >= (15,) else f"macOS {release}"
    return f"{'macOS' if system == 'Darwin' else system} on {machine}"


if __name__ == "__main__" and unsupported():
    sys.exit(
        f"Toolcell needs {SUPPORTED}. This is {unsupported()}.\n"
        "Elsewhere some dependencies have no wheels. To try building them, add ANY_PLATFORM=1."
    )
