"""The places that hold encrypted chunks: a folder and a PostgreSQL table. `s3` adds a bucket.

Every method blocks, may be called from several threads at once, and raises OSError if it fails.
"""

import fcntl
import os
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from toolcell_runtime.core.atomic import sync
from toolcell_runtime.store.database.readers import ConnectionPool
from toolcell_runtime.store.drivers import Connection, Driver

_DRAFTS = "drafts"
_DRAFT_SECONDS = 3600

_T = TypeVar("_T")


class Backend(ABC):
    """Holds bytes by chunk id. A chunk is either whole or absent."""

    @abstractmethod
    def write(self, chunks: Mapping[str, bytes]) -> None:
        """The chunks are durable when this returns."""

    @abstractmethod
    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        """Leaves out the chunks that are absent."""

    @abstractmethod
    def present(self, ids: Sequence[str]) -> set[str]:
        """Those of the chunks that are durably stored."""

    @abstractmethod
    def delete(self, ids: Sequence[str]) -> None:
        """Ignores the chunks that are absent."""

    def check(self) -> None:  # noqa: B027
        """Raises OSError if the operator's settings for this place do not work."""

    def close(self) -> None:  # noqa: B027
        """Gives up connections and threads."""


def relative_path(chunk_id: str) -> str:
    """An id starts with its day, so the chunks of one write mostly share a folder."""
    return f"{chunk_id[:4]}/{chunk_id}"


def _drop_from_cache(descriptor: int) -> None:
    """Few chunks are ever read, so they would only push more useful files out of memory."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class Folder(Backend):
    """One file for each chunk, in a folder that only its owner can read."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, chunks: Mapping[str, bytes]) -> None:
        self._make(self.path / _DRAFTS)
        with ExitStack() as stack:
            drafts = {}
            for chunk_id, data in chunks.items():
                descriptor, name = tempfile.mkstemp(dir=self.path / _DRAFTS)
                stack.callback(Path(name).unlink, missing_ok=True)
                draft = stack.enter_context(open(descriptor, "wb"))
                draft.write(data)
                draft.flush()
                _drop_from_cache(descriptor)  # This starts the write, without waiting for it.
                drafts[self._file(chunk_id)] = descriptor, name
            # Only after all are written, so that the disk can commit them together.
            for descriptor, _ in drafts.values():
                os.fsync(descriptor)
                _drop_from_cache(descriptor)
            for file, (_, name) in drafts.items():
                self._make(file.parent)
                os.replace(name, file)
        self._sync_folders(list(chunks))

    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for chunk_id in ids:
            with suppress(FileNotFoundError):
                found[chunk_id] = self._file(chunk_id).read_bytes()
        return found

    def present(self, ids: Sequence[str]) -> set[str]:
        found = [chunk_id for chunk_id in ids if self._file(chunk_id).exists()]
        self._sync_folders(found)  # Whoever is writing one may not have done this yet.
        return set(found)

    def delete(self, ids: Sequence[str]) -> None:
        """Raises BlockingIOError while a backup is being made. Also removes what a crash left."""
        with self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for chunk_id in ids:
                self._file(chunk_id).unlink(missing_ok=True)
            for draft in self.path.glob(f"{_DRAFTS}/*"):
                with suppress(FileNotFoundError):
                    if draft.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                        draft.unlink()

    @contextmanager
    def without_deletions(self) -> Iterator[None]:
        """Keeps every process from deleting chunks meanwhile."""
        with self._locked(fcntl.LOCK_SH):
            yield

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        # The database's folder, since ours may not exist yet, and root's backup must not make it.
        descriptor = os.open(self.path.parent.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, how)
            yield
        finally:
            os.close(descriptor)

    def _file(self, chunk_id: str) -> Path:
        if not chunk_id.isalnum():  # It comes from a table, which may have been edited.
            raise FileNotFoundError(chunk_id)
        return self.path / relative_path(chunk_id)

    def _sync_folders(self, ids: Sequence[str]) -> None:
        for folder in {self._file(chunk_id).parent for chunk_id in ids}:
            sync(folder)

    def _make(self, folder: Path) -> None:
        if not folder.exists():
            self._make(folder.parent)
            folder.mkdir(0o700, exist_ok=True)
            sync(folder.parent)


class Table(Backend):
    """The table `chunk_data` in PostgreSQL, on connections that the ledger's writes do not use."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._connections = ConnectionPool(driver)

    def write(self, chunks: Mapping[str, bytes]) -> None:
        sql = "INSERT INTO chunk_data (id, data) VALUES (?, ?) ON CONFLICT DO NOTHING"
        # In one order, or two writers of the same chunks could deadlock.
        self._run(lambda db: db.run_many(sql, sorted(chunks.items())))

    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        sql = "SELECT id, data FROM chunk_data WHERE id = ANY(?)"
        return dict(self._run(lambda db: db.all(sql, list(ids))))

    def present(self, ids: Sequence[str]) -> set[str]:
        sql = "SELECT id FROM chunk_data WHERE id = ANY(?)"
        return {chunk_id for (chunk_id,) in self._run(lambda db: db.all(sql, list(ids)))}

    def delete(self, ids: Sequence[str]) -> None:
        self._run(lambda db: db.run("DELETE FROM chunk_data WHERE id = ANY(?)", list(ids)))

    def close(self) -> None:
        self._connections.close()

    def _run(self, work: Callable[[Connection], _T]) -> _T:
        try:
            return self._connections.run(work)
        except self._driver.error as error:
            raise OSError(str(error)) from None
