"""Builds data/catalog.db from catalog.sql."""

import sqlite3
from contextlib import closing
from pathlib import Path

here = Path(__file__).parent
path = here / "data" / "catalog.db"
path.unlink(missing_ok=True)
with closing(sqlite3.connect(path)) as database:
    database.executescript((here / "catalog.sql").read_text(encoding="utf-8-sig"))
path.chmod(0o644)  # a sandbox reads it as another user
print(f"Wrote {path}")
