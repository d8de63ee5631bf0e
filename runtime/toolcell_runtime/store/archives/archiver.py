"""Writes archives, by command or by age.

The steps, and what a crash after each leaves:
1. Plan, and write the file. The store is unchanged, and the file has no effect.
2. Once the file is durable, one transaction records the summary, the cuts and an event. Of several
   replicas that got this far with the same number, only one succeeds.
3. Delete what the file holds. Whichever replica next applies retention goes on with that.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from toolcell_runtime.core import atomic
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.store import filing, keys, retention
from toolcell_runtime.store.archives import deletion
from toolcell_runtime.store.archives.plan import make_plan, next_entry
from toolcell_runtime.store.archives.sealing import SECRET_CONTEXT
from toolcell_runtime.store.archives.writing import ArchiveWriter
from toolcell_runtime.store.audit import archived, lines, scan
from toolcell_runtime.store.audit.checkpoints import Checkpoints
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.config import StoreConfig
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.restore.restores import Restores

_STALE_DRAFT_SECONDS = 86_400

_log = logging.getLogger(__name__)


class Archiver:
    """The Store's archiver. It writes one archive at a time."""

    def __init__(
        self,
        database: Database,
        checkpoints: Checkpoints,
        blobs: BlobStore,
        restores: Restores,
        config: StoreConfig,
        keys_folder: Path,
    ) -> None:
        self._database = database
        self._checkpoints = checkpoints
        self._blobs = blobs
        self._restores = restores
        self._config = config
        self._keys_folder = keys_folder
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def planned(self, before: int) -> AsyncIterator[ArchiveWriter | None]:
        """The next archive, or None if no signed entry is from before that time."""
        async with self._lock:
            self._restores.refuse_if_holding()
            before = min(before, time.time_ns())
            previous = await deletion.finish(self._database)
            await filing.file_ended_calls(self._database)
            await self._checkpoints.publish()
            trusted = await asyncio.to_thread(keys.trusted_keys, self._keys_folder)
            plan = await make_plan(self._database, previous, trusted, before)
            secret = secrets.token_bytes(32 if self._config.body_days else 0)
            writer = ArchiveWriter(self._database, self._checkpoints, self._blobs, plan, secret)
            yield writer if plan.entries else None

    async def put_in_effect(self, archive: ArchiveWriter, actor: str, file: str) -> None:
        """Call it only once all of the archive's contents are durable in that file."""
        self._restores.refuse_if_holding()
        if not await self._database.write(partial(self._record, archive, actor, file)):
            raise archived.overtaken(archive.plan.number)
        _log.info(
            "Archive %d holds %d entries: %s", archive.plan.number, archive.plan.entries, file
        )
        await deletion.finish(self._database)
        await self._blobs.release_erased()

    async def apply_retention(self) -> None:
        """Finishes an interrupted archive, and writes the next one if `archive_days` says so."""
        if days := self._config.body_days:
            await self._erase_secrets(retention.days_ago(days))
        if self._lock.locked() or self._restores.holding:
            return
        await deletion.finish(self._database)
        folder, days = self._config.archive_folder, self._config.archive_days
        # It waits until an entry is a day overdue, so that it writes a file a day, not an hour.
        if (
            folder
            and days
            and await self._has_entries_before(retention.days_ago(days + min(days, 1)))
        ):
            await self._archive_to(folder, retention.days_ago(days))

    async def _has_entries_before(self, before: int) -> bool:
        def read(db: Connection) -> bool:
            state = archived.read(db)
            firsts = (next_entry(db, chain, state.cut(chain.number)) for chain in scan.chains(db))
            return any(entry and entry.time_unix_nano < before for entry in firsts)

        return await self._database.read(read)

    async def _archive_to(self, folder: Path, before: int) -> None:
        with closing(await asyncio.to_thread(_new_draft, folder)) as draft:
            try:
                async with self.planned(before) as archive:
                    if not archive:
                        return
                    async for text in archive.contents():
                        await asyncio.to_thread(draft.write, text)
                    name = f"archive-{archive.plan.number:06}-{secrets.token_hex(4)}.jsonl"
                    await asyncio.to_thread(draft.keep_as, folder / name)
                    await self.put_in_effect(archive, "", name)
            except RequestError as error:
                if error.code != ErrorCode.ABORTED:
                    raise
                draft.undo()  # Another replica was first.

    def _record(self, archive: ArchiveWriter, actor: str, file: str, db: Connection) -> bool:
        """False if another archive has taken the number."""
        plan, summary, secret = archive.plan, archive.summary, archive.secret
        sealed = self._database.keys.seal(secret, SECRET_CONTEXT) if secret else None
        if not db.run(
            "INSERT INTO archives (number, summary, finished, request_ids, request_ids_sum, secret)"
            " VALUES (?, ?, 0, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(plan.number, lines.encode(summary).decode(), *plan.previous.request_ids, sealed),
        ):
            return False
        db.run_many(
            "INSERT INTO archived_chains (number, sequence, hash) VALUES (?, ?, ?) ON CONFLICT"
            " (number) DO UPDATE SET sequence = excluded.sequence, hash = excluded.hash",
            [
                (chain.number, chain.length, chain.head)
                for chain in plan.chains
                if chain.length > plan.previous.cut(chain.number).sequence
            ],
        )
        db.run("DELETE FROM kept_entries")
        db.run_many("INSERT INTO kept_entries (entry) VALUES (?)", [(each,) for each in plan.kept])
        details = {
            name: getattr(summary, name) for name in ("number", "before", "entries", "digest")
        }
        self._database.chain.append_event(db, archived.WRITTEN, details | {"file": file}, actor)
        return True

    async def _erase_secrets(self, before: int) -> None:
        """Makes the bodies unreadable in each archive that holds only those from before then."""

        def erase(db: Connection, number: int) -> None:
            if db.run(
                "UPDATE archives SET secret = NULL WHERE number = ? AND secret IS NOT NULL", number
            ):
                details = {"before": str(before), "archive": number}
                self._database.chain.append_event(db, retention.ERASED, details)

        sql = "SELECT summary FROM archives WHERE secret IS NOT NULL"
        for (text,) in await self._database.query(sql):
            summary = lines.parse(text)
            if isinstance(summary, lines.Summary) and int(summary.before) <= before:
                await self._database.write(partial(erase, number=summary.number))


def _new_draft(folder: Path) -> atomic.Draft:
    """Also removes the drafts that crashes have left."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    atomic.sync(folder.parent)
    for old in folder.glob(f"{atomic.Draft.PREFIX}*"):
        with suppress(FileNotFoundError):
            if old.stat().st_mtime < time.time() - _STALE_DRAFT_SECONDS:
                old.unlink()
    return atomic.Draft(folder)
