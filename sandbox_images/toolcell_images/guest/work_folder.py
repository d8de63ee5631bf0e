"""The work folder: receives files before a call, and sends back those that the call changed.

No process of the tool runs meanwhile, but any path may be a link or a pipe that it left. So a file
is only ever created anew, and read only if it is regular and reached through no link.

A write through a memory map need not move a file's time. So a file that a call may have mapped,
which is one that it accessed or that was mapped already, is also compared by its checksum.
"""

from __future__ import annotations

import os
import stat
import time
from binascii import crc32

from . import frames
from .layout import PRIVATE, WORK
from .meter import process_ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .channel import Channel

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


class WorkFolder:
    def __init__(self) -> None:
        self._known: dict[bytes, tuple[tuple[int, int, int], int | None]] = {}
        """Each file's signature and checksum, as the caller last had it."""
        self._mapped: set[int] = set()
        self._mmap_updates_atime: bool | None = None
        self._checksum = 0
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
                self._incoming, self._checksum = name, 0
            write_all(self._fd, data)
            self._checksum = crc32(data, self._checksum)
        except OSError as error:
            self._problem = f"The file {name.decode()!r} could not be stored: {error.strerror}."

    def finish_receiving(self) -> str:
        """What went wrong with the call's files, if anything."""
        self._close_incoming()
        problem, self._problem = self._problem, ""
        return problem

    def send_changes(self, channel: Channel, max_files: int, max_bytes: int, keep: bool) -> int:
        """Send each new or changed file that fits. Returns HIT_FILES if any did not."""
        hits = 0
        before, self._known = self._known, {}
        for name, status in self._walk():
            signature, checksum = before.get(name, (None, None))
            is_changed = signature != _signature(status)
            if not is_changed and checksum is not None and self._may_be_mapped(status):
                is_changed = checksum != _checksum(name, status)
            if is_changed:
                if max_files and status.st_size <= max_bytes:
                    max_files -= 1
                    max_bytes -= status.st_size
                    checksum = _send(channel, name, status)
                else:  # It is not read, as it may be a huge sparse file.
                    hits, checksum = frames.HIT_FILES, None
            if keep:
                self._remember(name, status, checksum)
        self._mapped = _mapped_inodes() if self._known else set()
        return hits

    def _may_be_mapped(self, status: os.stat_result) -> bool:
        if status.st_atime_ns or status.st_ino in self._mapped:
            return True
        if self._mmap_updates_atime is None:
            self._mmap_updates_atime = _probe_mmap_updates_atime()
        return not self._mmap_updates_atime

    def _close_incoming(self) -> None:
        if self._incoming:
            self._remember(self._incoming, os.fstat(self._fd), self._checksum)
            os.close(self._fd)
            self._incoming = b""

    def _remember(self, name: bytes, status: os.stat_result, checksum: int | None) -> None:
        # File times move in ticks, so a write within this one would go unseen: move the time back.
        modified = status.st_mtime_ns
        if abs(time.time_ns() - modified) < _CLOCK_TICK_NS:
            modified -= _CLOCK_TICK_NS
        # With an access time of 0, the next read or mmap can be detected.
        os.utime(_ROOT + b"/" + name, ns=(0, modified))
        self._known[name] = (status.st_ino, status.st_size, modified), checksum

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


def _probe_mmap_updates_atime() -> bool:
    """True on Linux, but not under gVisor or on a file system mounted with noatime."""
    try:
        import mmap

        with open(f"{PRIVATE}/{os.urandom(8).hex()}", "x+b", buffering=0) as file:
            os.unlink(file.name)
            file.truncate(1)
            os.utime(file.fileno(), ns=(0, 1))
            mmap.mmap(file.fileno(), 1).close()
            return bool(os.fstat(file.fileno()).st_atime_ns)
    except (OSError, ImportError):
        return False


def _mapped_inodes() -> set[int]:
    """The files that a process holds a shared map of."""
    inodes = set()
    for pid in process_ids() - {1}:
        try:
            with open(f"/proc/{pid}/maps", "rb") as maps:
                lines = [line.split() for line in maps if _ROOT in line]
        except OSError:  # The process has exited.
            continue
        inodes |= {int(words[4]) for words in lines if words[1].endswith(b"s")}
    return inodes


def _checksum(name: bytes, status: os.stat_result) -> int:
    checksum = 0
    for data in _chunks(name, status):
        checksum = crc32(data, checksum)
    return checksum


def _send(channel: Channel, name: bytes, status: os.stat_result) -> int:
    """Returns the file's checksum."""
    checksum = 0
    for data in _chunks(name, status):
        checksum = crc32(data, checksum)
        channel.send(frames.FILE, name + b"\0" + data)
        channel.flush()
    return checksum


def _chunks(name: bytes, status: os.stat_result) -> Iterator[bytes]:
    path = _ROOT + b"/" + name
    if not status.st_mode & 0o400:
        os.chmod(path, status.st_mode | 0o400)
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        for start in range(0, status.st_size or 1, frames.CHUNK_BYTES):
            yield os.read(fd, min(frames.CHUNK_BYTES, status.st_size - start))
    finally:
        os.close(fd)
