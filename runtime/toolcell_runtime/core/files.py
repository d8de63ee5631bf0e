"""A call's files on their way into or out of a sandbox.

They share one anonymous temporary file, so memory and descriptors stay flat, and a path that a
caller or a tool chose is only ever a label: the runtime never opens it.
"""

import functools
import hashlib
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Protocol, Self

from toolcell.v1 import call_pb2, runtime_pb2
from toolcell_runtime.core.limits import (
    CHUNK_BYTES,
    MAX_FILES,
    MAX_INLINE_FILE_BYTES,
    MAX_PATH_BYTES,
    MIB,
)

_UNCARRIED = re.compile("[\x00-\x1f\ud800-\udfff]")
_NOT_NAMES = frozenset({b"", b".", b".."})
_IN_MEMORY_BYTES = MIB // 4
_WORTH_A_THREAD_BYTES = MIB // 2
_hashing_threads = ThreadPoolExecutor(2, "hashing")


@functools.cache
def _keep_freed_buffers() -> None:
    """Has glibc reuse the memory of one piece of a file for the next.

    It gives freed memory back to the system, and pays a page fault for each 4 KiB to get it again,
    until it has once freed a large block. From then on it keeps up to twice that block's size.
    """
    bytes(8 * MIB)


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


class _Sha256:
    """Hashes a large piece on another thread, while its caller receives the next piece."""

    __slots__ = ("_hash", "_pending")

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._pending: Future[None] | None = None

    def update(self, data: bytes) -> None:
        if self._pending:
            self._pending = self._pending.result()
        if len(data) < _WORTH_A_THREAD_BYTES:
            self._hash.update(data)
        else:
            self._pending = _hashing_threads.submit(self._hash.update, data)

    def hexdigest(self) -> str:
        if pending := self._pending:
            pending.result()
        return self._hash.hexdigest()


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
        if not (file := self._file):
            self._file = file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            _keep_freed_buffers()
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
        self._starts: dict[str, int] = {}
        self._hashes: list[_Sha256] = []
        self._folders: set[str] = set()
        self._latest = ""
        self._spool = _Spool()

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, path: str, data: bytes, executable: bool = False) -> None:
        """Extend the latest file if `path` names it, else begin a new one."""
        if path != self._latest or not self._starts:
            self._begin(path)
        if self.size + len(data) > self.max_bytes:
            raise TooLarge(f"The files are larger than {self.max_bytes // MIB} MiB together.")
        if executable:
            self.executable.add(path)
        self._spool.append(data)
        self._hashes[-1].update(data)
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

    def extents(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Yield each file's path, and where its bytes start and end among all the files' bytes."""
        bounds = itertools.pairwise([*self._starts.values(), self.size])
        return zip(self._starts, bounds, strict=True)

    def read(self, offset: int, size: int) -> bytes:
        """Part of all the files' bytes, as if they were one. Several threads can read at once."""
        return self._spool.read(offset, min(size, self.size - offset))

    def chunks(self, most: int = CHUNK_BYTES) -> Iterator[tuple[str, bytes]]:
        """Yield (path, data) in order. An empty file is one empty chunk."""
        block, offset = b"", 0  # One read serves many small files.
        for path, (start, end) in self.extents():
            while True:
                stop = min(end, start + most)
                if stop > offset + len(block):
                    block, offset = self.read(start, max(stop - start, _IN_MEMORY_BYTES)), start
                yield path, block[start - offset : stop - offset]
                if (start := stop) == end:
                    break

    def describe(self, *, content: bool) -> list[call_pb2.File]:
        holder = call_pb2.Call()
        self.describe_in(holder, content=content)
        return list(holder.files)

    def describe_in(self, call: call_pb2.Call, *, content: bool) -> None:
        """Replaces the call's list of files. This copies less than extending it would."""
        del call.files[:]
        add, executable = call.files.add, self.executable
        for (path, (start, end)), digest in zip(self.extents(), self._hashes, strict=True):
            file = add()
            file.path, file.size, file.sha256 = path, end - start, digest.hexdigest()
            if path in executable:
                file.executable = True
        if content:
            for file, (_, data) in zip(call.files, self.chunks(sys.maxsize), strict=True):
                file.content = data

    def close(self) -> None:
        self._spool.close()

    # A call, its RPC and a fallback can each be the last to need the files.
    __del__ = close

    def _begin(self, path: str) -> None:
        if len(self._starts) >= MAX_FILES:
            raise TooLarge(f"There are more than {MAX_FILES:,} files.")
        check_path(path)
        clashes = path in self._starts or path in self._folders
        if (parent := path.rpartition("/")[0]) and parent not in self._folders:
            folders = set(itertools.accumulate(parent.split("/"), "{}/{}".format))
            clashes = clashes or not self._starts.keys().isdisjoint(folders)
            if not clashes:
                self._folders |= folders
        if clashes:
            raise BadPath(f"{path[:100]!r} clashes with the path of an earlier file.")
        self._starts[path], self._latest = self.size, path
        self._hashes.append(_Sha256())
