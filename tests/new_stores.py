"""Spares a test's runtime the migrations of a new store, which take half of its start."""

import functools
import secrets
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from tests.harness import TOOLCELL
from toolcell import configuration
from toolcell_runtime.store.drivers import Sqlite
from toolcell_runtime.store.schema import make_current


@functools.cache
def _empty_store():
    with tempfile.TemporaryDirectory() as folder:
        make_current(driver := Sqlite(Path(folder, "empty.db")))
        return driver.path.read_bytes()


def write_empty_store(home):
    """Writes the default store of this state folder, with an id of its own."""
    home.mkdir(0o700, exist_ok=True)
    path = home / "toolcell.db"
    path.touch(0o600, exist_ok=False)
    path.write_bytes(_empty_store())
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE store SET id = ?", [secrets.token_hex(16)])


def give_empty_store(site):
    """Only for this release, a state folder that has never been used, and the default store."""
    used = any(path.name not in ("run", "trusted") for path in site.home.glob("*"))
    if used or site.command != TOOLCELL or not site.config.exists():
        return
    if not {"url", "url_file"} & configuration.read(site.config).get("store", {}).keys():
        write_empty_store(site.home)
