"""Turns a RecordFilter into SQL.

Calls can be read in the order of time from three tables: `calls`, `call_hosts` and
`call_durations`. A search reads the one that has the fewest candidates, and looks each candidate up
in the others. Those lookups are scalar subqueries, which neither database turns into a scan.
"""

from collections.abc import Sequence
from typing import NamedTuple

from toolcell.v1.audit_pb2 import RecordFilter
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.paging import LATEST
from toolcell_runtime.store import people
from toolcell_runtime.store.drivers import Connection, Row, indexed, placeholders
from toolcell_runtime.store.ledger import durations, hosts
from toolcell_runtime.store.ledger.records import PENDING, RUNNING

_NARROWEST_FIRST = ("trace_id", "conversation_id", "end_user")
_NEWEST_FIRST = "ORDER BY time DESC, entry DESC"
# Counting is not free either, so it goes further only while every table has that many.
_COUNTED_UP_TO = (1000, 10_000)
_MAX_OUTCOMES = 32


class _Sql(NamedTuple):
    text: str
    values: Sequence[object] = ()


def _joined(separator: str, parts: Sequence[_Sql]) -> _Sql:
    values = [value for part in parts for value in part.values]
    return _Sql(separator.join(part.text for part in parts), values)


def _all(*terms: _Sql) -> _Sql:
    return _joined(" AND ", terms)


class _Source(NamedTuple):
    """A table to read candidates from, which is named `s` in the conditions."""

    table: str
    ranges: list[_Sql]
    """Each is one stretch of an index, in the order of time."""
    checks: list[_Sql]
    """The rest of the filter."""


class Query:
    """One search. Each row that it returns begins with a call's time and entry."""

    def __init__(
        self, db: Connection, wanted: RecordFilter, before: tuple[int, int] = (LATEST, LATEST)
    ) -> None:
        if not wanted.min_seconds >= 0:
            raise malformed("min_seconds must be a number that is not negative.")
        if len(wanted.outcomes) > _MAX_OUTCOMES:
            raise malformed(f"A filter has at most {_MAX_OUTCOMES} outcomes.")
        self._db = db
        texts = {
            "trace_id": wanted.trace_id.lower(),
            "conversation_id": wanted.conversation_id,
            "end_user": people.pseudonym_for_search(db, wanted.end_user),
            "caller": wanted.caller,
            "tool": wanted.tool,
        }
        self._texts = {name: indexed(text) for name, text in texts.items() if text}
        self._outcomes: list[int] = sorted(set(wanted.outcomes))
        if wanted.HasField("outcome"):
            # -1 is no outcome, so a filter that contradicts itself matches nothing.
            agrees = wanted.outcome in (self._outcomes or [wanted.outcome])
            self._outcomes = [wanted.outcome if agrees else -1]
        self._host = wanted.host and hosts.for_search(wanted.host)
        self._micros = max(1, durations.to_micros(wanted.min_seconds)) if wanted.min_seconds else 0
        # `before` is also the index's upper bound, so a late page costs no more than the first.
        until = min(wanted.until_unix_nano or LATEST, before[0] + 1, LATEST)
        self._period = _Sql(
            "s.time >= ? AND s.time < ? AND (s.time < ? OR s.entry < ?)",
            (min(wanted.since_unix_nano, LATEST), until, *before),
        )

    def filed(self, limit: int) -> list[Row]:
        """The newest of the filed calls that match. A few unfiled ones may be among them."""
        source = self._smallest(self._sources())
        # A paused script can name one host in several outcomes.
        columns = "DISTINCT time, entry" if source.table == "call_hosts" else "time, entry"
        parts = []
        for number, stretch in enumerate(source.ranges):
            where = _all(stretch, self._period, *source.checks)
            newest = f"SELECT {columns} FROM {source.table} s WHERE {where.text} {_NEWEST_FIRST}"
            parts.append(_Sql(f"SELECT * FROM ({newest} LIMIT {limit}) AS p{number}", where.values))
        union = _joined(" UNION ALL ", parts)
        return self._db.all(f"{union.text} {_NEWEST_FIRST} LIMIT {limit}", *union.values)

    def without_indexes(self, among: str, *values: object, limit: int = LATEST) -> list[Row]:
        """The time, entry and id of each call that matches, of the few that `among` selects."""
        where = _all(_Sql(among, values), self._period, *self._columns(()), *self._reached_host())
        calls = f"FROM calls s WHERE {where.text}"
        if not self._micros:
            sql = f"SELECT time, entry, call_id {calls} {_NEWEST_FIRST} LIMIT {limit}"
            return self._db.all(sql, *where.values)
        # A call has no row in `call_durations` until it is filed.
        rows = self._db.all(
            "SELECT time, entry, call_id, (SELECT data FROM entries WHERE id = s.outcome_entry)"
            f" {calls} AND outcome + 0 NOT IN ({RUNNING}, {PENDING})",
            *where.values,
        )
        return [
            row[:3]
            for row in rows
            if durations.micros_of(Entry.FromString(row[3] or b"").outcome) >= self._micros
        ]

    def _sources(self) -> list[_Source]:
        """In the order of preference."""
        sources = []
        if self._micros:
            tool = [_Sql("tool = ?", [self._texts["tool"]])] if "tool" in self._texts else []
            ranges = [
                _all(*tool, _Sql(f"band = {band} AND micros >= ?", [self._micros]))
                for band in range(durations.band(self._micros), durations.LAST_BAND + 1)
            ]
            checks = [*self._call_matches(), *self._reached_host()]
            sources.append(_Source("call_durations", ranges, checks))
        if self._host:
            checks = [*self._call_matches(), *self._ran_long()]
            sources.append(_Source("call_hosts", [_Sql("host = ?", [self._host])], checks))
        if self._texts or self._outcomes or not sources:
            sources.append(self._calls())
        return sources

    def _calls(self) -> _Source:
        """SQLite keeps no statistics here, and would prefer two broad filters to one narrow one."""
        narrow = next((name for name in _NARROWEST_FIRST if name in self._texts), None)
        broad = ("caller", "tool", "outcome") if narrow in (None, "end_user") else ()
        filed = _Sql(f"filed = 1 AND {narrow} <> ''" if narrow else "filed = 1")
        ranges = [_all(filed, *self._columns((narrow, *broad)))]
        if broad and self._outcomes:
            ranges = [_all(ranges[0], _Sql("outcome = ?", [each])) for each in self._outcomes]
        return _Source("calls", ranges, [*self._ran_long(), *self._reached_host()])

    def _smallest(self, sources: list[_Source]) -> _Source:
        for most in _COUNTED_UP_TO if len(sources) > 1 else ():
            counts = [self._count(source, most) for source in sources]
            if min(counts) < most:
                return sources[counts.index(min(counts))]
        return sources[0]

    def _count(self, source: _Source, most: int) -> int:
        parts = [
            _Sql(f"SELECT 1 AS one FROM {source.table} s WHERE {where.text}", where.values)
            for where in (_all(stretch, self._period) for stretch in source.ranges)
        ]
        union = _joined(" UNION ALL ", parts)
        sql = f"SELECT count(*) FROM ({union.text} LIMIT {most}) AS candidates"
        return int(self._db.value(sql, *union.values))

    def _columns(self, leading: Sequence[str | None]) -> list[_Sql]:
        """Conditions on `calls`. An expression hides each index but those of `leading`."""
        terms = [
            _Sql(f"{name} = ?" if name in leading else f"{name} || '' = ?", [text])
            for name, text in self._texts.items()
        ]
        if self._outcomes and "outcome" not in leading:
            terms.append(_Sql(f"outcome + 0 IN ({placeholders(self._outcomes)})", self._outcomes))
        return terms

    def _call_matches(self) -> list[_Sql]:
        if not (terms := self._columns(())):
            return []
        where = _all(_Sql("c.entry = s.entry"), *terms)
        return [_Sql(f"(SELECT 1 FROM calls c WHERE {where.text}) = 1", where.values)]

    def _ran_long(self) -> list[_Sql]:
        sql = "(SELECT micros FROM call_durations d WHERE d.entry = s.entry) >= ?"
        return [_Sql(sql, [self._micros])] if self._micros else []

    def _reached_host(self) -> list[_Sql]:
        where = "h.host = ? AND h.time = s.time AND h.entry = s.entry"
        sql = f"(SELECT 1 FROM call_hosts h WHERE {where} LIMIT 1) = 1"
        return [_Sql(sql, [self._host])] if self._host else []
