"""The work folder: receives files before a call, and finds what has changed after it.

Any path may be a link or a pipe that a tool left. So a file is only ever created anew, and read
only if it is regular. In a workspace, other processes may be changing the folder meanwhile.

Neither a write through a memory map nor one within the same clock tick need move a file's time. So
a file is also compared by its checksum, unless its access time was cleared and shows no use since.
"""

from __future__ import annotations

import os
import stat
import time
from binascii import crc32

from . import frames, libc
from .layout import OUTPUT, PRIVATE, SCRATCH, WORK
from .meter import process_ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_ROOT = os.fsencode(WORK)
_CLOCK_TICK_NS = 20_000_000
# Clearing an access time looks like a change to git, so a small file is read again instead.
_SMALL_BYTES = 65536
# Settings, caches, and the temporary folders of multiprocessing, pytest and pip.
_NOT_RESULTS = (".", "pymp-", "pytest-of-", "pip-")
_NAMES_IN_NOTE = 5


def create(path: bytes, mode: int = 0o644) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.lexists(path):
        os.unlink(path)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def install(folder: str, bundle: list[tuple[str, int, bytes]]) -> None:
    os.makedirs(folder, exist_ok=True)
    for name, mode, content in bundle:
        store(f"{folder}/{name}", content, mode)


def store(path: str, content: bytes, mode: int = 0o644) -> None:
    try:  # Nearly always, the folder is there and the file is not.
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except OSError:
        fd = create(os.fsencode(path), mode)
    try:
        write_all(fd, content)
    finally:
        os.close(fd)


def repair() -> None:
    """Make the work folder usable again, if a call has removed, replaced or locked it."""
    if os.path.islink(WORK) or not os.path.isdir(WORK):
        discard(WORK)
        os.mkdir(WORK)
    elif not os.access(WORK, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(WORK, 0o755)


def discard(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        return


def chunks(path: bytes, size: int) -> Iterator[bytes]:
    """At most `size` bytes of a regular file. An empty file is one empty chunk."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        for start in range(0, size or 1, frames.CHUNK_BYTES):
            yield os.read(fd, min(frames.CHUNK_BYTES, size - start))
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes | memoryview) -> None:
    while (count := os.write(fd, data)) < len(data):
        data = memoryview(data)[count:]


def listed(paths: list[str]) -> str:
    """The first few paths, for a note."""
    names = ", ".join(repr(path[:200]) for path in paths[:_NAMES_IN_NOTE])
    return names + f" and {len(paths) - _NAMES_IN_NOTE:,} more" * (len(paths) > _NAMES_IN_NOTE)


class WorkFolder:
    """Remembers the files and links as the caller last had them, and reports the difference."""

    def __init__(self) -> None:
        self.left_behind: list[bytes] = []
        """What the last `changes` found and could not send."""
        self._known: dict[bytes, tuple[tuple[int, ...], int | None]] = {}
        """Each file's signature and checksum, as the caller last had it."""
        self._seen_outside = {os.path.basename(WORK), os.path.basename(OUTPUT)}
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

    def make_executable(self) -> None:
        """Applies to the file that is being received."""
        if self._incoming:
            os.fchmod(self._fd, 0o755)

    def finish_receiving(self) -> str:
        """What went wrong with the call's files, if anything."""
        self._close_incoming()
        problem, self._problem = self._problem, ""
        return problem

    def changes(self, max_files: int, max_bytes: int, keep: bool) -> Iterator[tuple[int, bytes]]:
        """The frames for each new or changed file that fits, each link, and each removal.

        With `keep`, more calls will follow, so it remembers what it saw and changes no mode.
        """
        self.left_behind = []
        missing, max_links = set(self._known), frames.MAX_LINKS
        began = time.time_ns()
        for name, status in _walk(unlock=not keep):
            missing.discard(name)
            path = _ROOT + b"/" + name
            signature, checksum = self._known.get(name, ((), None))
            try:
                if self._is_unchanged(path, status, signature, checksum):
                    pass
                elif stat.S_ISLNK(status.st_mode) and max_links:
                    max_links, checksum = max_links - 1, None
                    yield frames.LINK, name + b"\0" + os.readlink(path)
                elif stat.S_ISREG(status.st_mode) and max_files and status.st_size <= max_bytes:
                    max_files, max_bytes, checksum = max_files - 1, max_bytes - status.st_size, 0
                    for data in chunks(path, status.st_size):
                        checksum = crc32(data, checksum)
                        yield frames.FILE, name + b"\0" + data
                    if status.st_mode & stat.S_IXUSR:
                        yield frames.EXECUTABLE, name
                else:  # It is not read, as it may be a huge sparse file.
                    self.left_behind.append(name)
                    checksum = None
            except FileNotFoundError:
                continue
            except OSError:
                if not keep:
                    raise
                if signature != _signature(status):
                    self.left_behind.append(name)
                checksum = None
            if keep:
                self._remember(name, status, checksum, began)
        for name in sorted(filter(_is_gone, missing))[: frames.MAX_REMOVED]:
            if self._known.pop(name, None):
                yield frames.REMOVED, name
        self._mapped = _mapped_inodes() if keep and self._known else set()

    def note_on_files_outside(self) -> str:
        """Names what has appeared in /tmp, which a model may take for a file that was returned."""
        try:
            new = set(os.listdir(SCRATCH)) - self._seen_outside
        except OSError:
            return ""
        self._seen_outside |= new
        paths = [f"{SCRATCH}/{name}" for name in sorted(new) if not name.startswith(_NOT_RESULTS)]
        if not paths:
            return ""
        return f"Not returned: {listed(paths)}. To return a file, save it under {WORK}."

    def acknowledge(self, path: str, checksum: int | None) -> None:
        """The caller has put this file or link here, so it is not a change to report."""
        if path.startswith(f"{WORK}/"):
            self._known[os.fsencode(path[len(WORK) + 1 :])] = _signature(os.lstat(path)), checksum

    def acknowledge_all(self) -> None:
        self._known = {name: (_signature(status), None) for name, status in _walk(unlock=False)}

    def forget(self, path: str) -> None:
        """The caller has removed this file or folder."""
        name = os.fsencode(os.path.relpath(path, WORK))
        if not self._known.pop(name, None):
            for each in [each for each in self._known if each.startswith(name + b"/")]:
                del self._known[each]

    def _is_unchanged(
        self, path: bytes, status: os.stat_result, signature: tuple[int, ...], checksum: int | None
    ) -> bool:
        if signature != _signature(status):
            return False
        if checksum is None or not self._may_be_mapped(status):
            return True
        found = 0
        for data in chunks(path, status.st_size):
            found = crc32(data, found)
        return found == checksum

    def _may_be_mapped(self, status: os.stat_result) -> bool:
        if status.st_atime_ns or status.st_ino in self._mapped:
            return True
        if self._mmap_updates_atime is None:
            self._mmap_updates_atime = _probe_mmap_updates_atime()
        return not self._mmap_updates_atime

    def _close_incoming(self) -> None:
        if self._incoming:
            # With its time moved back by a tick, any later write shows.
            os.utime(self._fd, ns=(0, time.time_ns() - _CLOCK_TICK_NS))
            self._known[self._incoming] = _signature(os.fstat(self._fd)), self._checksum
            os.close(self._fd)
            self._incoming = b""

    def _remember(
        self, name: bytes, status: os.stat_result, checksum: int | None, now: int
    ) -> None:
        self._known[name] = _signature(status), checksum
        is_settled = now - status.st_mtime_ns > _CLOCK_TICK_NS
        if checksum is not None and status.st_size > _SMALL_BYTES and is_settled:
            libc.clear_access_time(_ROOT + b"/" + name)


def _walk(*, unlock: bool) -> Iterator[tuple[bytes, os.stat_result]]:
    """Each regular file and link. With `unlock`, what cannot be read is made readable."""
    pending = [_ROOT]
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            needed = 0o500 if is_folder else 0o400
            if unlock and status.st_mode & needed != needed:
                os.chmod(path, status.st_mode | needed)
            if is_folder:
                pending += [path + b"/" + name for name in sorted(os.listdir(path), reverse=True)]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        if path != _ROOT and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            yield path[len(_ROOT) + 1 :], status


def _is_gone(name: bytes) -> bool:
    """A file that the walk did not meet may only be in a folder that cannot be read."""
    try:
        os.lstat(_ROOT + b"/" + name)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return os.access(os.path.dirname(_ROOT + b"/" + name), os.R_OK)


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode & stat.S_IXUSR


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
