"""Small records that replicas share, such as tokens. Every change is an event in the ledger."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from toolcell_runtime.core.people import stored_actor
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, escaped, unescaped

Records = dict[str, dict[str, dict[str, Any]]]
"""By kind, then by key."""

_log = logging.getLogger(__name__)


class _Change(NamedTuple):
    sql: str
    values: tuple[str, ...]
    event: str
    details: dict[str, Any]


class State:
    """The shared records, cached in memory. All replicas see changes in the same order."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._version = -1
        self._records: Records = {}
        self._watchers: list[Callable[[Records], object]] = []

    async def put(self, kind: str, key: str, value: Mapping[str, Any], *, actor: str) -> None:
        """Where the record names the actor, it does so without a signed-in person's name."""
        value = {name: stored_actor(actor) if v == actor else v for name, v in value.items()}
        await self._change([_put(kind, key, value)], actor)

    async def delete(self, kind: str, key: str, *, actor: str) -> bool:
        """Returns whether there was such a record."""
        return await self._change([_delete(kind, key)], actor)

    async def update(
        self, kind: str, values: Mapping[str, Mapping[str, Any] | None], *, actor: str
    ) -> None:
        """Puts several records in one transaction. None deletes a record."""
        changes = [
            _delete(kind, key) if value is None else _put(kind, key, value)
            for key, value in values.items()
        ]
        if changes:
            await self._change(changes, actor)

    async def all(self) -> Records:
        await self.refresh()
        return self._records

    def watch(self, callback: Callable[[Records], object]) -> None:
        """Calls back now, after each change here, and within a second or so of one elsewhere."""
        self._watchers.append(callback)
        callback(self._records)

    async def refresh(self) -> None:
        def read(db: Connection) -> tuple[int, Records] | None:
            version = db.value("SELECT state_version FROM store")
            return None if version == self._version else (version, _load(db))

        seen = self._version
        if found := await self._database.read(read):
            # A lower version is a restored database, unless a change was applied during this read.
            self._apply(*found, even_older=seen == self._version)

    async def _change(self, changes: Sequence[_Change], actor: str) -> bool:
        def work(db: Connection) -> tuple[bool, int, Records]:
            changed = False
            for sql, values, event, details in changes:
                # First, so that its row lock puts all replicas' changes in one order.
                db.run("UPDATE store SET state_version = state_version + 1")
                version = db.value("SELECT state_version FROM store")
                if db.run(sql, *values) > 0:
                    changed = True
                    self._database.chain.append_event(
                        db, event, details | {"version": version}, actor
                    )
            return changed, version, _load(db)

        changed, version, records = await self._database.write(work)
        self._apply(version, records)
        return changed

    def _apply(self, version: int, records: Records, even_older: bool = False) -> None:
        if version <= self._version and not even_older:
            return
        self._version, self._records = version, records
        for callback in self._watchers:
            try:
                callback(records)
            except Exception:
                _log.exception("A watcher of the store's state failed.")


def _put(kind: str, key: str, value: Mapping[str, Any]) -> _Change:
    text = json.dumps(dict(value))
    return _Change(
        "INSERT INTO state (kind, name, value) VALUES (?, ?, ?)"
        " ON CONFLICT (kind, name) DO UPDATE SET value = excluded.value",
        (escaped(kind), escaped(key), text),
        f"{kind}.put",
        {"key": key, "value": json.loads(text)},
    )


def _delete(kind: str, key: str) -> _Change:
    sql = "DELETE FROM state WHERE kind = ? AND name = ?"
    return _Change(sql, (escaped(kind), escaped(key)), f"{kind}.delete", {"key": key})


def _load(db: Connection) -> Records:
    records: Records = {}
    for kind, name, value in db.all("SELECT kind, name, value FROM state"):
        records.setdefault(unescaped(kind), {})[unescaped(name)] = json.loads(value)
    return records
