"""Entries and tables name a person by a pseudonym, and readers still see the name."""

from functools import partial

from tests.store.calls import asking, exported, run
from tests.store.test_audit import listed
from tests.store.test_spellings import old, old_postgres, old_sqlite  # noqa: F401
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.verification.sources import verify_export


async def test_an_entry_hides_what_its_readers_are_shown(store, site):
    texts = {"request_id": "order-7", "conversation_id": "chat-8", "model_call_id": "turn-9"}
    intent = await run(store, end_user="Zoë", decision={"reason": "Ask her"}, **texts)
    stored = b"".join(data for (data,) in site.sql("SELECT data FROM entries"))
    assert not [text for text in ("Zoë", "Ask her", *texts.values()) if text.encode() in stored]
    assert (await store.ledger.get(intent.call_id)).intent == intent
    [(pseudonym,)] = site.sql("SELECT end_user FROM calls")
    for name in ("ZOË", pseudonym):
        assert await listed(store, end_user=name) == [intent.call_id]
    path = await exported(store, site.home / "export.jsonl")
    assert '"end_user":"Zo\\u00eb"' in path.read_text()
    assert verify_export(path, site.public_keys).problems == site.verify().problems == []


async def test_the_migration_gives_old_and_new_calls_one_pseudonym(old):  # noqa: F811
    async with old.open() as store:
        new = await run(store, end_user="ANA")
        assert await listed(store, end_user="ana") == [new.call_id, "a4", "a3", "a2", "a1"]
    columns = old.sql("SELECT DISTINCT end_user FROM calls WHERE end_user <> '' ORDER BY 1")
    assert columns == old.sql("SELECT pseudonym FROM people ORDER BY 1")
    assert old.verify().problems == []


async def test_a_known_persons_call_takes_no_more_statements_than_nobodys(sqlite_site, monkeypatch):
    def counting(method):
        return lambda db, sql, *values: (statements.append(sql), method(db, sql, *values))[1]

    async def count(**fields):
        """Within one write, so that the store's background work is not counted."""
        work = store.ledger._insertion(*asking(request_id="r", **fields), None, True)

        def counted(db):
            with monkeypatch.context() as patch:
                for name in ("run", "all"):
                    patch.setattr(db, name, partial(counting(getattr(Connection, name)), db))
                work(db)

        statements.clear()
        await store.database.write(counted)
        return len(statements)

    statements = []
    async with sqlite_site.open() as store:
        nobody, first = await count(), await count(end_user="Ana")
        assert first > nobody == await count(end_user="ANA", caller="other")
