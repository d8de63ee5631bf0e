"""Stores, loads and deletes blobs for a running runtime."""

import asyncio
import copy
import logging
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import TypeVar

from toolcell.v1.call_pb2 import File
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store.blobs import index
from toolcell_runtime.store.blobs.backends import Backend
from toolcell_runtime.store.blobs.reading import KeyRetired, read_files
from toolcell_runtime.store.blobs.writing import BATCH_BYTES, Upload
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed
from toolcell_runtime.store.keys import damaged
from toolcell_runtime.store.people import being_erased

_BATCHES_OF_ONE_BLOB_AT_ONCE = 3
# These bound the memory that blobs take, and leave threads free for calls with small files.
_LARGE_BATCHES_AT_ONCE = 4
_THREADS = 8

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class BlobStore:
    """The Store's blobs. Their bytes move on its own threads, a few MiB at a time.

    Only rows that list them go through the ledger's writer. It checks no access: a blob's id is
    kept in a record that has an owner, and no API accepts one. A failure raises RequestError.
    """

    def __init__(self, database: Database, backend: Backend) -> None:
        self._database = database
        self._backend = backend
        self.on_stored: Callable[[Caller, int], None] = lambda caller, new_bytes: None
        """Told how many bytes a `put` adds that the owner did not have already."""
        self._threads = ThreadPoolExecutor(_THREADS, "blobs")
        self._large_batches = asyncio.Semaphore(_LARGE_BATCHES_AT_ONCE)

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        await asyncio.to_thread(self._backend.close)

    async def put(self, caller: Caller, files: Files | None) -> str:
        """Durably stores the files' contents. Returns the blob's id, or "" if they have no bytes.

        The blob is deleted after a day, unless `index.keep` is called for it.
        """
        if not files or not files.size:
            return ""
        blob_id, position = index.new_id(), 0
        # A copy, so that one key encrypts the whole blob even if the key is rotated meanwhile.
        upload = Upload(files, caller, copy.copy(self._database.keys), self._backend)
        in_order, failures = asyncio.Lock(), list[BaseException]()

        async def store_batch() -> None:
            nonlocal position
            async with in_order:
                if failures or not (batch := await self._in_thread(upload.cut_batch)):
                    return
                chunks = [chunk for _, chunk in batch]
                extend = partial(self._extend, blob_id, caller, position, chunks)
                ids = await self._database.write(extend)
                position += len(chunks)
            stored = set(ids)
            self.on_stored(caller, sum(chunk.size for chunk in chunks if chunk.id in stored))
            await self._in_thread(partial(upload.write_batch, batch, ids))

        async def store_batches() -> None:
            """Several of these run, so that one batch is cut while others wait for the disk."""
            try:
                while upload.cut_bytes < files.size and not failures:
                    async with self._large_batches if files.size > MIB else nullcontext():
                        await store_batch()
            except Exception as error:  # The others end their writes before anything is deleted.
                failures.append(error)

        count = _BATCHES_OF_ONE_BLOB_AT_ONCE if files.size > BATCH_BYTES else 1
        await asyncio.gather(*(store_batches() for _ in range(count)))
        if failures:
            with suppress(RequestError):  # The disk may be full, so free it at the next round.
                await self.release(blob_id)
            raise failures[0]
        return blob_id

    async def release(self, blob_id: str) -> None:
        await self._database.write(partial(index.release, blob_id=blob_id))

    async def read(self, blob_id: str, files: Sequence[File]) -> AsyncIterator[tuple[File, bytes]]:
        """The files' bytes in pieces of at most 1 MiB. Nothing, if their key has been retired."""
        ids = await self._database.read(partial(index.chunk_ids, blob_id=blob_id))
        if blob_id and not ids:
            raise damaged("names files that are no longer in the blob store")
        pieces = read_files(self._backend, self._database.keys, ids or [], files)
        with suppress(KeyRetired):
            while batch := await self._in_thread(lambda: _take(pieces, MIB, lambda p: len(p[1]))):
                for piece in batch:
                    yield piece

    async def load(self, blob_id: str, files: Sequence[File]) -> Files | None:
        """The files, with their contents. None if their key has been retired."""
        loaded = Files(sys.maxsize)
        async with self._large_batches if sum(f.size for f in files) > MIB else nullcontext():
            async for file, data in self.read(blob_id, files):
                loaded.add(file.path, data, file.executable)
        return loaded if loaded.size == sum(file.size for file in files) else None

    async def release_erased(self) -> None:
        """Releases the blobs of the bodies that have been erased, by whatever means."""
        for blob_id in await self._database.read(index.of_erased_bodies):
            await self.release(blob_id)

    async def delete_unused(self) -> None:
        """Deletes the blobs that were released or have expired, and chunks that no other uses."""
        database = self._database
        while blob_ids := await database.read(index.expired):
            for blob_id in blob_ids:
                await database.write(partial(index.drop, blob_id=blob_id))
        while ids := await database.read(index.unused_chunks):
            ids = await database.write(partial(index.stop_sharing, ids=ids))
            try:
                await self._in_thread(partial(self._backend.delete, ids))
            except BlockingIOError:
                return  # A backup is being made, so the next round does this.
            await database.write(partial(index.forget_chunks, ids=ids))

    def _extend(
        self, blob_id: str, caller: Caller, position: int, chunks: list[index.Chunk], db: Connection
    ) -> list[str]:
        def extend(pseudonym: str) -> list[str]:
            owner = index.Owner(indexed(caller.name), pseudonym)
            return index.extend(db, blob_id, owner, position, chunks)

        known = self._database.people
        cached = known.cached(caller.end_user)
        if ids := (cached and extend(cached.pseudonym)) or extend(
            known.enrolled(db, caller.end_user).pseudonym
        ):
            return ids
        raise being_erased()

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except BlockingIOError:
            raise
        except OSError as error:
            _log.error("The blob store cannot be used: %s", error)
            message = "Files cannot be stored or read just now. The runtime's log has the cause."
            raise unavailable("BLOB_STORE_UNAVAILABLE", message) from None


def _take(items: Iterator[_T], enough: int, size_of: Callable[[_T], int]) -> list[_T]:
    """The next items, until their sizes come to `enough` or there are no more."""
    taken, total = [], 0
    for item in items:
        taken.append(item)
        if (total := total + size_of(item)) >= enough:
            break
    return taken
