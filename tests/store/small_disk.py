"""A real file system that is small enough to fill."""

import errno
import os
import subprocess
from contextlib import contextmanager

import pytest

_AS_ROOT = [] if os.getuid() == 0 else ["sudo", "--non-interactive"]


@contextmanager
def small_disk(path):
    path.mkdir()
    options = f"size=16m,mode=700,uid={os.getuid()}"
    subprocess.run([*_AS_ROOT, "mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run([*_AS_ROOT, "umount", "--lazy", path], check=True)


def fill(disk):
    """Returns the file to remove to make room again."""
    with pytest.raises(OSError) as raised:
        (disk / "filler").write_bytes(bytes(17 << 20))
    assert raised.value.errno == errno.ENOSPC
    return disk / "filler"
