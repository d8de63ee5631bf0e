"""Finds events by kind and time, and says what a loaded configuration changed."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

from toolcell.v1.record_pb2 import Entry
from toolcell.v1.statistics_pb2 import ConfigurationChange
from toolcell_runtime.store.drivers import Connection

CONFIGURATION_LOADED = "configuration.loaded"
MAX_CHANGES = 100
MAX_KEYS = 20

Cursor = tuple[int, int]
"""An entry's time and id, which place it in a list that runs from newest to oldest."""

_PAGE = 64
# Every start of a runtime loads the configuration, and most change nothing.
_MAX_LOADS = 2000


def newest_first(
    db: Connection, before: Cursor, since: int = 0, kind: str = ""
) -> Iterator[tuple[Cursor, Entry]]:
    """The events whose kind begins with `kind`, as they are stored."""
    text = [kind.encode()] if kind else []
    sql = (
        "SELECT event_time, id, data FROM entries WHERE event_time >= ?"
        f" AND (event_time, id) < (?, ?){f' AND {db.data_contains}' * len(text)}"
        f" ORDER BY event_time DESC, id DESC LIMIT {_PAGE}"
    )
    while rows := db.all(sql, since, *before, *text):
        for time, position, data in rows:
            before, entry = (time, position), Entry.FromString(data)
            if entry.event.kind.startswith(kind):
                yield before, entry


def configuration_changes(db: Connection, since: int, until: int) -> list[ConfigurationChange]:
    """Oldest first."""
    loads = (
        (entry, json.loads(entry.event.details_json))
        for _, entry in newest_first(db, (until, 0), kind=CONFIGURATION_LOADED)
    )
    changes: list[ConfigurationChange] = []
    for (entry, new), (earlier, old) in islice(pairwise(loads), _MAX_LOADS):
        if entry.time_unix_nano < since or len(changes) == MAX_CHANGES:
            break
        keys = list(_differences(old["settings"], new["settings"]))
        # Each replica has copies of its own of the secrets' files, with times of their own.
        files = "files_changed_unix_nano"
        if entry.chain == earlier.chain and not keys and old.get(files) != new.get(files):
            keys = ["a secret's file"]
        if keys:
            time = entry.time_unix_nano
            changes.append(ConfigurationChange(time_unix_nano=time, keys=keys[:MAX_KEYS]))
    return changes[::-1]


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        was, now = old.get(name, {}), new.get(name, {})
        if isinstance(was, dict) and isinstance(now, dict):
            keys = sorted(was.keys() | now.keys())
            yield from (f"{name}.{key}" for key in keys if was.get(key) != now.get(key))
        elif was != now:
            yield name
