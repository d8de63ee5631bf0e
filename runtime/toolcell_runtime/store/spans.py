"""Spans, for reading traces with no collector. They may hold content, so they are encrypted."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.paging import LATEST
from toolcell_runtime.store import people
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, batches, indexed, unescaped

MAX_TRACE_ROWS = 5000

_CONTEXT = b"span"
# Small, since a call's write may have to wait behind one batch.
_ROWS_PER_WRITE = 200


@dataclass(frozen=True, slots=True)
class SpanRow:
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    error: bool
    caller: str
    """The caller that may read it."""
    reporter: str
    data: bytes
    end_user: str = ""
    """The person with whom it is erased."""


@dataclass(frozen=True, slots=True)
class TraceSummary:
    trace_id: str
    caller: str
    name: str
    """The name of the span that starts first."""
    start_ns: int
    end_ns: int
    error: bool
    cursor: int
    """Pass the last one as `before` for the next page."""
    signed_in_as: str = ""
    """The readable name of a caller who has signed in."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(SpanRow).decode


class Spans:
    """The Store's spans. They are not part of the ledger, and retention deletes the oldest."""

    def __init__(self, database: Database, keep: bool) -> None:
        self._database = database
        self._keep = keep

    async def add(self, rows: Sequence[SpanRow]) -> None:
        """Plain inserts: a reporter can neither overwrite nor block another's span."""
        for some in batches(rows if self._keep else (), _ROWS_PER_WRITE):
            batch = [(row.end_user, self._columns(row)) for row in some]
            await self._database.write(partial(self._insert, batch))

    async def trace(self, trace_id: str, caller: str | None = None) -> list[SpanRow]:
        """In the order in which they were added."""
        whose = None if caller is None else indexed(caller)
        return await self._database.read(lambda db: self._rows(db, indexed(trace_id), whose))

    async def recent(
        self,
        caller: str | None = None,
        before: int | None = None,
        limit: int = 50,
        errors_only: bool = False,
    ) -> list[TraceSummary]:
        """One for each trace and caller, latest added first, since reported times may be false."""
        error = " AND error = 1" if errors_only else ""
        whose = [] if caller is None else [indexed(caller)]
        sql = (
            "SELECT id, time, trace_id, caller FROM spans s WHERE id < ?"
            f"{error}{' AND caller = ?' * len(whose)} AND id = (SELECT max(id)"
            f" FROM spans WHERE trace_id = s.trace_id AND caller = s.caller{error})"
            " ORDER BY id DESC LIMIT ?"
        )
        values = before or LATEST, *whose, limit

        def read(db: Connection) -> list[TraceSummary]:
            summaries = (self._summary(db, *found) for found in db.all(sql, *values))
            listed = list(filter(None, summaries))
            names = people.signed_in_as(db, (each.caller for each in listed))
            return [replace(each, signed_in_as=names.get(each.caller, "")) for each in listed]

        return await self._database.read(read)

    def _insert(self, batch: Sequence[tuple[str, tuple[object, ...]]], db: Connection) -> None:
        """Drops the spans of people who are being erased."""
        known = self._database.people.pseudonyms(db, (name for name, _ in batch))
        db.run_many(
            "INSERT INTO spans (time, trace_id, caller, error, data, person)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            [(*columns, known[name]) for name, columns in batch if name in known],
        )

    def _columns(self, row: SpanRow) -> tuple[object, ...]:
        data = self._database.keys.seal(_encode(row), _CONTEXT)
        return time.time_ns(), indexed(row.trace_id), indexed(row.caller), int(row.error), data

    def _rows(self, db: Connection, trace_id: str, caller: str | None) -> list[SpanRow]:
        # "+ 0" keeps the planner from walking all of a caller's spans because they are in order.
        values = [trace_id] if caller is None else [trace_id, caller]
        where = "trace_id = ?" if caller is None else "trace_id = ? AND caller = ?"
        sql = f"SELECT data FROM spans WHERE {where} ORDER BY id + 0 LIMIT {MAX_TRACE_ROWS}"
        opened = (self._database.keys.open(data, _CONTEXT) for (data,) in db.all(sql, *values))
        return [_decode(data) for data in opened if data]

    def _summary(
        self, db: Connection, cursor: int, added: int, trace_id: str, caller: str
    ) -> TraceSummary | None:
        try:
            rows = self._rows(db, trace_id, caller)
        except RequestError:  # Opening this trace says why. The others must still be listed.
            whose = unescaped(caller)
            return TraceSummary(trace_id, whose, "(damaged)", added, added, True, cursor)
        if not rows:
            return None
        first = min(rows, key=lambda row: row.start_ns)
        end_ns, error = max(row.end_ns for row in rows), any(row.error for row in rows)
        return TraceSummary(
            first.trace_id, first.caller, first.name, first.start_ns, end_ns, error, cursor
        )
