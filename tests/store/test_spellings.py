"""An end user is one person in every spelling, also in a store that told spellings apart."""

import gzip
import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic import command

from tests.store import spellings
from tests.store.calls import Site, run
from tests.store.test_audit import listed
from tests.store.test_conversations import append, conversations_of
from toolcell.v1 import audit_pb2
from toolcell.v1 import conversations_pb2 as pb
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store.ledger.ledger import RequestExists


@pytest.fixture
def old_sqlite(tmp_path):
    home = shutil.copytree(spellings.FOLDER, tmp_path / "old")
    (home / "toolcell.db").write_bytes(gzip.decompress((home / "toolcell.db.gz").read_bytes()))
    return Site(home, f"sqlite:///{home}/toolcell.db")


@pytest.fixture
def old_postgres(old_sqlite, request, monkeypatch):
    """The same rows, in a PostgreSQL store of format 0001."""
    upgrade = command.upgrade
    monkeypatch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0001"))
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


async def found(store, end_user, request_id):
    stored = await store.ledger.find_request("ada", end_user, request_id)
    return stored and (stored.intent.call_id, stored.intent.end_user)


async def entries(store, end_user, name):
    request = pb.ReadConversationRequest(conversation_id=name)
    reply = await conversations_of(store).ReadConversation(request, Caller("ada", end_user))
    return [entry.decode() for entry in reply.entries]


async def conversations(store, end_user):
    request = pb.ListConversationsRequest()
    reply = await conversations_of(store).ListConversations(request, Caller("ada", end_user))
    return sorted(each.conversation_id for each in reply.conversations)


async def test_every_spelling_shares_request_ids_filters_and_conversations(store):
    first = await run(store, end_user="José", request_id="r")
    await append(store, 0, b"one", name="c", caller=Caller("ada", "José"))
    for length, spelling in enumerate(["josé", "JOSE\u0301", "\uff4aosé"], 1):
        with pytest.raises(RequestExists):
            await run(store, end_user=spelling, request_id="r")
        assert await found(store, spelling, "r") == (first.call_id, "José")
        assert await listed(store, end_user=spelling) == [first.call_id]
        assert await conversations(store, spelling) == ["c"]
        assert await append(store, length, b"more", name="c", caller=Caller("ada", spelling))
    assert await entries(store, "José", "c") == ["one", "more", "more", "more"]

    other = await run(store, end_user="Jose", request_id="r")
    assert await listed(store, end_user="jose") == [other.call_id]
    assert await conversations(store, "Jose") == []


async def test_old_request_ids_are_found_and_never_run_again(old):
    assert old.verify(wanted=audit_pb2.RecordFilter(end_user="ana")).problems == []
    async with old.open() as store:
        for call_id, (end_user, request_id) in spellings.CALLS.items():
            assert await found(store, end_user, request_id) == (call_id, end_user)
            assert await found(store, end_user.swapcase(), request_id)
            for spelling in (end_user, end_user.swapcase()):
                with pytest.raises(RequestExists):
                    await run(store, end_user=spelling, request_id=request_id)
        assert await found(store, "JOSÉ", "only") == ("j1", "jose\u0301")
        assert await found(store, "wen", "only") == ("w1", "Wen")
        assert await listed(store, end_user="aNa") == ["a4", "a3", "a2", "a1"]
        assert await listed(store, end_user="é" * 100) == ["l1"]
        await run(store, end_user="Bo", request_id="only")
    assert old.verify().problems == []


async def test_old_conversations_are_found_and_none_is_lost(old):
    async with old.open() as store:
        assert await entries(store, "ANA", "only") == ["Ana"]
        assert await entries(store, "é" * 100, "only") == [spellings.LONG]
        for end_user, name in spellings.CONVERSATIONS:
            assert await entries(store, end_user, name) == [end_user]
        assert await entries(store, "never-called", "only") == ["Never-Called"]
        assert await conversations(store, "ANA") == ["only", "shared", "shared"]

        await append(store, 1, b"more", name="only", caller=Caller("ada", "ana"))
        assert await entries(store, "Ana", "only") == ["Ana", "more"]
        request = pb.DeleteConversationRequest(conversation_id="only")
        await conversations_of(store).DeleteConversation(request, Caller("ada", "ana"))
        with pytest.raises(RequestError, match="conversation"):
            await entries(store, "Ana", "only")


async def test_the_migration_does_not_hide_an_edited_name(old_sqlite):
    old_sqlite.sql("UPDATE calls SET end_user = 'Eve' WHERE call_id = 'a1'")
    async with old_sqlite.open():
        pass
    [problem] = old_sqlite.verify().problems
    assert "table of calls" in problem.reason
