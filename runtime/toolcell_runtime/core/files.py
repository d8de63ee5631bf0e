"""A call's files on their way into or out of a sandbox.

They share one anonymous temporary file, so memory and descriptors stay flat, and a path that a
caller or a tool chose is only ever a label: the runtime never opens it.
"""

import hashlib
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Protocol, Self

from toolcell.v1 import call_pb2, runtime_pb2
from toolcell_runtime.core.limits import (
    CHUNK_BYTES,
    MAX_FILES,
    MAX_INLINE_FILE_BYTES,
    MAX_PATH_BYTES,
    MIB,
)

if TYPE_CHECKING:
    from hashlib import _Hash

_UNCARRIED = re.compile("[\x00-\x1f\ud800-\udfff]")
_NOT_NAMES = frozenset({b"", b".", b".."})
_IN_MEMORY_BYTES = MIB // 4


class BadPath(ValueError):
    """The path could leave the work folder, or clashes with another file's."""


class TooLarge(ValueError):
    """There are more files or bytes than the limits allow."""


class Filter(Protocol):
    def feed(self, data: bytes) -> bytes: ...

    def flush(self) -> bytes: ...


def check_path(path: str) -> None:
    """Raises BadPath unless the path is plain text that names something under a folder."""
    encoded = path.encode(errors="replace")
    parts = encoded.split(b"/")
    if (
        len(encoded) > MAX_PATH_BYTES
        or not _NOT_NAMES.isdisjoint(parts)
        or max(map(len, parts)) > 255
        or _UNCARRIED.search(path)
    ):
        raise BadPath(
            f"{path[:100]!r} is not a file path that Toolcell carries. Give a relative UTF-8 "
            f"path of at most {MAX_PATH_BYTES:,} bytes (255 a part), with no empty, '.' or "
            "'..' part and no control character."
        )


@dataclass
class _Entry:
    offset: int
    size: int = 0
    digest: "_Hash" = field(default_factory=hashlib.sha256)


class _Spool:
    """Bytes in a temporary file, but for the last few. Several threads can read at once."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._written = 0
        self._unwritten = bytearray()

    def append(self, data: bytes) -> None:
        if len(self._unwritten) + len(data) <= _IN_MEMORY_BYTES:
            self._unwritten += data
            return
        self._file = file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        end = self._written
        for piece in (memoryview(self._unwritten), memoryview(data)):
            while piece:
                count = os.pwrite(file.fileno(), piece, end)
                piece, end = piece[count:], end + count
        self._written, self._unwritten = end, bytearray()

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        if self._file and offset < self._written:
            data = os.pread(self._file.fileno(), min(size, self._written - offset), offset)
        if len(data) == size:
            return data
        start = offset + len(data) - self._written
        return data + self._unwritten[start : start + size - len(data)]

    def close(self) -> None:
        if self._file:
            self._file.close()


class Files:
    """A set of files of at most `max_bytes` in all, written one after another."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self.executable: set[str] = set()
        """The paths of the files that may be executed."""
        self._entries: dict[str, _Entry] = {}
        self._folders: set[str] = set()
        self._latest = ""
        self._spool = _Spool()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, path: str, data: bytes, executable: bool = False) -> None:
        """Extend the latest file if `path` names it, else begin a new one."""
        if path != self._latest or not self._entries:
            self._begin(path)
        if self.size + len(data) > self.max_bytes:
            raise TooLarge(f"The files are larger than {self.max_bytes // MIB} MiB together.")
        if executable:
            self.executable.add(path)
        entry = self._entries[path]
        self._spool.append(data)
        entry.digest.update(data)
        entry.size += len(data)
        self.size += len(data)

    @classmethod
    def taken_from(cls, request: runtime_pb2.ExecuteRequest) -> Self | None:
        """Move the request's own files, if it has any, out of it."""
        if not request.files:
            return None
        files = cls(MAX_INLINE_FILE_BYTES)
        for file in request.files:
            files._begin(file.path)
            files.add(file.path, file.content, file.executable)
        del request.files[:]
        return files

    def filtered(self, new_filter: Callable[[], Filter]) -> "Files":
        """A copy in which each file has passed through a filter of its own."""
        copy = Files(sys.maxsize)
        copy.executable = self.executable
        for path, chunks in itertools.groupby(self.chunks(), key=lambda chunk: chunk[0]):
            each = new_filter()
            for _, data in chunks:
                copy.add(path, each.feed(data))
            copy.add(path, each.flush())
        return copy

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        """Yield (path, data) in order. An empty file is one empty chunk."""
        for path, entry in self._entries.items():
            for start in range(0, entry.size or 1, CHUNK_BYTES):
                size = min(CHUNK_BYTES, entry.size - start)
                yield path, self._spool.read(entry.offset + start, size)

    def size_of(self, path: str) -> int:
        return self._entries[path].size

    def describe(self, *, content: bool) -> list[call_pb2.File]:
        return [
            call_pb2.File(
                path=path,
                size=entry.size,
                sha256=entry.digest.hexdigest(),
                executable=path in self.executable,
                content=self._spool.read(entry.offset, entry.size) if content else b"",
            )
            for path, entry in self._entries.items()
        ]

    def close(self) -> None:
        self._spool.close()

    # A call, its RPC and a fallback can each be the last to need the files.
    __del__ = close

    def _begin(self, path: str) -> None:
        if len(self._entries) >= MAX_FILES:
            raise TooLarge(f"There are more than {MAX_FILES:,} files.")
        check_path(path)
        folders: set[str] = set()
        if (parent := path.rpartition("/")[0]) and parent not in self._folders:
            folders.update(itertools.accumulate(parent.split("/"), "{}/{}".format))
        if path in self._entries or path in self._folders or self._entries.keys() & folders:
            raise BadPath(f"{path[:100]!r} clashes with the path of an earlier file.")
        self._folders |= folders
        self._entries[path], self._latest = _Entry(self.size), path
