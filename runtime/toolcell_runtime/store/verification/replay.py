"""Works out from the ledger's events what the tables `state` and `used_keys` must hold."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store.drivers import Connection, escaped

# Changes this close together are ordered by their versions, since replicas' clocks may differ.
# Others are ordered by time, since whoever can write to the store can set the version back.
_CLOCK_SKEW_NANOS = 300 * 10**9


class _Change(NamedTuple):
    chain: str
    sequence: int
    time_unix_nano: int
    version: int | None
    """None in an event of release 0.1.0."""
    value: str | None
    """Canonical JSON, or None if the record was deleted."""

    def follows(self, other: "_Change") -> bool:
        """Whether this change was made after `other`, which was read before it."""
        if self.chain == other.chain:
            return True
        later_by = self.time_unix_nano - other.time_unix_nano
        if self.version and other.version and abs(later_by) < _CLOCK_SKEW_NANOS:
            return self.version > other.version
        return later_by > 0


class Replay:
    """Rebuilds those tables from every entry, given chain after chain, to compare them."""

    def __init__(self) -> None:
        self._changes: dict[tuple[str, str], _Change] = {}
        self._keys: set[tuple[str, str]] = set()

    def add(self, entry: Entry) -> None:
        if not entry.HasField("event"):
            return
        kind, _, action = entry.event.kind.rpartition(".")
        details = _parsed(entry.event.details_json)
        if not isinstance(details, dict) or not isinstance(key := details.get("key"), str):
            return
        if action in ("put", "delete"):
            value = _canonical(details.get("value")) if action == "put" else None
            version = details["version"] if isinstance(details.get("version"), int) else None
            change = _Change(entry.chain, entry.sequence, entry.time_unix_nano, version, value)
            record = escaped(kind), escaped(key)
            if record not in self._changes or change.follows(self._changes[record]):
                self._changes[record] = change
        elif kind == "key" and action in ("body", "signing"):
            self._keys.add((key, action))

    def deciding(self, staying: "Replay") -> Iterator[tuple[str, int]]:
        """The chain and sequence of each change that must be kept to rebuild the table `state`.

        `staying` has been given the events that stay in the store in any case.
        """
        for record, change in self._changes.items():
            if change.value is not None or record in staying._changes:
                yield change.chain, change.sequence

    def differences(self, db: Connection) -> Iterator[str]:
        expected = {record: c.value for record, c in self._changes.items() if c.value is not None}
        for kind, name, value in db.all("SELECT kind, name, value FROM state"):
            if (wanted := expected.pop((kind, name), None)) is None:
                yield f"the record {kind} {name} is in the table state, contrary to the events"
            elif wanted != _canonical(_parsed(value)):
                yield f"the record {kind} {name} in the table state is not what its events say"
        for kind, name in expected:
            yield f"the record {kind} {name} is missing from the table state, with no event"
        for key, purpose in self._keys ^ set(db.all("SELECT id, purpose FROM used_keys")):
            yield f"the table used_keys does not agree with the events on the {purpose} key {key}"


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return None


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
