"""Cuts files into chunks where their content decides, so that a small change costs one chunk."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from pyfastcdc import FastCDC

from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB

MIN_CHUNK_BYTES = MIB // 16
MAX_CHUNK_BYTES = MIB
_AVERAGE_CHUNK_BYTES = MIB // 4


def chunks_of(files: Files, seed: int) -> Iterator[bytes]:
    """The files' bytes in order. `seed` is a secret, so that the sizes do not identify a file.

    A large file has chunks of its own, and so is shared whatever it is sent with. Small files that
    follow one another are packed together, so that a thousand of them take only a few writes.
    """
    cutter = FastCDC(
        _AVERAGE_CHUNK_BYTES, min_size=MIN_CHUNK_BYTES, max_size=MAX_CHUNK_BYTES, seed=seed
    )

    def path_if_large(piece: tuple[str, bytes]) -> str:
        return piece[0] if files.size_of(piece[0]) >= MIN_CHUNK_BYTES else ""

    for _, pieces in groupby(files.chunks(), path_if_large):
        yield from _cut(cutter, (data for _, data in pieces))


def _cut(cutter: FastCDC, pieces: Iterable[bytes]) -> Iterator[bytes]:
    uncut = bytearray()
    for piece in pieces:
        uncut += piece
        if len(uncut) > MAX_CHUNK_BYTES:
            # The last chunk ends only because the buffer does, so it is cut again with more.
            *whole, last = (bytes(chunk.data) for chunk in cutter.cut_buf(uncut))
            yield from whole
            uncut = bytearray(last)
    yield from (bytes(chunk.data) for chunk in cutter.cut_buf(uncut))
