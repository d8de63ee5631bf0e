"""The work folder and pip's packages as a tar file, to save a workspace and bring it back."""

from __future__ import annotations

import io
import os
import stat
import tarfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from .. import frames, layout, work_folder

_READ_BYTES = 65536


def pack(packages: bool) -> Generator[bytes, None, None]:
    """The archive, in chunks that are never empty. Raises OSError."""
    work_folder.repair()
    held = bytearray()
    for piece in _pieces(packages):
        held += piece
        if len(held) >= 4 * frames.CHUNK_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held) + bytes(2 * tarfile.BLOCKSIZE)


def unpack(next_chunk: Callable[[], bytes]) -> None:
    """`next_chunk` returns nothing at the end. Raises OSError or TarError."""
    source = io.BufferedReader(_Chunks(next_chunk))
    with tarfile.open(fileobj=source, mode="r|", bufsize=_READ_BYTES) as archive:
        archive.copybufsize = _READ_BYTES  # type: ignore[attr-defined]
        # It is unpacked inside the sandbox, where its author could write anywhere already.
        archive.extraction_filter = lambda member, _: member
        archive.extractall(layout.WORK)


def _pieces(packages: bool) -> Iterator[bytes]:
    with ExitStack() as modes, tarfile.open(fileobj=io.BytesIO(), mode="w") as headers:
        pending = [os.path.relpath(layout.PACKAGES, layout.WORK)] if packages else []
        pending += sorted(os.listdir(layout.WORK), reverse=True)
        while pending:
            name = pending.pop()
            path = f"{layout.WORK}/{name}"
            try:
                member = headers.gettarinfo(path, name)
                if not member:  # A socket.
                    continue
                needed = 0o500 if member.isdir() else 0o400
                if member.mode & needed != needed:
                    os.chmod(path, member.mode | needed)
                    modes.callback(_restore_mode, path, member.mode)
                if member.isdir():
                    pending += [f"{name}/{each}" for each in sorted(os.listdir(path), reverse=True)]
            except FileNotFoundError:  # It may have just been removed.
                continue
            yield member.tobuf()
            if member.isreg():
                yield from _content(path, member.size)


def _content(path: str, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes and their padding, even if the file shrinks meanwhile."""
    missing = size + -size % tarfile.BLOCKSIZE
    with suppress(FileNotFoundError):
        for data in work_folder.chunks(os.fsencode(path), size):
            missing -= len(data)
            yield data
    for start in range(0, missing, frames.CHUNK_BYTES):
        yield bytes(min(frames.CHUNK_BYTES, missing - start))


def _restore_mode(path: str, mode: int) -> None:
    with suppress(OSError):
        os.chmod(path, stat.S_IMODE(mode))


class _Chunks(io.RawIOBase):
    def __init__(self, next_chunk: Callable[[], bytes]) -> None:
        self._next_chunk = next_chunk
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(self._next_chunk())
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
