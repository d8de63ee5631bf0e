"""A real file system that is small enough to fill. Mounting it needs root."""

import errno
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk):
    """Returns the file to remove to make room again."""
    with pytest.raises(OSError) as raised:
        (disk / "filler").write_bytes(bytes(17 << 20))
    assert raised.value.errno == errno.ENOSPC
    return disk / "filler"
