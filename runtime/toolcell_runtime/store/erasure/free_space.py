"""Zeroes the unused part of each page of the SQLite file that is named on the command line.

With `secure_delete`, SQLite zeroes a deleted row, but not the copy that it left in a page when it
moved the row earlier. VACUUM removes those, but stops all writes until it has rewritten the file.
This writes only to the "unallocated region" (https://sqlite.org/fileformat2.html#b_tree_pages),
which SQLite never reads, a few pages at a time.

It must be a process of its own, since closing the file would drop the runtime's locks on it.
"""

import os
import struct
import sys
import time
from contextlib import closing
from pathlib import Path

from toolcell_runtime.store.drivers import Connection, Sqlite

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
"""By the first byte of a b-tree page."""
# Other pages begin with a page's number. Below this, its first byte is none of those above.
_MAX_PAGES = 2**25
_PAGES_AT_ONCE = 1024
_WAIT_SECONDS = 10


def zero(driver: Sqlite) -> None:
    """Raises TimeoutError if a long read is in the way, and ValueError for an unusual file."""
    with (
        driver.path.open("r+b", buffering=0) as file,
        closing(driver.connect()) as writer,
        closing(driver.connect()) as other,
    ):
        size, first = writer.value("PRAGMA page_size"), 1  # The first page has only the schema.
        while first < writer.value("PRAGMA page_count"):
            _stop_writes(writer, other)
            if (
                writer.value("PRAGMA auto_vacuum")
                or writer.value("PRAGMA page_count") >= _MAX_PAGES
            ):
                raise ValueError("it uses auto_vacuum, or has too many pages")
            data = os.pread(file.fileno(), _PAGES_AT_ONCE * size, first * size)
            for offset in range(0, len(data), size):
                start, end = _unallocated(data[offset : offset + size])
                if data[offset + start : offset + end].strip(b"\0"):
                    os.pwrite(file.fileno(), bytes(end - start), first * size + offset + start)
            # A change makes other connections drop their cached pages, which still have the bytes.
            writer.run(f"PRAGMA user_version = {writer.value('PRAGMA user_version')}")
            writer.run("COMMIT")
            first += _PAGES_AT_ONCE
            time.sleep(0.03)  # SQLite's lock has no queue, so this lets calls have it.
        os.fsync(file.fileno())


def _stop_writes(writer: Connection, other: Connection) -> None:
    """Takes the write lock with nothing left to checkpoint, so that nobody writes to the file."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        writer.run("BEGIN IMMEDIATE")
        [(busy, logged, copied)] = other.all("PRAGMA wal_checkpoint(PASSIVE)")
        if not busy and logged == copied:
            return
        writer.run("ROLLBACK")
        time.sleep(0.03)
    raise TimeoutError("a long read, such as a backup or `toolcell audit verify`, is in the way")


def _unallocated(page: bytes) -> tuple[int, int]:
    kind, _, cells, content = struct.unpack_from(">BHHH", page)
    if kind not in _HEADER_BYTES:
        return 0, 0
    return _HEADER_BYTES[kind] + 2 * cells, min(content or 65536, len(page))


if __name__ == "__main__":
    try:
        zero(Sqlite(Path(sys.argv[1])))
    except (OSError, ValueError, Sqlite.error) as error:
        sys.exit(str(error))
