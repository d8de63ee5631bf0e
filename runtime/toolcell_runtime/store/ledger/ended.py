"""Reads ended calls for the steps that file them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from google.protobuf.message import DecodeError

from toolcell.v1.audit_pb2 import Record
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store.drivers import Connection, placeholders


class EndedCall(NamedTuple):
    entry: int
    """Its key in the table `calls`."""
    record: Record
    """Its intent and outcome, as they are stored."""


def ended_calls(db: Connection, entries: Sequence[int]) -> list[EndedCall]:
    """Leaves out a call whose entries are damaged, which `verify` reports."""
    rows = db.all(
        "SELECT c.entry, i.data, o.data FROM calls c JOIN entries i ON i.id = c.entry"
        f" JOIN entries o ON o.id = c.outcome_entry WHERE c.entry IN ({placeholders(entries)})",
        *entries,
    )
    calls = []
    for entry, *data in rows:
        with suppress(DecodeError, TypeError):
            first, last = map(Entry.FromString, data)
            record = Record(
                intent=first.intent, outcome=last.outcome, end_unix_nano=last.time_unix_nano
            )
            calls.append(EndedCall(entry, record))
    return calls
