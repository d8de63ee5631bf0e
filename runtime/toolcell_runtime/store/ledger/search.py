"""Finds calls by who, what, when and how they ended.

The search indexes hold the calls that `store/filing.py` has filed. A search also scans the few
others, so it is never stale.
"""

from collections.abc import Sequence

from toolcell.v1.audit_pb2 import Record, RecordFilter
from toolcell.v1.call_pb2 import OUTCOME_UNKNOWN, InnerCall
from toolcell.v1.record_pb2 import Entry, Intent
from toolcell_runtime.core.paging import LATEST, MAX_PAGE
from toolcell_runtime.store.drivers import Connection, batches, indexed, placeholders
from toolcell_runtime.store.ledger.query import Query
from toolcell_runtime.store.ledger.records import ENTRY_COLUMNS, ENTRY_JOINS, entries_in

_MAX_CALLS_IN_TRACE = 100_000


def page(
    db: Connection, wanted: RecordFilter, before: tuple[int, int], count: int
) -> list[tuple[tuple[int, int], Record]]:
    """Newest first, each with the value of `before` that lists the rest."""
    query = Query(db, wanted, before)
    # The unfiled calls first: one that is filed between the two reads is then found twice.
    unfiled = query.without_indexes("filed = 0", limit=count)
    places = {*(row[:2] for row in unfiled), *query.filed(count)}
    entries = [entry for _, entry in sorted(places, reverse=True)[:count]]
    rows = [
        row
        for some in batches(entries, MAX_PAGE)
        for row in db.all(
            f"SELECT c.time, c.entry, {ENTRY_COLUMNS} FROM calls c {ENTRY_JOINS}"
            f" WHERE c.entry IN ({placeholders(some)}) ORDER BY c.time DESC, c.entry DESC",
            *some,
        )
    ]
    found = entries_in(db, [row[2:] for row in rows])
    return [(row[:2], record_of(each)) for row, each in zip(rows, found, strict=True)]


def calls_of_script(db: Connection, script: Intent) -> list[InnerCall]:
    """Oldest first, for a script that was lost before it could list them itself."""
    wanted = RecordFilter(trace_id=script.trace_id, caller=script.caller)
    return [
        InnerCall(
            call_id=each.intent.call_id,
            tool=each.intent.tool,
            outcome=each.outcome.outcome or OUTCOME_UNKNOWN,
        )
        for _, each in reversed(page(db, wanted, (LATEST, LATEST), _MAX_CALLS_IN_TRACE))
        if each.intent.parent_call_id == script.call_id
    ]


def record(db: Connection, call_id: str) -> Record | None:
    sql = f"SELECT {ENTRY_COLUMNS} FROM calls c {ENTRY_JOINS} WHERE c.call_id = ?"
    row = db.one(sql, indexed(call_id))
    return record_of(entries_in(db, [row])[0]) if row else None


def matching(db: Connection, wanted: RecordFilter, call_ids: Sequence[str]) -> set[str]:
    if not call_ids:
        return set()
    among = f"call_id IN ({placeholders(call_ids)})"
    found = {row[2] for row in Query(db, wanted).without_indexes(among, *map(indexed, call_ids))}
    return {call_id for call_id in call_ids if indexed(call_id) in found}


def record_of(entries: Sequence[Entry]) -> Record:
    asked, decided, ended = entries
    return Record(
        intent=asked.intent,
        approval=decided.approval if decided.HasField("approval") else None,
        outcome=ended.outcome if ended.HasField("outcome") else None,
        end_unix_nano=ended.time_unix_nano,
        chain=asked.chain,
        sequence=asked.sequence,
    )
