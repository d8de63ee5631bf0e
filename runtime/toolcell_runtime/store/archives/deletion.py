"""Deletes what the latest archive took, in small writes that do not delay calls.

Any replica may do it, and several at once. After a crash it is simply done again. A call's request
id is marked as spent before its row goes. Its row goes after its bodies, which an erasure finds
by it, and before its entries.
"""

from collections.abc import AsyncIterator, Sequence
from functools import partial

from toolcell_runtime.store import body_sizes, retention
from toolcell_runtime.store.audit import archived
from toolcell_runtime.store.database.chain import entry_id
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, Row, placeholders
from toolcell_runtime.store.ledger import spent

# Tables and columns that hold the id of a call's intent, or of any entry.
_PER_CALL = (("call_durations", "entry"), ("calls", "entry"))
_PER_ENTRY = (("call_hosts", "outcome_entry"), ("entries", "id"))

_TAKEN = (
    "SELECT {id}, {column} FROM {table} t WHERE {id} > ? AND {id} <= ? AND NOT EXISTS"
    " (SELECT 1 FROM kept_entries k WHERE k.entry = t.{id}) ORDER BY {id} LIMIT {most}"
)
_BODIES = _TAKEN.format(table="bodies", id="entry", column="length(data)", most=250)
_CALLS = _TAKEN.format(table="calls", id="entry", column="request_hash", most=64)
_ENTRIES = _TAKEN.format(table="entries", id="id", column="length(data)", most=250)


async def finish(database: Database) -> archived.Archived:
    """Returns how the store then stands."""
    while not (state := await database.read(archived.read)).finished:
        delete = partial(_delete, database, state.number)
        is_unfinished = partial(_lock_unfinished, number=state.number)
        async for rows in _pages(database, state, _BODIES):
            for entries in retention.steps(dict(rows)):
                await body_sizes.delete(database, entries, is_unfinished)
        async for rows in _pages(database, state, _CALLS):
            if hashes := [each[: spent.HASH_BYTES] for _, each in rows if each]:
                # In a transaction of its own, so a call that finds the row gone finds the id spent.
                await database.write(partial(_spend, state.number, hashes))
            await delete(_PER_CALL, [entry for entry, _ in rows])
        async for rows in _pages(database, state, _ENTRIES):
            for entries in retention.steps(dict(rows)):
                await delete(_PER_ENTRY, entries)
        await database.write(partial(_mark_finished, database, state.number))
    return state


async def _pages(
    database: Database, state: archived.Archived, sql: str
) -> AsyncIterator[list[Row]]:
    for number, cut in state.cuts.items():
        after = entry_id(number, 0)
        while rows := await database.query(sql, after, entry_id(number, cut.sequence)):
            yield rows
            after = rows[-1][0]


def _lock_unfinished(db: Connection, number: int) -> bool:
    """False if another replica has finished, after which a later archive may keep other entries."""
    return db.run("UPDATE archives SET finished = 0 WHERE number = ? AND finished = 0", number) > 0


def _spend(number: int, hashes: Sequence[bytes], db: Connection) -> None:
    if _lock_unfinished(db, number):
        sql = "INSERT INTO spent_requests (hash, archive) VALUES (?, ?) ON CONFLICT DO NOTHING"
        added = [each for each in sorted(hashes) if db.run(sql, each, number)]
        columns = "request_ids, request_ids_sum"
        [row] = db.all(f"SELECT {columns} FROM archives WHERE number = ?", number)
        sql = f"UPDATE archives SET ({columns}) = (?, ?) WHERE number = ?"
        db.run(sql, *archived.RequestIds(*row).plus(added), number)


async def _delete(
    database: Database, number: int, tables: Sequence[tuple[str, str]], ids: Sequence[int]
) -> None:
    def work(db: Connection) -> None:
        if _lock_unfinished(db, number):
            for table, column in tables:
                db.run(f"DELETE FROM {table} WHERE {column} IN ({placeholders(ids)})", *ids)

    await database.read(database.driver.tidy)  # As for bodies, so a nearly full disk is enough.
    await database.write(work)


def _mark_finished(database: Database, number: int, db: Connection) -> None:
    if _lock_unfinished(db, number):
        db.run("UPDATE archives SET finished = 1 WHERE number = ?", number)
        database.chain.append_event(db, archived.FINISHED, archived.read(db).finished_details)
