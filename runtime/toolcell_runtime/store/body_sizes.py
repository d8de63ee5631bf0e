"""Keeps a total of the bytes that each caller and end user has in calls' bodies.

A call writes nothing for it. `count_new` follows each chain in the background, and notes each
body's owner and size. `delete` takes them off again, so every body must be deleted through it.
Both hold one lock, which they never wait for in a transaction, since calls share those.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from google.protobuf.message import DecodeError

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store.database.chain import entry_id
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, Row, indexed, placeholders

# Small, since a call's write may have to wait behind one batch.
_BATCH = 128
_RETRY_SECONDS = 0.05
_BEHIND = (
    "SELECT number, coalesce(counted, 0), sequence FROM instances"
    " LEFT JOIN counted_chains ON instance = number WHERE sequence > coalesce(counted, 0)"
)
_BODIES = (
    "SELECT entry, length(b.data), e.data FROM bodies b JOIN entries e ON id = entry"
    f" WHERE entry > ? AND entry <= ? AND id > ? AND id <= ? ORDER BY entry LIMIT {_BATCH}"
)


class BodySize(NamedTuple):
    """A row of `body_sizes`. The names are as the table `calls` has them."""

    entry: int
    caller: str
    end_user: str
    size: int


def totals(db: Connection) -> Counter[tuple[str, str]]:
    """By caller and pseudonym. It reads the totals, and the bodies that are not yet in them."""
    # One statement, so that both parts are from the same moment.
    rows = db.all(
        "SELECT caller, end_user, size, 0, 0, 0 FROM body_totals"
        f" UNION ALL SELECT '', '', 0, behind.* FROM ({_BEHIND}) AS behind"
    )
    found = Counter[tuple[str, str]]()
    for caller, end_user, size, number, counted, head in rows:
        if size:
            found[caller, end_user] += size
        while counted < head:
            bodies, counted = _next_batch(db, number, counted, head)
            found.update(_by_owner(bodies))
    return found


async def count_new(database: Database) -> None:
    """Adds new bodies to the totals, unless another replica is at work on those."""

    def count(number: int, db: Connection) -> bool:
        sql = f"{_BEHIND} AND number = ?"
        if not _try_lock(database, db) or not (behind := db.one(sql, number)):
            return False
        bodies, counted = _next_batch(db, *behind)
        db.run_many("INSERT INTO body_sizes VALUES (?, ?, ?, ?)", bodies)
        _add(db, bodies, 1)
        db.run(
            "INSERT INTO counted_chains (instance, counted) VALUES (?, ?)"
            " ON CONFLICT (instance) DO UPDATE SET counted = excluded.counted",
            *(number, counted),
        )
        return True

    # Only what is there now, so that it ends on a store that is always busy.
    for number, counted, head in await database.query(_BEHIND):
        for _ in range(counted, head, _BATCH):
            if not await database.write(partial(count, number)):
                break


async def delete(
    database: Database,
    entries: Sequence[int],
    prepare: Callable[[Connection], bool] = lambda db: True,
) -> None:
    """Deletes these entries' bodies, if `prepare` returns True in the same transaction."""
    where = f"entry IN ({placeholders(entries)})"

    def work(db: Connection) -> bool:
        if not _try_lock(database, db):
            return False
        if prepare(db):
            rows = db.all(f"SELECT * FROM body_sizes WHERE {where}", *entries)
            _add(db, (BodySize(*row) for row in rows), -1)
            for table in "body_sizes", "bodies":
                db.run(f"DELETE FROM {table} WHERE {where}", *entries)
        return True

    # SQLite overwrites what it erases, through its log. Emptying that first lets each step reuse
    # its space, so that a nearly full disk is enough.
    await database.read(database.driver.tidy)
    while not await database.write(work):
        await asyncio.sleep(_RETRY_SECONDS)


def with_owners(db: Connection, rows: Sequence[Row]) -> list[BodySize]:
    """Takes each body's entry id, size and entry. Leaves out those whose call is not found."""
    calls = []
    for position, size, data in rows:
        with suppress(DecodeError, TypeError):  # The entry is damaged, which `verify` reports.
            entry = Entry.FromString(data)
            calls.append((indexed(entry.intent.call_id or entry.outcome.call_id), position, size))
    if not (ids := [call_id for call_id, *_ in calls]):
        return []
    sql = f"SELECT call_id, caller, end_user FROM calls WHERE call_id IN ({placeholders(ids)})"
    owners = {call_id: (caller, end_user) for call_id, caller, end_user in db.all(sql, *ids)}
    return [BodySize(at, *owners[id_], size) for id_, at, size in calls if id_ in owners]


def _try_lock(database: Database, db: Connection) -> bool:
    """Locks the row of `counted_chains` that is kept for this purpose. No chain has number 0."""
    sql = f"SELECT 1 FROM counted_chains WHERE instance = 0 {database.driver.skip_locked}"
    return bool(db.one(sql))


def _next_batch(db: Connection, number: int, after: int, head: int) -> tuple[list[BodySize], int]:
    """Some of a chain's bodies after that sequence, and the sequence up to which that is all."""
    base = entry_id(number, 0)
    rows = db.all(_BODIES, *(base + after, base + head) * 2)
    return with_owners(db, rows), rows[-1][0] - base if len(rows) == _BATCH else head


def _by_owner(bodies: Iterable[BodySize]) -> Counter[tuple[str, str]]:
    found = Counter[tuple[str, str]]()
    for body in bodies:
        found[body.caller, body.end_user] += body.size
    return found


def _add(db: Connection, bodies: Iterable[BodySize], sign: int) -> None:
    sizes = _by_owner(bodies)
    db.run_many(
        "INSERT INTO body_totals (caller, end_user, size) VALUES (?, ?, ?)"
        " ON CONFLICT (caller, end_user) DO UPDATE SET size = body_totals.size + excluded.size",
        [(*owner, sign * size) for owner, size in sizes.items()],
    )
    if sign < 0:
        sql = "DELETE FROM body_totals WHERE caller = ? AND end_user = ? AND size <= 0"
        db.run_many(sql, list(sizes))
