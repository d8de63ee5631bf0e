"""The table `tool_totals`: a row for each tool and interval, at each of four widths.

Each instance adds only to rows of its own, so replicas share no lock. Times are in nanoseconds.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import DecodeError

from toolcell.v1.audit_pb2 import Record
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed
from toolcell_runtime.store.ledger.ended import EndedCall
from toolcell_runtime.store.statistics.totals import Totals, decode, encode

MINUTE = 60 * 10**9
HOUR = 60 * MINUTE
DAY = 24 * HOUR
KEPT = {MINUTE: 3 * DAY, 15 * MINUTE: 35 * DAY, 2 * HOUR: 100 * DAY, 12 * HOUR: 400 * DAY}
"""For how long the rows of each width are kept."""

Key = tuple[int, int, str]
"""A row's width, start and tool."""
Series = dict[int, Totals]
"""By the start of each interval that had a call, oldest first."""

_ROW = "width = ? AND start = ? AND tool = ? AND instance = ?"
_INTERVALS_PER_DELETE = 10


def tally(rows: defaultdict[Key, Totals], records: Iterable[Record]) -> None:
    now = time.time_ns()
    for record in records:
        arrived = record.intent.time_unix_nano
        # A caller can name any tool, so the names of unknown ones would have no bound.
        is_known = record.intent.tool_version or record.outcome.usage.wall_seconds
        tool, one = indexed(record.intent.tool) if is_known else "", Totals()
        one.count(record)
        for width, kept in KEPT.items():
            if arrived >= now - kept:
                rows[width, arrived - arrived % width, tool].add(one)


def add(db: Connection, instance: int, calls: Sequence[EndedCall]) -> None:
    rows: defaultdict[Key, Totals] = defaultdict(Totals)
    tally(rows, (call.record for call in calls))
    for key, totals in rows.items():
        if stored := db.value(f"SELECT data FROM tool_totals WHERE {_ROW}", *key, instance):
            with suppress(DecodeError, TypeError):  # A damaged row must not stop all filing.
                totals.add(decode(stored))
    db.run_many(
        "INSERT INTO tool_totals (width, start, tool, instance, data) VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (width, start, tool, instance) DO UPDATE SET data = excluded.data",
        [(*key, instance, encode(totals)) for key, totals in rows.items()],
    )


def read(db: Connection, since: int, until: int, step: int, tool: str | None) -> dict[str, Series]:
    """Each tool's totals for each `step`. Tools are named as the table has them."""
    width = max(width for width in KEPT if step % width == 0)
    only = [] if tool is None else [tool]
    found: dict[str, Series] = defaultdict(dict)
    for start, name, data in db.all(
        "SELECT start, tool, data FROM tool_totals WHERE width = ? AND start >= ? AND start < ?"
        f"{' AND tool = ?' * len(only)} ORDER BY start",
        *(width, since - since % step, until, *only),
    ):
        totals = decode(data)
        if (interval := found[name].setdefault(start - start % step, totals)) is not totals:
            interval.add(totals)
    return dict(found)


def finest_width(since: int) -> int:
    """The narrowest intervals that are still kept from that time on."""
    age = time.time_ns() - since
    return next((width for width, kept in KEPT.items() if age <= kept), max(KEPT))


async def delete_old(database: Database) -> None:
    oldest = "SELECT start FROM tool_totals WHERE width = ? AND start < ? ORDER BY start LIMIT 1"
    for width, kept in KEPT.items():
        # The margin is for a period that is widened to whole intervals.
        before = time.time_ns() - kept - kept // 10
        while found := await database.query(oldest, width, before):
            end = min(before, found[0][0] + width * _INTERVALS_PER_DELETE)
            sql = "DELETE FROM tool_totals WHERE width = ? AND start < ?"
            await database.execute(sql, width, end)
