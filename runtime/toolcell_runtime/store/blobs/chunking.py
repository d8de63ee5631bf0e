"""Cuts files into chunks where their content decides, so that a small change costs one chunk."""

from collections.abc import Iterator

from pyfastcdc import FastCDC

from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB

MAX_CHUNK_BYTES = 2 * MIB
LARGE_FILE_BYTES = 32 * MIB
_SMALL_FILE_BYTES = MIB // 16
# The least, the usual and the greatest size of a chunk. Each chunk costs a file or a request to
# store, whatever its size, so a large file gets larger ones, and so do packed small files.
_SIZES = _SMALL_FILE_BYTES, MIB // 4, MIB
_LARGE_SIZES = 3 * MIB // 4, MIB, MAX_CHUNK_BYTES


def chunks_of(files: Files, seed: int) -> Iterator[memoryview]:
    """The files' bytes in order. `seed` is a secret, so that the sizes do not identify a file.

    A file has chunks of its own, and so is shared whatever it is sent with. But small files that
    follow one another are packed together, so that a thousand of them take only a few writes.
    """
    packed_from = 0
    for _, (start, end) in files.extents():
        if end - start >= _SMALL_FILE_BYTES:
            yield from _cut(files, packed_from, start, _LARGE_SIZES, seed)
            sizes = _LARGE_SIZES if end - start >= LARGE_FILE_BYTES else _SIZES
            yield from _cut(files, start, end, sizes, seed)
            packed_from = end
    yield from _cut(files, packed_from, files.size, _LARGE_SIZES, seed)


def _cut(
    files: Files, start: int, end: int, sizes: tuple[int, int, int], seed: int
) -> Iterator[memoryview]:
    least, usual, greatest = sizes
    cutter = FastCDC(usual, min_size=least, max_size=greatest, seed=seed)
    while start < end:
        window = files.read(start, min(greatest, end - start))
        chunk = next(iter(cutter.cut_buf(window)))
        yield memoryview(window)[: chunk.length]
        start += chunk.length
