"""Deletes old bodies, spans and conversations, in small writes that do not delay calls."""

import json
import time
from collections.abc import Iterator

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store import body_sizes, conversations
from toolcell_runtime.store.config import StoreConfig
from toolcell_runtime.store.database.chain import SEQUENCE_BITS, entry_id
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, placeholders
from toolcell_runtime.store.ledger.records import IS_OPEN

ERASED = "bodies.erased"

_BATCH = 100
_STEP_BYTES = 2 * MIB
# Each body, with whether an open call needs it.
_BODIES_AFTER = (
    f"SELECT entry, time, length(data), entry IN (SELECT entry FROM calls WHERE {IS_OPEN}"
    f" UNION ALL SELECT outcome_entry FROM calls WHERE {IS_OPEN})"
    f" FROM bodies WHERE entry > ? ORDER BY entry LIMIT {_BATCH}"
)


def days_ago(days: float) -> int:
    return max(0, time.time_ns() - int(days * 86_400e9))


async def apply(database: Database, config: StoreConfig) -> None:
    if config.body_days:
        await _erase_bodies(database, days_ago(config.body_days))
    # An interrupted deletion leaves an update time of 0, so a cutoff of 1 still finds it.
    days = config.conversation_days
    await _erase_conversations(database, max(days_ago(days), 1) if days else 1)


def erased_before(db: Connection) -> int:
    """The time before which the chains say that a body may be missing."""
    sql = f"SELECT data FROM entries WHERE event_time IS NOT NULL AND {db.data_contains}"
    return max((_erasure_time(data) for (data,) in db.all(sql, ERASED.encode())), default=0)


def _erasure_time(data: bytes) -> int:
    try:
        event = Entry.FromString(data).event
        return int(json.loads(event.details_json)["before"]) if event.kind == ERASED else 0
    except Exception:
        return 0  # It has been tampered with, which verifying its chain reports.


async def _erase_bodies(database: Database, before: int) -> None:
    recorded, cursor = False, 0

    def record(db: Connection) -> bool:
        if not recorded:
            database.chain.append_event(db, ERASED, {"before": str(before)})
        return True

    while rows := await database.query(_BODIES_AFTER, cursor):
        old = {entry: size for entry, at, size, is_open in rows if at < before and not is_open}
        for entries in steps(old):
            await body_sizes.delete(database, entries, record)
            recorded = True
        cursor, at, *_ = rows[-1]
        if at >= before:
            # The rest of this chain is newer, so go on to the next chain.
            cursor = entry_id((cursor >> SEQUENCE_BITS) + 1, 0)


def steps(sizes: dict[int, int]) -> Iterator[list[int]]:
    """The entries in groups of at most _STEP_BYTES. A larger body is alone in its group."""
    step: list[int] = []
    total = 0
    for entry, size in sizes.items():
        if step and total + size > _STEP_BYTES:
            yield step
            step, total = [], 0
        step.append(entry)
        total += size
    if step:
        yield step


async def _erase_conversations(database: Database, before: int) -> None:
    sql = f"SELECT id FROM conversations WHERE updated < ? LIMIT {_BATCH}"
    while rows := await database.query(sql, before):
        for (key,) in rows:
            await conversations.erase(database, key, unchanged_since=before)


async def trim_spans(database: Database, config: StoreConfig) -> None:
    def oldest_unwanted(db: Connection) -> list[int]:
        surplus = (db.value("SELECT max(id) FROM spans") or 0) - config.max_spans
        before = days_ago(config.span_days)
        rows = db.all(f"SELECT id, time FROM spans ORDER BY id LIMIT {_BATCH}")
        return [span_id for span_id, at in rows if span_id <= surplus or at < before]

    while ids := await database.read(oldest_unwanted):
        await database.execute(f"DELETE FROM spans WHERE id IN ({placeholders(ids)})", *ids)
