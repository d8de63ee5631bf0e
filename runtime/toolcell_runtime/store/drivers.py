"""All that differs between SQLite and PostgreSQL. The rest of the store writes one SQL for both."""

import codecs
import copy
import hashlib
import os
import shutil
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from toolcell_runtime.core.errors import SetupError

SQLITE_SCHEME = "sqlite:///"
POSTGRES_SCHEMES = ("postgresql://", "postgres://")
LOCK_SECONDS = 5
_READ_ONLY_TRANSACTION = "25006"

Row = tuple[Any, ...]
_T = TypeVar("_T")


def escaped(text: str) -> str:
    """Any text as ASCII without NUL, which PostgreSQL refuses. Different texts stay different."""
    return codecs.unicode_escape_encode(text)[0].decode()


def unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape")


def indexed(text: str) -> str:
    """Any text as a value that fits an index. It can be compared, but not always read back."""
    text = escaped(text)
    return text if len(text) <= 200 else text[:200] + hashlib.sha256(text.encode()).hexdigest()


def placeholders(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def batches(values: Iterable[_T], size: int) -> Iterator[list[_T]]:
    """In lists of at most `size`, since a statement takes a limited number of parameters."""
    rest = iter(values)
    while batch := list(islice(rest, size)):
        yield batch


class Connection:
    """Runs SQL with `?` for parameters. Both libraries keep statements prepared, by their text."""

    def __init__(self, raw: Any, placeholder: str) -> None:
        self.raw = raw
        is_sqlite = isinstance(raw, sqlite3.Connection)
        self.for_share = "" if is_sqlite else "FOR SHARE"
        """Ends a SELECT whose rows must not change until the commit. SQLite has one writer."""
        self.data_contains = "instr(data, ?) > 0" if is_sqlite else "position(? IN data) > 0"
        """Whether the column `data` holds the bytes of a parameter."""
        self._cursor = raw.cursor()
        self._with_placeholders = lru_cache(256)(lambda sql: sql.replace("?", placeholder))

    def run(self, sql: str, *values: object) -> int:
        """Returns how many rows changed."""
        changed: int = self._cursor.execute(self._with_placeholders(sql), values).rowcount
        return changed

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._cursor.executemany(self._with_placeholders(sql), rows)

    def all(self, sql: str, *values: object) -> list[Row]:
        rows: list[Row] = self._cursor.execute(self._with_placeholders(sql), values).fetchall()
        return rows

    def one(self, sql: str, *values: object) -> Row | None:
        return next(iter(self.all(sql, *values)), None)

    def value(self, sql: str, *values: object) -> Any:
        row = self.one(sql, *values)
        return row and row[0]

    def close(self) -> None:
        self.raw.close()


class Driver(ABC):
    """Connects to one kind of database, and holds the pieces of SQL that are particular to it."""

    url: str
    name: str
    """For messages: it holds no password."""
    error: type[Exception]
    begin: str
    snapshot: str
    """Begins a transaction that reads the store as it is now, for as long as it takes."""
    now: str
    """Unix seconds by the database's clock, so that replicas' clocks need not agree."""
    skip_locked: str
    has_table: str

    @abstractmethod
    def connect(self) -> Connection:
        """A connection in autocommit mode whose commits are durable."""

    def prepare(self) -> None:  # noqa: B027
        """Make the database ready to be written. For a server, the operator has done that."""

    def tidy(self, db: Connection) -> None:  # noqa: B027
        """Do maintenance that would otherwise slow a call's commit. A server does its own."""

    def headroom_bytes(self) -> int | None:
        """Free space on the database's disk, or None if that is on another machine."""
        return None

    def for_reading(self) -> "Driver":
        """A driver that makes do with a read-only server, such as a standby, if it has to."""
        return self

    def is_demoted(self, db: Connection, error: Exception | None = None) -> bool:
        """Whether the last statement found the server read-only, so another may be the primary."""
        return False

    def failover_risk(self, db: Connection) -> str:
        """Why a failover could lose confirmed commits, or "" if there is no sign that it could."""
        return ""


class Sqlite(Driver):
    """The default store: one local file in WAL mode, which only its owner can read."""

    error = sqlite3.Error
    begin = "BEGIN IMMEDIATE"
    snapshot = "BEGIN"
    now = "((julianday('now') - 2440587.5) * 86400)"
    skip_locked = ""
    has_table = "SELECT 1 FROM sqlite_master WHERE name = ?"

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.name = str(self.path)
        self.url = SQLITE_SCHEME + self.name

    def connect(self) -> Connection:
        raw = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=LOCK_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        # An edit by hand can turn an entry into text, and verify must still read it to name it.
        raw.text_factory = lambda data: data.decode(errors="surrogateescape")
        try:
            # tidy() empties the log long before the automatic checkpoint, a backstop, would.
            raw.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
                "PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = 33554432;"
            )
        except sqlite3.Error:
            raw.close()
            raise
        return Connection(raw, "?")

    def prepare(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite gives its side files this file's mode. O_EXCL, since closing a file that SQLite has
        # open would drop this process's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        deadline = time.monotonic() + LOCK_SECONDS
        with closing(self.connect()) as db:
            while True:
                try:
                    db.all("PRAGMA journal_mode = WAL")
                    return
                except sqlite3.OperationalError as error:
                    # This pragma does not wait for a lock as other statements do.
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def tidy(self, db: Connection) -> None:
        db.all("PRAGMA wal_checkpoint(PASSIVE)")

    def headroom_bytes(self) -> int:
        return shutil.disk_usage(self.path.parent).free


class Postgres(Driver):
    """A PostgreSQL database, which runtimes on several hosts can share."""

    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    snapshot = (
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
        " SET LOCAL idle_in_transaction_session_timeout = 0"
    )
    now = "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    has_table = "SELECT 1 WHERE to_regclass(?) IS NOT NULL"

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise SetupError("A PostgreSQL store needs: pip install 'toolcell[postgres]'") from None
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # Its message may quote the password.
            raise SetupError(
                "The store's URL is malformed. Percent-encode special characters in its password."
            ) from None
        self.url = url
        self.name = f"PostgreSQL database {given.get('dbname', '')}"
        self.error = psycopg.Error
        self._takes_read_only = False
        self._options: dict[str, Any] = {
            "application_name": "toolcell",
            # Otherwise the first host that answers is used, even if it is a standby.
            "target_session_attrs": "read-write",
            # A server that vanishes must fail a write, not hang it.
            "connect_timeout": LOCK_SECONDS,
            "keepalives_idle": 5,
            "keepalives_interval": 2,
            "tcp_user_timeout": 15_000,
            **given,
        }

    def connect(self) -> Connection:
        import psycopg

        options: dict[str, Any] = self._options | {"autocommit": True, "client_encoding": "utf8"}
        try:
            raw = psycopg.connect(**options)
        except psycopg.OperationalError:
            if not self._takes_read_only:
                raise
            options["target_session_attrs"] = "any"
            raw = psycopg.connect(**options)
        # A replica that freezes in a transaction must not hold its locks against the others.
        raw.execute(
            f"SET lock_timeout = '{LOCK_SECONDS}s';"
            "SET idle_in_transaction_session_timeout = '10s';"
            "SELECT set_config('synchronous_commit', 'on', false)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )
        return Connection(raw, "%s")

    def for_reading(self) -> Driver:
        reading = copy.copy(self)
        reading._takes_read_only = True
        return reading

    def is_demoted(self, db: Connection, error: Exception | None = None) -> bool:
        if error:
            return getattr(error, "sqlstate", None) == _READ_ONLY_TRANSACTION
        # Since version 14 the server reports a change of this setting with its next reply.
        read_only = db.raw.info.parameter_status("default_transaction_read_only") == "on"
        return read_only and not self._takes_read_only

    def failover_risk(self, db: Connection) -> str:
        [(standbys, waited_for, level)] = db.all(
            "SELECT count(*), current_setting('synchronous_standby_names'),"
            " current_setting('synchronous_commit') FROM pg_stat_replication"
        )
        if not standbys and "," not in self._options.get("host", ""):
            return ""
        if waited_for and level != "local":
            return ""
        cause = (
            "synchronous_commit is local" if waited_for else "synchronous_standby_names is empty"
        )
        return (
            f"PostgreSQL does not wait for a standby when it commits ({cause}), so a failover can "
            "lose the records of calls that were answered."
        )


def driver_for(url: str) -> Driver:
    if url.startswith(POSTGRES_SCHEMES):
        return Postgres(url)
    if url.startswith(SQLITE_SCHEME):
        return Sqlite(Path(url.removeprefix(SQLITE_SCHEME)))
    raise SetupError("The store's URL must be sqlite:///PATH or postgresql://USER@HOST/DATABASE.")
