"""Gets deleted rows out of the database's files, as far as that can be done while it serves.

Calls wait while a table is rewritten. So the table of people, which holds the keys, is always
rewritten, and the rest only while it is small. A large SQLite file is cleaned in place instead.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing

from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store.drivers import Connection, Driver, Sqlite

MAX_REWRITTEN_BYTES = 64 * MIB

_WAIT_SECONDS = 10
_LONG_READ = (
    "A long read, such as a backup or `toolcell audit verify`, keeps deleted rows in the "
    "database's files. Repeat the erasure when it has ended."
)
_OLDER_TRANSACTION = (
    "SELECT 1 FROM pg_stat_activity WHERE coalesce(datname = current_database(), true)"
    " AND pid <> pg_backend_pid() AND backend_type <> 'autovacuum worker'"
    " AND greatest(age(backend_xmin), age(backend_xid)) > age(CAST(? AS xid))"
)
_TABLES = (
    *("people", "calls", "bodies", "spans", "conversations", "conversation_entries"),
    *("saved_files", "blobs", "chunks", "chunk_data", "body_sizes"),
)


def compact(driver: Driver) -> list[str]:
    """Blocks. Returns where deleted bytes may still be, each with its remedy."""
    try:
        with closing(driver.connect()) as db:
            return _sqlite(driver, db) if isinstance(driver, Sqlite) else _postgres(driver, db)
    except driver.error as error:
        return [f"The database's files could not be rewritten: {error}. Repeat the erasure."]


def _sqlite(driver: Sqlite, db: Connection) -> list[str]:
    leftovers = []
    if db.value("PRAGMA page_count") * db.value("PRAGMA page_size") <= MAX_REWRITTEN_BYTES:
        db.run("VACUUM")
    else:
        db.raw.executescript(
            "PRAGMA temp_store = MEMORY; BEGIN IMMEDIATE;"
            "CREATE TEMPORARY TABLE kept AS SELECT * FROM people; DELETE FROM people;"
            "INSERT INTO people SELECT * FROM kept; COMMIT;"
        )
        command = [sys.executable, "-P", "-m", f"{__package__}.free_space", str(driver.path)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            leftovers.append(
                "Unused parts of SQLite's pages can still hold copies of deleted rows "
                f"({done.stderr.strip()[-200:]}). Repeat the erasure, or stop the runtime and run: "
                f"sqlite3 {driver.path} VACUUM"
            )
    db.all("PRAGMA busy_timeout = 100")  # Calls wait for as long as this waits for readers.
    emptied = _soon(lambda: not db.value("PRAGMA wal_checkpoint(TRUNCATE)"))
    return leftovers if emptied else [*leftovers, _LONG_READ]


def _postgres(driver: Driver, db: Connection) -> list[str]:
    # A rewrite keeps the deleted rows that an older transaction may still read.
    newest = db.value("SELECT CAST(CAST(pg_current_xact_id() AS xid) AS text)")
    if not _soon(lambda: not db.one(_OLDER_TRANSACTION, newest)):
        return [_LONG_READ]
    db.run("SET lock_timeout = '1s'")
    kept = [table for table in _TABLES if not _rewrite(driver, db, table)]
    leftovers = [
        "PostgreSQL's write-ahead log, with its archive, holds deleted rows until it is replaced. "
        "So can its statistics, until a superuser runs: VACUUM FULL pg_statistic"
    ]
    if kept:
        leftovers.append(
            "Some tables were too large or too busy to rewrite, and hold deleted rows until their "
            f"space is reused. At a quiet time, run: VACUUM (FULL, ANALYZE) {', '.join(kept)}"
        )
    return leftovers


def _rewrite(driver: Driver, db: Connection, table: str) -> bool:
    size = db.value("SELECT pg_total_relation_size(?)", table)
    if table != "people" and size > MAX_REWRITTEN_BYTES:
        return False
    file = "SELECT pg_relation_filenode(?)"
    before = db.value(file, table)
    try:
        db.run(f"VACUUM (FULL, ANALYZE) {table}")
    except driver.error:
        return False
    # A role that does not own the table gets only a warning.
    return bool(db.value(file, table) != before)


def _soon(succeeds: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not succeeds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
