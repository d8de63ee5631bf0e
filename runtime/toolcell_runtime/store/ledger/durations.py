"""The table `call_durations`, by which calls are found that ran for at least some time.

An index cannot serve both a range of durations and the order of time. So each row has a band, and
a search reads the newest rows of each band that it needs.
"""

from collections.abc import Sequence

from toolcell.v1.record_pb2 import CallOutcome
from toolcell_runtime.store.drivers import Connection, Row, indexed, placeholders
from toolcell_runtime.store.ledger.ended import EndedCall

FIRST_REVISION = "0008"
LAST_BAND = 16

_COLUMNS = "entry, tool, time, band, micros"
_LONGEST = 2**62


def to_micros(seconds: float) -> int:
    return round(min(seconds * 1e6, _LONGEST)) if seconds > 0 else 0


def micros_of(outcome: CallOutcome) -> int:
    """How long the call ran, or 0 if it did not."""
    return to_micros(outcome.usage.wall_seconds)


def band(micros: int) -> int:
    """0 below 4 ms, and one more for each doubling."""
    return min((micros >> 12).bit_length(), LAST_BAND)


def columns(call: Row, outcome: CallOutcome) -> Row | None:
    """The row of the call with this entry, tool and time. None if it did not run."""
    micros = micros_of(outcome)
    return (*call, band(micros), micros) if micros else None


def add(db: Connection, calls: Sequence[EndedCall]) -> None:
    rows = (
        columns((entry, indexed(record.intent.tool), record.intent.time_unix_nano), record.outcome)
        for entry, record in calls
    )
    db.run_many(
        f"INSERT INTO call_durations ({_COLUMNS}) VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        list(filter(None, rows)),
    )


def rows_of(db: Connection, entries: Sequence[int]) -> dict[int, Row]:
    sql = f"SELECT {_COLUMNS} FROM call_durations WHERE entry IN ({placeholders(entries)})"
    return {row[0]: row for row in db.all(sql, *entries)} if entries else {}
