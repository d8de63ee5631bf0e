"""Tells a copy of a database from the original, by what no copying program can preserve."""

import ctypes
import struct
from contextlib import closing
from pathlib import Path

from toolcell_runtime.store.drivers import Connection, Driver, Sqlite

_statx = getattr(ctypes.CDLL(None), "statx", None)
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX_BYTES = 256
_STATX_BTIME_OFFSET = 80

# A store gets its first entry before it gets a tool or a call, so only loading a dump can put all
# of its entries in one transaction.
_LOADED_FROM_DUMP = """
    SELECT (SELECT xmin FROM entries ORDER BY id LIMIT 1)
         = (SELECT xmin FROM entries ORDER BY id DESC LIMIT 1)
       AND (EXISTS (SELECT 1 FROM tool_versions) OR EXISTS (SELECT 1 FROM calls))
"""
_POSTGRES_LOCATION = """
    SELECT oid || '/' || CAST(CAST('store' AS regclass) AS oid)
    FROM pg_database WHERE datname = current_database()
"""


def mark_if_backup(driver: Driver) -> None:
    """A SQLite store is in WAL mode and a backup is not. Opening it ends that, so mark it first."""
    if isinstance(driver, Sqlite) and driver.path.exists():
        with closing(driver.connect()) as db:
            if db.one(driver.has_table, "store") and db.value("PRAGMA journal_mode") != "wal":
                db.run("PRAGMA user_version = 1")


def is_backup(driver: Driver, db: Connection) -> bool:
    """Whether this is a backup or a dump that has not been served yet. Ask before writing."""
    sql = "PRAGMA user_version" if isinstance(driver, Sqlite) else _LOADED_FROM_DUMP
    return bool(db.value(sql))


def unmark(driver: Driver, db: Connection) -> None:
    if isinstance(driver, Sqlite):
        db.run("PRAGMA user_version = 0")


def location(driver: Driver, db: Connection) -> str:
    """A text that stays the same while the store is used or renamed, and differs in a copy."""
    if isinstance(driver, Sqlite):
        return _birth_time(driver.path) or f"inode {driver.path.stat().st_ino}"
    return f"oid {db.value(_POSTGRES_LOCATION)}"


def _birth_time(path: Path) -> str | None:
    """Linux gives a new file the inode of one just removed. Python's stat lacks the birth time."""
    found = ctypes.create_string_buffer(_STATX_BYTES)
    if not _statx or _statx(_AT_FDCWD, bytes(path), 0, _STATX_BTIME, found):
        return None
    [known] = struct.unpack_from("I", found)
    seconds, nanoseconds = struct.unpack_from("qI", found, _STATX_BTIME_OFFSET)
    return f"created {seconds}.{nanoseconds:09}" if known & _STATX_BTIME else None
