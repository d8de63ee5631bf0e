"""Brings a store to this release's schema."""

import logging
import subprocess
import sys
from contextlib import closing

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store.drivers import Connection, Driver

REVISION = "0010"
"""The newest migration. A store with a higher number was written by a newer release."""

VERSION_TABLE = "toolcell_version"

_log = logging.getLogger(__name__)


def revision(driver: Driver, db: Connection) -> str | None:
    """The store's revision, or None if it has no schema yet. A newer one is refused."""
    if not db.one(driver.has_table, VERSION_TABLE):
        return None
    found: str | None = db.value(f"SELECT version_num FROM {VERSION_TABLE}")
    if found and found > REVISION:
        raise SetupError(
            f"The store ({driver.name}) was written by a newer Toolcell: its schema is {found}, "
            f"and this release knows up to {REVISION}. Upgrade Toolcell. Nothing was changed."
        )
    return found


def make_current(driver: Driver) -> None:
    driver.prepare()
    with closing(driver.connect()) as db:
        if (found := revision(driver, db)) == REVISION:
            return
    if found:
        _log.warning(
            "Migrating the store (%s) from format %s to %s. A large one takes minutes.",
            *(driver.name, found, REVISION),
        )
    # In a subprocess, so that Alembic and SQLAlchemy do not stay in the runtime's memory. The URL
    # may hold a password, so it stays off the command line.
    done = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.migrations"],
        input=driver.url,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SetupError(f"Cannot migrate the store ({driver.name}): {done.stderr.strip()[-500:]}")
