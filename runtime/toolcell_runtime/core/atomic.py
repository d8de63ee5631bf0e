"""Makes or replaces a file in one step, so that a reader or a crash never meets half of it."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """Gives a file to write, which durably takes the place of `path` unless the block raises.

    A file that exists keeps its permissions and, for root, its owner. A new one gets `mode`.
    """
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=f".{path.name}.", delete=False
    ) as draft:
        try:
            yield draft
            draft.flush()
            with suppress(FileNotFoundError):
                old = path.stat()
                mode = stat.S_IMODE(old.st_mode)
                if os.geteuid() == 0:
                    os.chown(draft.name, old.st_uid, old.st_gid)
            os.chmod(draft.name, mode)
            os.fsync(draft.fileno())
            os.replace(draft.name, path)
        except BaseException:
            os.unlink(draft.name)
            raise
    sync(path.parent)


class Draft:
    """A private file that gets its name only once it is whole and durable. It replaces none."""

    PREFIX = ".toolcell-draft-"

    def __init__(self, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=self.PREFIX)
        self._draft, self._file = Path(name), os.fdopen(descriptor, "wb")
        self._kept: Path | None = None
        self.write = self._file.write

    def keep_as(self, path: Path) -> None:
        """Raises FileExistsError if the name is taken."""
        self._file.flush()
        os.fsync(self._file.fileno())
        path.touch(0o600, exist_ok=False)  # Not a hard link, which many network mounts lack.
        self._kept = self._draft.replace(path)
        sync(path.parent)

    def undo(self) -> None:
        """Removes the file, if it has been kept."""
        if self._kept:
            self._kept.unlink()

    def close(self) -> None:
        self._draft.unlink(missing_ok=True)
        with suppress(OSError):  # What was still to be written is not wanted.
            self._file.close()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
