"""Finds and counts what the store holds about one person. It changes nothing."""

from collections.abc import Iterable
from typing import NamedTuple

from toolcell.v1.erasure_pb2 import PersonalData
from toolcell_runtime.core.people import is_signed_in
from toolcell_runtime.store import conversations, people
from toolcell_runtime.store.audit import scan
from toolcell_runtime.store.drivers import Connection, batches, placeholders, unescaped
from toolcell_runtime.store.ledger.records import PENDING, RUNNING
from toolcell_runtime.store.saved_files import SNAPSHOT, WORKSPACE

PAGE = 100

# Each `<> ''` lets the database use an index that leaves out the rows of nobody.
OF_END_USER = "end_user = ? AND end_user <> ''"
OF_PERSON = "person = ? AND person <> ''"
UNATTRIBUTED = "coalesce(person, '') = ''"
"""A span from before spans had end users, or one that a client reported without naming any."""

_FILED = f"filed = 1 AND {OF_END_USER}"
_UNFILED = "filed = 0 AND end_user || '' = ?"


class CallRow(NamedTuple):
    time: int
    entry: int
    call_id: str
    caller: str
    tool: str
    trace_id: str
    outcome: int
    outcome_entry: int
    approval_entry: int | None
    request_hash: bytes | None


def calls_after(db: Connection, pseudonym: str, last: CallRow | None) -> list[CallRow]:
    """The next page of their filed calls, oldest first."""
    rows = db.all(
        f"SELECT {', '.join(CallRow._fields)} FROM calls WHERE {_FILED}"
        f" AND (time, entry) > (?, ?) ORDER BY time, entry LIMIT {PAGE}",
        *(pseudonym, *(last[:2] if last else (-1, 0))),
    )
    return [CallRow(*row) for row in rows]


def open_calls(db: Connection, pseudonym: str) -> list[str]:
    where = f"{_UNFILED} AND outcome IN ({RUNNING}, {PENDING})"
    rows = db.all(f"SELECT call_id FROM calls WHERE {where} ORDER BY time LIMIT 20", pseudonym)
    return [call_id for (call_id,) in rows]


def has_unfiled_calls(db: Connection, pseudonym: str) -> bool:
    return bool(db.one(f"SELECT 1 FROM calls WHERE {_UNFILED} LIMIT 1", pseudonym))


def accounts(db: Connection, pseudonym: str) -> list[str]:
    """Those that have signed in with this person's name, and have not been erased."""
    rows = db.all(
        "SELECT caller FROM sign_ins JOIN people ON pseudonym = caller"
        " WHERE end_user = ? AND key IS NOT NULL ORDER BY caller",
        pseudonym,
    )
    return [caller for (caller,) in rows]


def old_conversations(db: Connection, name: str, configured: Iterable[str]) -> list[bytes]:
    """Those from before pseudonyms, which hold only a hash of the caller and the name together."""
    if not db.one("SELECT 1 FROM conversations WHERE person IS NULL LIMIT 1"):
        return []
    seen = (unescaped(caller) for (caller,) in db.all("SELECT DISTINCT caller FROM calls"))
    sql = "SELECT id FROM conversations WHERE owner = ? AND person IS NULL"
    return [
        key
        for caller in {*configured, *seen}
        if not is_signed_in(caller)
        for owner in conversations.owners(caller, name)
        for (key,) in db.all(sql, owner)
    ]


def count(db: Connection, pseudonym: str) -> PersonalData:
    def rows(table: str, where: str, *values: object, of: str = "count(*)") -> int:
        return int(db.value(f"SELECT {of} FROM {table} WHERE {where}", pseudonym, *values) or 0)

    in_traces = f"trace_id IN (SELECT trace_id FROM calls WHERE {_FILED}) AND {UNATTRIBUTED}"
    aliases = db.all(
        "SELECT b.end_user FROM sign_ins a JOIN sign_ins b ON b.caller = a.caller"
        " WHERE a.end_user = ? AND b.end_user <> a.end_user",
        pseudonym,
    )
    return PersonalData(
        found=True,
        pseudonym=pseudonym,
        calls=rows("calls", _FILED) + rows("calls", _UNFILED),
        open_call_ids=open_calls(db, pseudonym),
        calls_naming_them=calls_naming_them(db, pseudonym),
        file_bytes=rows("chunks", OF_END_USER, of="sum(size)"),
        saved_workspaces=rows("saved_files", f"{OF_END_USER} AND kind = ?", WORKSPACE),
        snapshots=rows("saved_files", f"{OF_END_USER} AND kind = ?", SNAPSHOT),
        conversations=rows("conversations", OF_PERSON),
        spans=rows("spans", OF_PERSON) + rows("spans", in_traces),
        accounts=len(accounts(db, pseudonym)),
        other_names=sorted(p.name for p in people.load(db, (p for (p,) in aliases)).values()),
    )


def unsealed(db: Connection, entries: Iterable[int]) -> list[int]:
    """Those of a person's intents that are from before pseudonyms, and so hold their name."""
    found: list[int] = []
    for some in batches(entries, PAGE):
        rows = db.all(f"SELECT id, data FROM entries WHERE id IN ({placeholders(some)})", *some)
        found += (id_ for id_, data in rows if not ((entry := scan.parse(data)) and entry.sealed))
    return found


def calls_naming_them(db: Connection, pseudonym: str) -> int:
    """Counts their calls from before pseudonyms. Those are the oldest, so it can stop early."""
    unfiled = db.all(f"SELECT entry FROM calls WHERE {_UNFILED}", pseudonym)
    total = len(unsealed(db, (entry for (entry,) in unfiled)))
    page = calls_after(db, pseudonym, None)
    while more := unsealed(db, (call.entry for call in page)):
        total, page = total + len(more), calls_after(db, pseudonym, page[-1])
    return total
