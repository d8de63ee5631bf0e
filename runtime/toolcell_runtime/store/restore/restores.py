"""Notices that a store has been restored, and keeps it from serving until an operator confirms it.

A restored store has forgotten all that happened after its backup: that a waiting call was approved
and ran, that a request_id was used, that a token was revoked, that a person was erased.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from toolcell.v1 import call_pb2
from toolcell.v1.record_pb2 import Approval
from toolcell_runtime.core.errors import ErrorCode, RequestError, SetupError
from toolcell_runtime.core.people import stored_actor
from toolcell_runtime.store.database.chain import RESTORE_CONFIRMED, RESTORED
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.erasure.eraser import Eraser
from toolcell_runtime.store.ledger import records
from toolcell_runtime.store.ledger.journal import Journal
from toolcell_runtime.store.ledger.ledger import Ledger
from toolcell_runtime.store.restore import copies
from toolcell_runtime.store.restore.bookmarks import Bookmark, Bookmarks
from toolcell_runtime.store.state import Records, State

UNCONFIRMED = (
    "The store was restored from a backup or a copy, or lost commits in a failover, and serves no "
    "call until an operator runs `toolcell audit confirm-restore` on the runtime's host."
)

Reapply = Callable[[State, Records], Awaitable[None]]
"""Repeats the revocations found in a later state, which a bookmark kept."""

_LOCATION = "store", "location"
_HOLD = "restore", "unconfirmed"
_CHECK_SECONDS = 1
_WAS_WAITING = (
    "The store was restored from a backup in which this call waited for approval. It may have "
    "been approved and run after that backup was taken, so it will not run now."
)

_log = logging.getLogger(__name__)


class Restores:
    """Watches one open store for signs of a restore. The hold is a record that replicas share."""

    def __init__(
        self,
        database: Database,
        ledger: Ledger,
        state: State,
        journal: Journal,
        eraser: Eraser,
        home: Path,
        *,
        is_backup: bool,
    ) -> None:
        self._database = database
        self._ledger = ledger
        self._state = state
        self._journal = journal
        self._eraser = eraser
        self._replayed = 0
        self._bookmarks = Bookmarks(database, home)
        self._is_backup = is_backup
        self._divergences = 0
        self._records: Records = {}
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._recording = False
        state.watch(self._on_state)

    @property
    def unconfirmed(self) -> Mapping[str, Any] | None:
        """What is known of the restore that awaits confirmation, if one does."""
        return self._record(*_HOLD)

    @property
    def holding(self) -> bool:
        """Whether calls must be refused. It is true from the first sign, before any record."""
        diverged = self._database.chain.divergences != self._divergences
        unreplayed = self._restored_at != self._replayed
        return diverged or self._recording or unreplayed or self.unconfirmed is not None

    @property
    def label(self) -> str:
        """Labels the store's sandboxes. A copy gets its own, so as not to remove the original's."""
        restored = self._restored_at
        return f"{self._database.store_id}-{restored}" if restored else self._database.store_id

    @property
    def _restored_at(self) -> int:
        """When the latest restore was noticed, in nanoseconds since the Unix epoch, or 0."""
        return int((self._record(*_LOCATION) or {}).get("restored", 0))

    def refuse_if_holding(self) -> None:
        if self.holding:
            raise RequestError(ErrorCode.FAILED_PRECONDITION, "STORE_RESTORED", UNCONFIRMED)

    async def report(self, actor: str, reapply: Reapply) -> None:
        """For a restore that leaves no sign, such as that of a whole disk."""
        await self._check(reapply, reporter=stored_actor(actor))

    async def confirm(self, actor: str, details: Mapping[str, Any]) -> None:
        async with self._lock:
            await self._end_waiting_calls()
            await self._ledger.record_event(RESTORE_CONFIRMED, actor, details)
            await self._state.delete(*_HOLD, actor=actor)

    @asynccontextmanager
    async def watching(self, reapply: Reapply) -> AsyncIterator[None]:
        """Checks now, and then each second, since a database can be restored while in use."""
        try:
            earlier = self._bookmarks.all()
            await self._check(reapply)
        except OSError as error:
            raise SetupError(f"Cannot keep the store's bookmarks and journal: {error}") from None
        await self._remove_superseded(earlier)
        if self.unconfirmed is not None:
            _log.warning("%s", UNCONFIRMED)
            await self._end_waiting_calls()  # Whoever noticed may have crashed before doing it.
        task = asyncio.create_task(self._keep_checking(reapply))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            with suppress(RequestError, OSError):
                await self._check(reapply)

    async def _remove_superseded(self, earlier: list[Bookmark]) -> None:
        """Removes earlier bookmarks but the latest, since our own chain may never get an entry."""
        ours = [each for each in earlier if each.database == self._bookmarks.database_digest]
        latest = next((each for each in reversed(ours) if each.sequence), None)
        if latest is not None and await self._database.read(latest.is_in):
            ours.remove(latest)
        for bookmark in ours:
            self._bookmarks.remove(bookmark)

    async def _keep_checking(self, reapply: Reapply) -> None:
        problem = ""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._changed.wait()
            self._changed.clear()
            try:
                await self._check(reapply)
                problem = ""
            except RequestError:
                pass  # The cause is in the log already, and the next round tries again.
            except Exception as error:
                if problem != repr(error):
                    _log.exception("Cannot check whether the store has been restored.")
                problem = repr(error)

    async def _check(self, reapply: Reapply, reporter: str = "") -> None:
        async with self._lock:
            divergences = self._database.chain.divergences
            # Listed before the store is read, since each is made after its entry is committed.
            bookmarks = self._bookmarks.all()
            location, lost = await self._database.read(lambda db: self._inspect(db, bookmarks))
            if lost or location != (self._record(*_LOCATION) or {}).get("location"):
                await self._state.refresh()  # Another replica may have dealt with it already.
            known = self._record(*_LOCATION) or {}
            lost = [each for each in lost if each.time_unix_nano > known.get("restored", 0)]
            moved = location != known.get("location", location)
            signs = {
                f"{reporter} says so": bool(reporter),
                "it is a backup or a dump": self._is_backup,
                "it is a copy of the database that was served": moved,
                "it lacks entries that were written to it": divergences != self._divergences
                or any(each.database == self._bookmarks.database_digest for each in lost),
            }
            if found := [sign for sign, seen in signs.items() if seen]:
                self._recording = True
                await self._record_restore(found, location, lost, reapply)
                self._is_backup, self._divergences, self._recording = False, divergences, False
            elif not known:
                await self._state.put(*_LOCATION, {"location": location}, actor="")
            else:
                self._recording = False
            self._bookmarks.advance(self._records)
            await self._replay_journal()

    async def _replay_journal(self) -> None:
        """Each state folder does this once for each restore, even one that is confirmed already."""
        if (restored := self._restored_at) == self._replayed:
            return
        if restored and not self._journal.was_replayed(restored):
            if not await self._eraser.repeat_after_restore():
                return
            pages, complete = self._journal.pages(), True
            while page := await asyncio.to_thread(next, pages, None):
                complete &= await self._ledger.record_forgotten(page.calls, page.spent)
            if not complete:
                return  # The next check tries again.
            self._journal.mark_replayed(restored)
        self._replayed = restored

    def _inspect(self, db: Connection, bookmarks: list[Bookmark]) -> tuple[str, list[Bookmark]]:
        lost = [bookmark for bookmark in bookmarks if not bookmark.is_in(db)]
        return copies.location(self._database.driver, db), lost

    async def _record_restore(
        self, signs: list[str], location: str, lost: list[Bookmark], reapply: Reapply
    ) -> None:
        """The signs are cleared last, so after a crash the next start does all of this again."""
        later = next(filter(None, map(self._bookmarks.state_at, reversed(lost))), None)
        details = {"signs": signs, "noticed_unix_nano": time.time_ns(), "reapplied": bool(later)}
        lost_heads = {each.chain: each.sequence for each in lost}
        await self._state.put(*_HOLD, details, actor="")
        await self._ledger.record_event(RESTORED, "", details | {"lost": lost_heads})
        _log.warning("The store (%s) was restored: %s.", self._database.driver.name, signs[0])
        if later:
            await reapply(self._state, later)
        await self._end_waiting_calls()
        known = {"location": location, "restored": time.time_ns()}
        await self._state.put(*_LOCATION, known, actor="")
        await self._database.write(lambda db: copies.unmark(self._database.driver, db))

    async def _end_waiting_calls(self) -> None:
        """Ends calls that wait for approval. Running calls end when their lease is revoked."""
        while waiting := await self._ledger.list_open(pending=True, bodies=False):
            for stored in waiting:
                call = records.bare_call(stored.intent)
                call.outcome, call.error = call_pb2.OUTCOME_UNKNOWN, _WAS_WAITING
                ending = Approval(comment="The store was restored.", time_unix_nano=time.time_ns())
                await self._ledger.decide(call.call_id, ending, call, stored.call.attempts)

    def _record(self, kind: str, key: str) -> Mapping[str, Any] | None:
        return self._records.get(kind, {}).get(key)

    def _on_state(self, state: Records) -> None:
        self._records = state
        self._changed.set()
