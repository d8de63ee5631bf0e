"""What a store says without a runtime: its id, its past settings, and the images that it needs."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.paging import LATEST
from toolcell_runtime.store import saved_files, schema
from toolcell_runtime.store.audit import events
from toolcell_runtime.store.config import StoreConfig
from toolcell_runtime.store.drivers import Connection, Driver, Sqlite
from toolcell_runtime.store.keys import BodyKeys
from toolcell_runtime.store.ledger import records

Settings = Mapping[str, Any]


def store_id(driver: Driver) -> str | None:
    """None if there is no store yet. This does not create one."""
    with existing(driver) as db:
        return db.value("SELECT id FROM store") if db else None


def last_settings(db: Connection) -> Settings:
    """The settings that a runtime loaded most recently. Empty if none has."""
    return next(_loaded(db, 0), {})


def settings_since(driver: Driver, unix_nano: int) -> Iterator[Settings]:
    """The settings that runtimes have loaded since that time, newest first."""
    with existing(driver) as db:
        if db:
            yield from _loaded(db, unix_nano)


def images_of_open_work(config: StoreConfig, home: Path) -> set[str]:
    """The images of the calls that run or wait, and of saved workspaces and snapshots."""
    driver = config.driver(home)
    with existing(driver) as db:
        if not db:
            return set()
        rows = db.all(f"SELECT data FROM calls JOIN entries ON id = entry WHERE {records.IS_OPEN}")
        versions = {Entry.FromString(data).intent.tool_version for (data,) in rows}
        if db.one(driver.has_table, "saved_files"):
            keys = BodyKeys(config.keys_folder(home), config.retired_body_keys)
            rows = db.all(f"SELECT {saved_files.COLUMNS} FROM saved_files")
            versions |= {saved_files.parse(keys, row).tool_version for row in rows}
        return {found.image for each in versions if (found := records.tool_version(db, each))}


def _loaded(db: Connection, since: int) -> Iterator[Settings]:
    for _, entry in events.newest_first(db, (LATEST, 0), since, events.CONFIGURATION_LOADED):
        yield json.loads(entry.event.details_json)["settings"]


@contextmanager
def existing(driver: Driver) -> Iterator[Connection | None]:
    """A connection to the store, or None if there is no store yet."""
    if isinstance(driver, Sqlite) and not driver.path.exists():
        yield None
        return
    try:
        with closing(driver.connect()) as db:
            yield db if schema.revision(driver, db) else None
    except driver.error as error:
        raise SetupError(f"Cannot open the store ({driver.name}): {error}") from None
