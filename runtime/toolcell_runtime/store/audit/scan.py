"""Reads the stored chains a page at a time, for export and for verification."""

from dataclasses import dataclass
from typing import NamedTuple

from google.protobuf.message import DecodeError

from toolcell.v1.audit_pb2 import RecordFilter
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store.database.chain import entry_id
from toolcell_runtime.store.drivers import Connection, Row
from toolcell_runtime.store.ledger import search

PAGE = 250

_SMALL_BODY_BYTES = 16_384


class StoredChain(NamedTuple):
    number: int
    id: str
    length: int
    head: bytes
    checkpoint: str
    checkpointed: int


@dataclass(slots=True)
class StoredEntry:
    id: int
    sequence: int
    hash: bytes
    data: bytes
    entry: Entry | None
    """None if it cannot be parsed."""
    event_time: int | None
    body_time: int | None
    has_body: bool
    small_body: bytes | None
    wanted: bool = True

    def sealed_body(self, db: Connection) -> bytes | None:
        """A large one is fetched only now, so that a page of them is never in memory."""
        if self.small_body is None and self.has_body:
            sealed: bytes | None = db.value("SELECT data FROM bodies WHERE entry = ?", self.id)
            return sealed
        return self.small_body


def parse(data: bytes) -> Entry | None:
    try:
        return Entry.FromString(data)
    except DecodeError:
        return None


def call_id(entry: Entry | None) -> str:
    """Empty if it is not about a call."""
    if entry is None:
        return ""
    return entry.intent.call_id or entry.approval.call_id or entry.outcome.call_id


def chains(db: Connection) -> list[StoredChain]:
    columns = "number, id, sequence, head, checkpoint, checkpointed"
    return [StoredChain(*row) for row in db.all(f"SELECT {columns} FROM instances ORDER BY number")]


def page(
    db: Connection,
    number: int,
    after: int,
    wanted: RecordFilter,
    last: int | None = None,
    cut: int = 0,
) -> list[StoredEntry]:
    """A chain's entries after the sequence `after`, up to `last` or else to its end.

    Of those up to `cut`, which are archived, it gives only the ones that the store keeps.
    """
    base, rows = entry_id(number, 0), []
    if after < cut:
        kept = "id IN (SELECT entry FROM kept_entries WHERE entry > ? AND entry <= ?)"
        rows = _rows(db, kept, base + after, base + cut)
    if not rows:
        end = entry_id(number + 1, -1) if last is None else base + last
        rows = _rows(db, "id > ? AND id <= ?", base + max(after, cut), end)
    entries = [
        StoredEntry(id_, id_ - base, _bytes(hash_), _bytes(data), parse(_bytes(data)), *rest)
        for id_, hash_, data, *rest in rows
    ]
    if wanted.ListFields():
        ids = [call_id(stored.entry) for stored in entries]
        chosen = search.matching(db, wanted, ids)
        for stored, id_ in zip(entries, ids, strict=True):
            stored.wanted = not id_ or id_ in chosen
    return entries


def _rows(db: Connection, where: str, after: int, last: int) -> list[Row]:
    return db.all(
        "SELECT id, hash, e.data, event_time, b.time, b.entry IS NOT NULL,"
        f" CASE WHEN length(b.data) <= {_SMALL_BODY_BYTES} THEN b.data END"
        # Without the bound, PostgreSQL merges from the first body again for every page.
        " FROM entries e LEFT JOIN bodies b ON b.entry = id AND b.entry > ?"
        f" WHERE {where} ORDER BY id LIMIT {PAGE}",
        *(after, after, last),
    )


def _bytes(value: object) -> bytes:
    """SQLite lets an edit turn a column of bytes into text or a number."""
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
