"""Searching calls by the hosts that they reached, also in a store from before that was possible."""

import gzip
import shutil

import pytest

from tests.store import reached
from tests.store.calls import Site


@pytest.fixture
def old_sqlite(tmp_path):
    home = shutil.copytree(reached.FOLDER, tmp_path / "old")
    (home / "toolcell.db").write_bytes(gzip.decompress((home / "toolcell.db.gz").read_bytes()))
    return Site(home, f"sqlite:///{home}/toolcell.db")


async def test_a_store_of_format_0004_keeps_its_connections(old_sqlite):
    async with old_sqlite.open(body_days=36_500) as store:
        for call_id, hosts in reached.HOSTS.items():
            stored = await store.ledger.get(call_id)
            assert [each.host for each in stored.call.connections] == hosts
    assert old_sqlite.verify().problems == []
