"""What a workspace's processes print: a call's output, cut to its limit, and the rest."""

from __future__ import annotations

import os

from .. import frames, layout, work_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .stream import Stream

_NAMES = {frames.STDOUT: "stdout", frames.STDERR: "stderr"}
_MARKER_BYTES = 160
_BACKGROUND_LOG = f"{layout.OUTPUT}/background.log"
_BACKGROUND_LOG_BYTES = 4 * 1024 * 1024


class CallOutput:
    """Sends the first half of the limit as it is written, and holds the rest until the call ends.

    Past the limit only the end is held, and everything goes to a file, up to `file_bytes`.
    """

    def __init__(self, stream: Stream, limit: int, file_bytes: int) -> None:
        self._stream = stream
        self._limit = limit
        self._file_bytes = self._file_room = file_bytes
        self._total = self._sent = 0
        self._parts = {kind: _Part(f"{stream.id}.{name}") for kind, name in _NAMES.items()}

    def write(self, kind: int, data: bytes) -> None:
        if self._total <= self._limit < self._total + len(data):
            _remove_older_output(keep_bytes=self._file_bytes // 2)
            for each in self._parts.values():
                self._save(each, bytes(each.start + each.rest))
        part = self._parts[kind]
        part.size += len(data)
        self._total += len(data)
        if start := data[: self._limit // 2 - self._sent]:
            self._stream.send(kind, start)
            self._sent += len(start)
            part.start += start
        part.rest += data[len(start) :]
        if self._total > self._limit:
            self._save(part, data)
            del part.rest[: -self._limit]

    def close(self) -> None:
        room = self._limit - self._sent
        if self._total > self._limit:
            room = max(room - 2 * _MARKER_BYTES, room // 2)
        # The shorter of the two goes first, and leaves what it does not need to the other.
        parts = sorted(self._parts.items(), key=lambda item: len(item[1].rest))
        for (kind, part), sharers in zip(parts, (2, 1), strict=True):
            share = room if self._total <= self._limit else room // sharers
            end = bytes(part.rest[max(len(part.rest) - share, 0) :])
            room -= len(end)
            if missing := part.size - len(part.start) - len(end):
                self._mark_cut(kind, part, missing)
            for start in range(0, len(end), frames.CHUNK_BYTES):
                self._stream.send(kind, end[start : start + frames.CHUNK_BYTES])

    def _mark_cut(self, kind: int, part: _Part, missing: int) -> None:
        where = f"All of it is in {part.path}."
        if part.saved < part.size:
            where = f"Its first {part.saved:,} bytes are in {part.path}." if part.saved else ""
        marker = f"{missing:,} bytes were left out here. {where}".strip()
        self._stream.send(frames.OUTPUT_CUT, bytes([kind]) + f"\n[{marker}]\n".encode())
        self._stream.note(
            f"The output passed its limit of {self._limit:,} bytes, so the middle of "
            f"{_NAMES[kind]} was left out. {where}".strip()
        )

    def _save(self, part: _Part, data: bytes) -> None:
        if data := data[: self._file_room]:
            if _append(part.path, data):
                part.saved += len(data)
                self._file_room -= len(data)
            else:
                self._file_room = 0


class _Part:
    """A call's stdout, or its stderr."""

    def __init__(self, name: str) -> None:
        self.path = f"{layout.OUTPUT}/{name}"
        self.start = bytearray()
        self.rest = bytearray()
        self.size = self.saved = 0


def log_background(data: bytes) -> None:
    """Keeps what is printed outside any call. A log that is full starts again."""
    if _append(_BACKGROUND_LOG, data) > _BACKGROUND_LOG_BYTES:
        work_folder.discard(_BACKGROUND_LOG)


def _append(path: str, data: bytes) -> int:
    """Returns the file's new size, or 0 if it cannot be written."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        os.makedirs(layout.OUTPUT, exist_ok=True)
        fd = os.open(path, flags, 0o644)
        try:
            work_folder.write_all(fd, data)
            return os.fstat(fd).st_size
        finally:
            os.close(fd)
    except OSError:
        return 0


def _remove_older_output(keep_bytes: int) -> None:
    """Saved output takes the workspace's disk, so only the newest files stay."""
    try:
        with os.scandir(layout.OUTPUT) as entries:
            files = [(each.stat(follow_symlinks=False), each.path) for each in entries]
    except OSError:
        return
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        if path.endswith((".stdout", ".stderr")):
            keep_bytes -= status.st_size
            if keep_bytes < 0:
                work_folder.discard(path)
