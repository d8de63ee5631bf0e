"""Searching calls by the hosts that they reached, also in a store from before that was possible."""

import gzip
import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic import command

from tests.store import reached
from tests.store.calls import Site, asking
from tests.store.test_audit import listed
from toolcell_runtime.core.errors import RequestError


@pytest.fixture
def old_sqlite(tmp_path):
    home = shutil.copytree(reached.FOLDER, tmp_path / "old")
    (home / "toolcell.db").write_bytes(gzip.decompress((home / "toolcell.db.gz").read_bytes()))
    return Site(home, f"sqlite:///{home}/toolcell.db")


@pytest.fixture
def old_postgres(old_sqlite, request, monkeypatch):
    """The same rows, in a PostgreSQL store of format 0004."""
    upgrade = command.upgrade
    monkeypatch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0004"))
    site = Site(old_sqlite.home, request.getfixturevalue("postgres_site").url)
    with closing(sqlite3.connect(old_sqlite.home / "toolcell.db")) as db:
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            site.sql(f"DELETE FROM {table}")
            rows = db.execute(f"SELECT * FROM {table}")
            columns = ", ".join(column[0] for column in rows.description)
            for row in rows:
                marks = ", ".join("?" * len(row))
                site.sql(f"INSERT INTO {table} ({columns}) VALUES ({marks})", *row)
    site.sql("SELECT nextval(pg_get_serial_sequence('instances', 'number'))")
    return site


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def old(request):
    return request.getfixturevalue(f"old_{request.param}")


async def reach(store, *hosts, **fields):
    intent, body = asking(**fields)
    await store.ledger.begin(intent, body)
    await store.ledger.finish(reached.reaching(intent, hosts))
    return intent.call_id


async def test_the_calls_of_format_0004_are_indexed_by_host(old):
    assert old.verify().problems == []
    async with old.open(body_days=36_500) as store:
        for call_id, hosts in reached.HOSTS.items():
            stored = await store.ledger.get(call_id)
            assert [each.host for each in stored.call.connections] == hosts
        assert await listed(store, host="api.example.com") == ["03", "01"]
        assert await listed(store, host=reached.LATE_HOST) == [reached.LATE_CALL]
    assert sorted(old.sql("SELECT call_id, host FROM call_hosts JOIN calls USING (entry)")) == [
        ("01", "::1"),
        ("01", "api.example.com"),
        ("03", "api.example.com"),
        ("03", "refused.example.com"),
        (reached.LATE_CALL, reached.LATE_HOST),
    ]
    assert old.verify().problems == []


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM call_hosts WHERE host = 'b.example'",
        "UPDATE call_hosts SET host = 'c.example' WHERE host = 'b.example'",
        "UPDATE call_hosts SET time = 1",
        "INSERT INTO call_hosts SELECT 7, 'c.example', time, entry FROM calls",
    ],
)
async def test_verify_finds_an_edit_of_the_index(sqlite_site, edit):
    async with sqlite_site.open() as store:
        await reach(store, "a.example", "b.example")
    assert sqlite_site.verify().problems == []
    sqlite_site.sql(edit)
    [problem] = sqlite_site.verify().problems
    assert "call_hosts" in problem.reason


async def test_calls_are_found_by_host_before_and_after_they_are_filed(store):
    first = await reach(store, "a.example", "a.example", "xn--bcher-kva.example", tool="one")
    second = await reach(store, "a.example", "::1", end_user="Bo")
    await reach(store, "sub.a.example")
    await reach(store)
    for _ in range(2):
        assert await listed(store, host="A.example.") == [second, first]
        assert await listed(store, host="a.example", tool="one") == [first]
        assert await listed(store, host="a.example", end_user="bo") == [second]
        assert await listed(store, host="bücher.example") == [first]
        assert await listed(store, host="0::1") == await listed(store, host="[::1]") == [second]
        assert await listed(store, host="example") == []
        await store.tidy()


@pytest.mark.parametrize("text", ["https://a.example", "a.example:443", "*.example", "a/b", " "])
async def test_what_is_not_a_host_is_refused_rather_than_not_found(sqlite_site, text):
    async with sqlite_site.open() as store:
        with pytest.raises(RequestError, match="is not a host"):
            await listed(store, host=text)
