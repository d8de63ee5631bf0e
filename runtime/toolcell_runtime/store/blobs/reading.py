"""Reads files back from a blob, checking each against its recorded hash. It needs no runtime."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256

from toolcell.v1.call_pb2 import File
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.store.blobs.backends import Backend
from toolcell_runtime.store.keys import BodyKeys, damaged

_CHUNKS_AT_ONCE = 4


class KeyRetired(Exception):
    """The blob has been destroyed on purpose, by retiring the key that encrypted it."""


def context_of(chunk_id: str) -> bytes:
    """Binds a chunk to its id, so that one cannot be put in another's place."""
    return f"chunk {chunk_id}".encode()


def read_files(
    backend: Backend, keys: BodyKeys, chunk_ids: Sequence[str], files: Iterable[File]
) -> Iterator[tuple[File, bytes]]:
    """Yields each file's bytes in pieces of at most 1 MiB. An empty file is one empty piece.

    Raises KeyRetired, OSError, or RequestError(DATA_LOSS) in place of a wrong file's last piece.
    """
    chunks, unread = _decrypted(backend, keys, chunk_ids), memoryview(b"")
    for file in files:
        if not file.size:
            yield file, b""
        digest, left = sha256(), file.size
        while left:
            if not (unread := unread or memoryview(next(chunks, b""))):
                raise damaged("holds fewer bytes than its files have")
            piece = bytes(unread[: min(left, CHUNK_BYTES)])
            unread = unread[len(piece) :]
            digest.update(piece)
            left -= len(piece)
            if not left and digest.hexdigest() != file.sha256:
                raise damaged("holds a file that does not have its recorded hash")
            yield file, piece


def _decrypted(backend: Backend, keys: BodyKeys, ids: Sequence[str]) -> Iterator[bytes]:
    for start in range(0, len(ids), _CHUNKS_AT_ONCE):
        wanted = ids[start : start + _CHUNKS_AT_ONCE]
        found = backend.read(wanted)
        for chunk_id in wanted:
            if chunk_id not in found:
                raise damaged(
                    "lacks part of a file. If the store was moved or restored, its blobs folder "
                    "or its [store.s3] must go with it"
                )
            if (plain := keys.open(found[chunk_id], context_of(chunk_id))) is None:
                raise KeyRetired
            yield plain
