"""Makes large transfers on the channel cheaper, where it is a pair of pipes.

Docker reads and writes them 4 KiB at a time, and each piece would wake the supervisor. With a
larger pipe, the supervisor can sleep while many pieces move.
"""

from __future__ import annotations

import fcntl
import time

from ..channel import READ_BYTES

_LARGE_BYTES = 1024 * 1024
_SLEEP_SECONDS = 0.0005


class Pipes:
    """Enlarges a pipe only during a transfer, since the host limits the total size of pipes."""

    def __init__(self) -> None:
        self._large: set[int] = set()

    def pause(self, fd: int) -> None:
        """Lets bytes, or room for them, build up in this pipe. Does nothing if it cannot grow."""
        if fd in self._large or _resize(fd, _LARGE_BYTES):
            self._large.add(fd)
            time.sleep(_SLEEP_SECONDS)

    def shrink(self) -> None:
        """A pipe that holds too much stays large until the next time."""
        self._large = {fd for fd in self._large if not _resize(fd, READ_BYTES)}


def _resize(fd: int, size: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)
    except OSError:
        return False
    return True
