"""Retention on a nearly full disk, and when it fails."""

import pytest

from tests.calls.test_runner import until
from tests.store.calls import run
from tests.store.test_upkeep import INSTANT
from toolcell_runtime.core.errors import unavailable
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store import lifecycle, retention


async def test_erasing_needs_far_less_disk_than_it_frees(sqlite_site):
    async with sqlite_site.open() as store:
        for _ in range(16):
            await run(store, arguments={"text": "x" * MIB})
    sqlite_site.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    async with sqlite_site.open() as store:
        await retention.apply(store.database, sqlite_site.config(body_days=INSTANT))
        assert (sqlite_site.home / "toolcell.db-wal").stat().st_size < 6 * MIB
    assert sqlite_site.sql("SELECT count(*) FROM bodies") == [(0,)]
    assert sqlite_site.verify().problems == []


@pytest.mark.parametrize("error", [unavailable("FULL", "No space."), OSError("No space.")])
@pytest.mark.usefixtures("background_retention")
async def test_a_failure_is_reported_and_tried_again(sqlite_site, monkeypatch, caplog, error):
    async def fail(*_):
        raise error

    async with sqlite_site.open() as store:
        await run(store)
    monkeypatch.setattr(lifecycle, "_RETENTION_RETRY_SECONDS", 0.01)
    apply = retention.apply
    monkeypatch.setattr(retention, "apply", fail)
    async with sqlite_site.open(body_days=INSTANT) as store:
        await until(lambda: "No space." in store.retention_problem)
        assert not store.problem  # Calls can still be recorded, so the replica stays healthy.
        monkeypatch.setattr(retention, "apply", apply)
        await until(lambda: not store.retention_problem)
    assert caplog.text.count("Retention is behind") == 1
    assert sqlite_site.sql("SELECT count(*) FROM bodies") == [(0,)]
