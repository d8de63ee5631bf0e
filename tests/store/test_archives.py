"""Archiving old entries, and verifying the archives and what remains."""

from tests.store.test_hosts import old, old_postgres, old_sqlite  # noqa: F401


async def test_an_older_store_has_no_archive_once_migrated(old):  # noqa: F811
    async with old.open():
        pass
    for table in ("archives", "archived_chains", "kept_entries"):
        assert old.sql(f"SELECT * FROM {table}") == []
    assert old.verify().problems == []
