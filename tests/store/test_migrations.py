"""What a migration writes never changes, although some of them call the store's present code.

If this test fails, give the migration its own copy of the code that changed. Never update a digest.
"""

import gzip
import importlib
import pkgutil
import random
import secrets
import sqlite3
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations

from toolcell_runtime.store.drivers import Sqlite
from toolcell_runtime.store.migrations import versions

LAST_PINNED = "0010"
DIGESTS = {
    "fixtures/0001": "3771f45a1117ad95",
    "fixtures/0007": "2cef41ea1774bf7b",
    "upgrades/0001": "417e087b6b86fa65",
    "upgrades/0004-hosts": "a718579507781d54",
    "upgrades/0009": "ee2097ed6916d8d8",
}


def migrate(path, after):
    engine = sqlalchemy.create_engine(
        "sqlite://", creator=lambda: Sqlite(path).connect().raw, poolclass=sqlalchemy.NullPool
    )
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        connection.exec_driver_sql("BEGIN")
        for module in pkgutil.iter_modules(versions.__path__):
            migration = importlib.import_module(f"{versions.__name__}.{module.name}")
            if after < migration.revision <= LAST_PINNED:
                migration.upgrade()


def digest_of_rows(db):
    tables = sorted(db.execute("SELECT name FROM sqlite_master WHERE type = 'table'"))
    rows = [(name, sorted(map(repr, db.execute(f"SELECT * FROM {name}")))) for (name,) in tables]
    return sha256(repr(rows).encode()).hexdigest()[:16]


@pytest.mark.parametrize("store", DIGESTS)
def test_the_migrations_write_what_they_always_wrote(store, tmp_path, monkeypatch):
    path = tmp_path / "toolcell.db"
    path.write_bytes(
        gzip.decompress((Path(__file__).parent / store / "toolcell.db.gz").read_bytes())
    )
    with closing(sqlite3.connect(path)) as db:
        [(revision,)] = db.execute("SELECT version_num FROM toolcell_version")
        [(written,)] = db.execute("SELECT max(time) FROM bodies")
        monkeypatch.setattr(time, "time_ns", lambda: written)
        monkeypatch.setattr(secrets, "token_bytes", random.Random(0).randbytes)
        migrate(path, after=revision)
        assert digest_of_rows(db) == DIGESTS[store]
