"""Alembic migrations. A released one never changes: add the next, and raise schema.REVISION."""

from pathlib import Path

import sqlalchemy
from alembic import command
from alembic.config import Config

from toolcell_runtime.store.drivers import Driver, Sqlite

_WAIT_MILLISECONDS = 600_000
_LOCK = int.from_bytes(b"toolcell")


def upgrade(driver: Driver) -> None:
    """One transaction under one lock, so any number of processes may try at once."""
    if isinstance(driver, Sqlite):
        dialect = "sqlite://"
        lock = [f"PRAGMA busy_timeout = {_WAIT_MILLISECONDS}", driver.begin]
    else:
        dialect = "postgresql+psycopg://"
        lock = [
            f"SET lock_timeout = {_WAIT_MILLISECONDS}",
            "SET idle_in_transaction_session_timeout = 0",
            driver.begin,
            f"SELECT pg_advisory_xact_lock({_LOCK})",
        ]
    engine = sqlalchemy.create_engine(
        dialect, creator=lambda: driver.connect().raw, poolclass=sqlalchemy.NullPool
    )
    with engine.begin() as connection:
        for statement in lock:
            connection.exec_driver_sql(statement)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
        command.upgrade(config, "head")
