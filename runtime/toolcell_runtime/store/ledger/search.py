"""Finds calls by who, what, when and how they ended.

The search indexes hold the calls that `filing.py` has filed. A search also scans the few others,
so it is never stale.
"""

from collections.abc import Callable, Sequence

from toolcell.v1.audit_pb2 import Record, RecordFilter
from toolcell.v1.call_pb2 import OUTCOME_UNKNOWN, InnerCall
from toolcell.v1.record_pb2 import Entry, Intent
from toolcell_runtime.core.paging import LATEST
from toolcell_runtime.store import people
from toolcell_runtime.store.drivers import Connection, indexed, placeholders
from toolcell_runtime.store.ledger.records import ENTRY_COLUMNS, ENTRY_JOINS, entries_in

_MAX_CALLS_IN_TRACE = 100_000
_NARROWEST_FIRST = ("trace_id", "conversation_id", "end_user")
_STORED_FORMS: dict[str, Callable[[str], str]] = {"trace_id": str.lower}


def _with_pseudonym(db: Connection, wanted: RecordFilter) -> RecordFilter:
    """A copy that names the end user as the table does."""
    stored = RecordFilter()
    stored.CopyFrom(wanted)
    stored.end_user = people.pseudonym_for_search(db, wanted.end_user)
    return stored


def _conditions(wanted: RecordFilter, use_indexes: bool) -> tuple[str, list[object]]:
    """Columns are wrapped in an expression where their index must not be used.

    SQLite keeps no statistics here, and would prefer two broad filters to one narrow one.
    """
    narrow = next((name for name in _NARROWEST_FIRST if getattr(wanted, name)), None)
    broad = ("caller", "tool", "outcome") if narrow in (None, "end_user") else ()
    leading = (narrow, *broad) if use_indexes else ()
    terms = [f"{narrow} <> ''"] if narrow and use_indexes else []
    values: list[object] = []
    for name in (*_NARROWEST_FIRST, "caller", "tool"):
        if text := getattr(wanted, name):
            terms.append(f"{name} = ?" if name in leading else f"{name} || '' = ?")
            values.append(indexed(_STORED_FORMS.get(name, str)(text)))
    if wanted.HasField("outcome"):
        terms.append("outcome = ?" if "outcome" in leading else "outcome + 0 = ?")
        values.append(wanted.outcome)
    terms += ["time >= ?", "time < ?"]
    values += [min(wanted.since_unix_nano, LATEST), min(wanted.until_unix_nano or LATEST, LATEST)]
    return " AND ".join(terms), values


def page(
    db: Connection, wanted: RecordFilter, before: tuple[int, int], count: int
) -> list[tuple[tuple[int, int], Record]]:
    """Newest first, each with the value of `before` that lists the rest."""
    bounded = _with_pseudonym(db, wanted)
    # As the index's upper bound, so that a late page costs no more than the first.
    bounded.until_unix_nano = min(wanted.until_unix_nano or LATEST, before[0] + 1)
    halves: list[str] = []
    values: list[object] = []
    for is_indexed in (0, 1):
        where, arguments = _conditions(bounded, use_indexes=bool(is_indexed))
        halves.append(
            f"SELECT * FROM (SELECT time, entry FROM calls WHERE filed = {is_indexed} AND {where}"
            " AND (time < ? OR entry < ?) ORDER BY time DESC, entry DESC LIMIT ?)"
            f" AS half{is_indexed}"
        )
        values += [*arguments, *before, count]
    rows = db.all(
        f"SELECT c.time, c.entry, {ENTRY_COLUMNS} FROM ({' UNION ALL '.join(halves)}"
        " ORDER BY time DESC, entry DESC LIMIT ?) AS found"
        f" JOIN calls c ON c.entry = found.entry {ENTRY_JOINS} ORDER BY c.time DESC, c.entry DESC",
        *values,
        count,
    )
    found = entries_in(db, [row[2:] for row in rows])
    return [(row[:2], _record(entries)) for row, entries in zip(rows, found, strict=True)]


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
    return _record(entries_in(db, [row])[0]) if row else None


def matching(db: Connection, wanted: RecordFilter, call_ids: Sequence[str]) -> set[str]:
    if not call_ids or not wanted.ListFields():
        return set(call_ids)
    where, values = _conditions(_with_pseudonym(db, wanted), use_indexes=False)
    sql = f"SELECT call_id FROM calls WHERE call_id IN ({placeholders(call_ids)}) AND {where}"
    found = {call_id for (call_id,) in db.all(sql, *map(indexed, call_ids), *values)}
    return {call_id for call_id in call_ids if indexed(call_id) in found}


def _record(entries: Sequence[Entry]) -> Record:
    asked, decided, ended = entries
    return Record(
        intent=asked.intent,
        approval=decided.approval if decided.HasField("approval") else None,
        outcome=ended.outcome if ended.HasField("outcome") else None,
        end_unix_nano=ended.time_unix_nano,
        chain=asked.chain,
        sequence=asked.sequence,
    )
