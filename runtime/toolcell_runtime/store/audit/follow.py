"""Gives the ledger's entries as they are written, across all chains, from a cursor on.

The rules:
- A cursor holds a place in every chain. A chain has one writer and no gaps, so nothing is missed
  whatever order replicas commit in, and whatever their clocks say.
- A place also holds the start of its entry's hash, which shows whether the store was restored.
- Each batch is read in one snapshot, and nothing is held while the reader takes it.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from toolcell.v1.audit_pb2 import (
    FollowedEntry,
    FollowLedgerRequest,
    FollowLedgerResponse,
    Gap,
    RecordFilter,
)
from toolcell.v1.record_pb2 import OutcomeBody
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.paging import MAX_PAGE, Position, from_token, to_token
from toolcell_runtime.store import sealed
from toolcell_runtime.store.audit import archived, scan
from toolcell_runtime.store.database.chain import DIVERGED, START, Head, entry_id
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.ledger import records

POLL_SECONDS = 0.25
HEARTBEAT_SECONDS = 5

_MARK_BYTES = 4
_SIZE = "SELECT count(*), sum(sequence) FROM instances"
_GAPS = {
    Gap.CAUSE_ARCHIVED: (
        ErrorCode.OUT_OF_RANGE,
        "CURSOR_ARCHIVED",
        "were archived before they were read. They are in the archive's file.",
    ),
    Gap.CAUSE_RESTORED: (
        ErrorCode.FAILED_PRECONDITION,
        "CURSOR_AHEAD",
        "were read, and the store has lost some or all of them since, as in a restore. What was "
        "read is now their only record.",
    ),
    Gap.CAUSE_DAMAGED: (
        ErrorCode.DATA_LOSS,
        "ENTRIES_DAMAGED",
        "are missing or cannot be read. Run `toolcell audit verify`.",
    ),
}


class _Place(NamedTuple):
    """The last entry that was given of one chain. The chain's id and the hash are cut short."""

    chain: str
    sequence: Position
    hash: bytes

    @classmethod
    def at(cls, chain: scan.StoredChain, sequence: int, hash_: bytes) -> "_Place":
        return cls(chain.id[: 2 * _MARK_BYTES], sequence, hash_[:_MARK_BYTES])


_Places = dict[Position, _Place]
"""By the chain's number."""


async def follow(
    database: Database, request: FollowLedgerRequest
) -> AsyncIterator[FollowLedgerResponse]:
    """The first batch is empty, and gives the cursor at which the stream starts."""
    places = await _starting_places(database, request)
    yield FollowLedgerResponse(cursor=to_token(database.store_id, places))
    turn = 0
    while True:
        size = await database.query(_SIZE)
        batch = await database.read(_Batch(database, request, places, turn).read)
        places, turn = batch.places, batch.turn
        yield batch.response
        until = time.monotonic() + HEARTBEAT_SECONDS
        while batch.response.caught_up and time.monotonic() < until:
            await asyncio.sleep(POLL_SECONDS)
            if await database.query(_SIZE) != size:
                break


async def _starting_places(database: Database, request: FollowLedgerRequest) -> _Places:
    def ends(db: Connection) -> _Places:
        cuts = archived.cuts(db)
        return {
            chain.number: _Place.at(chain, chain.length, chain.head)
            if request.from_now
            else _Place.at(chain, *cuts.get(chain.number, START))
            for chain in scan.chains(db)
        }

    if not request.cursor:
        return await database.read(ends)
    try:
        store_id, places = from_token(request.cursor, tuple[str, _Places])
    except RequestError:
        raise malformed("The cursor is not one that following a ledger gave.") from None
    if store_id != database.store_id:
        raise malformed(f"The cursor is of another store than this one, {database.store_id}.")
    return places


class _Batch:
    """Reads the entries that follow some places. Chains take turns, so that none is starved."""

    def __init__(
        self, database: Database, request: FollowLedgerRequest, places: _Places, turn: int
    ) -> None:
        self._database = database
        self._request = request
        self._from = places
        self.turn = turn
        """The number of the chain that was read last."""

    def read(self, db: Connection) -> "_Batch":
        # Set here, since a read is tried again if its connection has died.
        self.places, self.response, self._bytes = dict(self._from), FollowLedgerResponse(), 0
        db.run(self._database.driver.snapshot)
        try:
            self.response.caught_up = self._read_chains(db)
            sealed.reveal(db, [each.entry for each in self.response.entries])
        finally:
            with suppress(self._database.driver.error):
                db.run("ROLLBACK")
        self.response.cursor = to_token(self._database.store_id, self.places)
        return self

    def _read_chains(self, db: Connection) -> bool:
        """Returns whether every chain was read to its end."""
        chains, cuts = {chain.number: chain for chain in scan.chains(db)}, archived.cuts(db)
        for number, place in self._from.items():
            if number not in chains or not chains[number].id.startswith(place.chain):
                if place.sequence:
                    self._gap(Gap.CAUSE_RESTORED, place.chain, 1, place.sequence)
                del self.places[number]
        for number in sorted(chains, key=lambda number: (number <= self.turn, number)):
            chain = chains[number]
            self._check_place(db, chain, cuts.get(number, START))
            while self.places[number].sequence < chain.length:
                if self._is_full:
                    return False
                self.turn = number
                self._read_page(db, chain)
        return True

    @property
    def _is_full(self) -> bool:
        return self._bytes >= MIB or len(self.response.entries) >= MAX_PAGE

    def _check_place(self, db: Connection, chain: scan.StoredChain, cut: Head) -> None:
        """Moves a place that the chain no longer has to where reading can go on."""
        _, sequence, mark = self.places.get(chain.number) or _Place.at(chain, *START)
        if sequence > chain.length or (
            sequence >= cut.sequence and not _hash_at(db, chain, cut, sequence).startswith(mark)
        ):
            kept = min(sequence - 1, _unchanged_length(db, chain))
            self._gap(Gap.CAUSE_RESTORED, chain.id, kept + 1, sequence)
            sequence, mark = kept, _hash_at(db, chain, cut, kept)
        if sequence < cut.sequence:
            self._gap(Gap.CAUSE_ARCHIVED, chain.id, sequence + 1, cut.sequence)
            sequence, mark = cut
        self.places[chain.number] = _Place.at(chain, sequence, mark)

    def _read_page(self, db: Connection, chain: scan.StoredChain) -> None:
        done = self.places[chain.number].sequence
        if not (page := scan.page(db, chain.number, done, RecordFilter(), chain.length)):
            self._gap(Gap.CAUSE_DAMAGED, chain.id, done + 1, chain.length)
            self.places[chain.number] = _Place.at(chain, chain.length, chain.head)
        for stored in page:
            if (unreadable := stored.sequence - (stored.entry is not None)) > done:
                self._gap(Gap.CAUSE_DAMAGED, chain.id, done + 1, unreadable)
            if stored.entry is not None:
                given = self.response.entries.add(entry=stored.entry, hash=stored.hash)
                if self._request.http:
                    self._add_requests(db, stored, given)
                self._bytes += given.ByteSize()
            done = stored.sequence
            self.places[chain.number] = _Place.at(chain, done, stored.hash)
            if self._is_full:
                break

    def _add_requests(self, db: Connection, stored: scan.StoredEntry, given: FollowedEntry) -> None:
        if given.entry.outcome.connections or given.entry.outcome.other_hosts:
            data = records.open_body(self._database.keys, given.entry, stored.sealed_body(db))
            if (body := OutcomeBody.FromString(data or b"")).HasField("http"):
                given.http.CopyFrom(body.http)

    def _gap(self, cause: Gap.Cause.ValueType, chain: str, first: int, last: int) -> None:
        code, reason, what = _GAPS[cause]
        message = f"Entries {first:,} to {last:,} of the chain {chain} {what}"
        if not self._request.accept_gaps:
            remedy = "To go on with what the store has, use --accept-gaps (accept_gaps in the API)."
            raise RequestError(code, reason, f"{message} {remedy}", chain=chain)
        self.response.gaps.add(cause=cause, chain=chain, first=first, last=last, message=message)


def _hash_at(db: Connection, chain: scan.StoredChain, cut: Head, sequence: int) -> bytes:
    if sequence in (chain.length, cut.sequence):
        return cut.hash if sequence == cut.sequence else chain.head
    found = db.value("SELECT hash FROM entries WHERE id = ?", entry_id(chain.number, sequence))
    return found if isinstance(found, bytes) else b""


def _unchanged_length(db: Connection, chain: scan.StoredChain) -> int:
    """How much of a chain no restore can have replaced. A writer that outlives one says so."""
    sql = "SELECT data FROM entries WHERE event_time IS NOT NULL AND id > ? AND id <= ? ORDER BY id"
    for (data,) in db.all(sql, entry_id(chain.number, 0), entry_id(chain.number, chain.length)):
        if (entry := scan.parse(data)) and entry.event.kind == DIVERGED:
            return entry.sequence - 1
    return chain.length
