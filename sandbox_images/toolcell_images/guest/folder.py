"""The work folder: files in before a call, and what the call made or changed out after it.

No process of the tool runs meanwhile, but any path may be a link or a pipe that it left. So a file
is only ever created anew, and read only if it is regular and reached through no link.
"""

from __future__ import annotations

import os
import stat
import time

from . import frames
from .layout import WORK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .link import Link

_ROOT = os.fsencode(WORK)
_CLOCK_TICK_NS = 20_000_000


def create(path: bytes, mode: int = 0o644) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.lexists(path):
        os.unlink(path)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


class Folder:
    def __init__(self) -> None:
        self._known: dict[bytes, tuple[int, int, int]] = {}
        self._incoming = b""
        self._fd = -1
        self._problem = ""
        os.makedirs(WORK, exist_ok=True)

    def receive(self, payload: bytes) -> None:
        name, _, data = payload.partition(b"\0")
        if self._problem:
            return
        try:
            if name != self._incoming:
                self._close_incoming()
                self._fd = create(_ROOT + b"/" + name)
                self._incoming = name
            write_all(self._fd, data)
        except OSError as error:
            self._problem = f"The file {name.decode()!r} could not be stored: {error.strerror}."

    def finish_receiving(self) -> str:
        """What went wrong with the call's files, if anything."""
        self._close_incoming()
        problem, self._problem = self._problem, ""
        return problem

    def send_changes(self, link: Link, max_files: int, max_bytes: int, keep: bool) -> int:
        """Send each new or changed file that fits. Returns HIT_FILES if any did not."""
        hits = 0
        before, self._known = self._known, {}
        for name, status in self._walk():
            if before.get(name) != _signature(status):
                if max_files and status.st_size <= max_bytes:
                    max_files -= 1
                    max_bytes -= status.st_size
                    _send(link, name, status)
                else:
                    hits = frames.HIT_FILES
            if keep:
                self._remember(name, status)
        return hits

    def _close_incoming(self) -> None:
        if self._incoming:
            self._remember(self._incoming, os.fstat(self._fd))
            os.close(self._fd)
            self._incoming = b""

    def _remember(self, name: bytes, status: os.stat_result) -> None:
        # File times move in ticks, so a write within this one would go unseen: move the time back.
        if abs(time.time_ns() - status.st_mtime_ns) < _CLOCK_TICK_NS:
            path = _ROOT + b"/" + name
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - _CLOCK_TICK_NS))
            status = os.lstat(path)
        self._known[name] = _signature(status)

    def _walk(self) -> Iterator[tuple[bytes, os.stat_result]]:
        pending = [_ROOT]
        while pending:
            path = pending.pop()
            try:
                status = os.lstat(path)
            except FileNotFoundError:  # The tool removed the work folder itself.
                os.mkdir(path)
                continue
            if stat.S_ISDIR(status.st_mode):
                if status.st_mode & 0o500 != 0o500:
                    os.chmod(path, status.st_mode | 0o500)
                pending += [path + b"/" + name for name in sorted(os.listdir(path), reverse=True)]
            elif stat.S_ISREG(status.st_mode) and path != _ROOT:
                yield path[len(_ROOT) + 1 :], status


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _send(link: Link, name: bytes, status: os.stat_result) -> None:
    path = _ROOT + b"/" + name
    if not status.st_mode & 0o400:
        os.chmod(path, status.st_mode | 0o400)
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        for start in range(0, status.st_size or 1, frames.CHUNK_BYTES):
            data = os.read(fd, min(frames.CHUNK_BYTES, status.st_size - start))
            link.send(frames.FILE, name + b"\0" + data)
            link.flush()
    finally:
        os.close(fd)
