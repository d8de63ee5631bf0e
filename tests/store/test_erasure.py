"""Erasing a person from the store: what goes, what stays, and what can go wrong on the way."""

import asyncio
import json
import random
import secrets
import shutil
from contextlib import closing, suppress
from hashlib import sha256

import pytest

from tests.store import independent_verifier, remains, spellings
from tests.store.archiving import archive
from tests.store.calls import Site, asking, ended, exported, pending, run, until
from tests.store.test_audit import listed
from tests.store.test_blobs import files_of
from tests.store.test_conversations import append
from tests.store.test_restores import audit_backup, events, pg_dump, served, site_for
from tests.store.test_spellings import conversations, old, old_postgres, old_sqlite  # noqa: F401
from toolcell.v1 import call_pb2
from toolcell.v1.record_pb2 import Approval
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.paging import LATEST
from toolcell_runtime.store import RequestExists, SpanRow
from toolcell_runtime.store.archives import deletion
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.erasure import compaction, steps
from toolcell_runtime.store.saved_files import ARCHIVE, Saved
from toolcell_runtime.store.verification.sources import verify_export

WAITS = call_pb2.OUTCOME_PENDING_APPROVAL
ISSUER = "https://id.example.com"


async def fill(store, name):
    """Stores every kind of data for this person, with their name in each."""
    caller, text = Caller("ada", name), name.encode()
    files = files_of({f"{name}.txt": text * 9})

    def asked(number, **fields):
        ids = dict.fromkeys(("request_id", "conversation_id", "model_call_id"), f"{name}-{number}")
        return asking({"to": name}, end_user=name, decision={"reason": name}, **ids | fields)

    intent, body = asked(1)
    body.request.files.extend(files.describe(content=False))
    body.blob_id = await store.blobs.put(caller, files)
    await store.ledger.begin(intent, body)
    await store.ledger.finish(ended(intent, stdout=text))

    script, body = asked(2, tool="run_script")
    await store.ledger.settle(script, body, ended(script, WAITS, error=name))
    await store.ledger.decide(script.call_id, Approval(approver="grace", comment=name), None)
    await store.ledger.finish(ended(script, WAITS, attempts=1, stdout=text))
    await store.ledger.decide(script.call_id, Approval(), None, runs=1)
    await store.ledger.finish(ended(script, attempts=2, stdout=text))

    late, body = asked(3)
    await store.ledger.begin(late, body)
    await store.ledger.finish(ended(late, call_pb2.OUTCOME_UNKNOWN))
    assert not await store.ledger.finish(ended(late, stdout=text))

    await append(store, 0, text, name=name, caller=caller)
    span = ("01", "", name, 1, 2, False, "ada", "", b"")
    await store.spans.add([SpanRow("ab" * 16, *span, name), SpanRow(intent.trace_id, *span)])
    for save in (store.saved_files.save_workspace, store.saved_files.add_snapshot):
        blob_id = await store.blobs.put(caller, files_of({ARCHIVE: text}))
        facts = {"blob_id": blob_id, "size": len(text), "sha256": sha256(text).hexdigest()}
        saved = Saved(secrets.token_hex(8), 1, 2**62, "ada", name, **facts)
        await (save(saved) if "workspace" in save.__name__ else save(saved, "ada", {}))
    await store.blobs.put(caller, files_of({"never claimed": text * 3}))


def everything(site):
    return remains.decrypted(site.url, site.home / "keys", [site.home])


def mentions(site, name):
    return remains.says(name, b"\n".join(everything(site).values()))


async def refused(reason, work):
    with pytest.raises(RequestError) as raised:
        await work
    assert raised.value.reason == reason
    return str(raised.value)


async def test_no_stored_byte_tells_of_an_erased_person_and_the_twin_is_whole(site, request):
    # Names that no other test has left in the PostgreSQL server's files.
    name, twin = (f"Zelda{secrets.token_hex(4)}" for _ in range(2))

    def raw():
        folders = [site.home]
        if site.url.startswith("postgres"):
            folders.append(remains.postgres_files(request.getfixturevalue("server"), site.url))
        return remains.raw(*folders)

    async with site.open() as store:
        for each in (name, twin):
            await fill(store, each)
        before = everything(site)
        theirs, twins = (remains.secrets_about(each, before) for each in (name, twin))
        stored = await asyncio.to_thread(raw) if site.url.startswith("postgres") else None
        assert len(theirs) == len(twins) > 15 and (not stored or all(s in stored for s in theirs))
        preview = await store.eraser.preview(name.upper())
        counts = preview.calls, preview.saved_workspaces, preview.snapshots, preview.conversations
        assert counts == (3, 1, 1, 1) and everything(site) == before

        reply = await store.eraser.erase(name.swapcase(), "root")
        assert "Repeat" not in str(reply.leftovers) and "VACUUM (" not in str(reply.leftovers)
        assert await listed(store, end_user=name) == []
        assert len(await listed(store, end_user=reply.data.pseudonym)) == 3
        assert len(await listed(store, end_user=twin)) == 3
        # A copy, since closing a file that SQLite has open would drop this process's locks.
        copy = site.home.parent / f"copy-{name}"
        await (await asyncio.create_subprocess_exec("cp", "-r", site.home, copy)).wait()
        path = await exported(store, site.home / "export.jsonl", bodies=True)

    stored = raw() + remains.raw(copy)
    assert not remains.says(name, stored) and not mentions(site, name)
    assert not [secret for secret in theirs if secret in stored]
    assert remains.secrets_about(twin, everything(site)) == twins
    assert remains.says(twin, stored) and all(secret in stored for secret in twins)
    assert site.verify().problems == verify_export(path, site.public_keys).problems == []
    texts = (each.read_text() for each in (path, site.outside, site.home / "keys/public.pem"))
    assert independent_verifier.verify(*texts) > 20
    assert events(site, "person.erased") == [{"pseudonyms": [preview.pseudonym], "request_ids": 3}]


async def test_who_returns_is_someone_new_whose_old_request_ids_never_run(site):
    async with site.open() as store, site.open() as other:
        first = await run(other, end_user="Ana", request_id="r")
        erased = (await store.eraser.erase("ana", "root")).data.pseudonym
        assert not (await store.eraser.erase("ana", "root")).data.found
        for replica in (store, other):
            await refused("REQUEST_ID_USED", run(replica, end_user="ANA", request_id="r"))
        await run(other, end_user="Bo", request_id="r")
        second = await run(other, end_user="Ana", request_id="s")
        assert await listed(store, end_user="ana") == [second.call_id]
        assert (await store.ledger.get(first.call_id)).intent.end_user == erased
        assert (await store.ledger.get(second.call_id)).intent == second
    assert site.verify().problems == []


async def test_an_open_call_stops_an_erasure_and_nothing_is_lost(site):
    async with site.open() as store, site.open() as other:
        waiting = await pending(other, end_user="Ana")
        await pending(other, end_user="Bo")
        assert waiting.call_id in await refused("OPEN_CALLS", store.eraser.erase("ana", "root"))
        await other.ledger.decide(waiting.call_id, Approval(approved=True), None)
        await refused("OPEN_CALLS", store.eraser.erase("ana", "root"))
        await other.ledger.finish(ended(waiting))
        assert (await store.ledger.get(waiting.call_id)).body and not events(site, "person.erasing")
        assert (await store.eraser.erase("ana", "root")).data.calls == 1


async def test_a_call_that_races_an_erasure_either_stops_it_or_is_refused(site):
    async def begins(replica, name, delay):
        await asyncio.sleep(delay)
        with suppress(RequestError):
            await replica.ledger.begin(*asking(end_user=name))
            return True
        return False

    async def marks(pseudonym):
        await asyncio.sleep(0.002)
        with suppress(RequestError):
            await store.eraser._begin(pseudonym, "root", [])
            return True
        return False

    async with site.open() as store, site.open() as other:
        for number in range(30):
            name = f"user{number}"
            pseudonym = (await other.people.enrol(name)).pseudonym
            both = await asyncio.gather(begins(other, name, number / 5000), marks(pseudonym))
            assert sorted(both) == [False, True]


async def test_a_replica_with_a_stale_cache_stores_nothing_under_the_old_key(site, monkeypatch):
    async with site.open() as store, site.open() as other:
        intent, body = asking(end_user="Ana")
        await other.ledger.begin(intent, body)
        await other.ledger.finish(ended(intent, call_pb2.OUTCOME_UNKNOWN))
        monkeypatch.setattr(other.people, "clear_cache", lambda: None)
        erased = (await store.eraser.erase("ana", "root")).data.pseudonym
        assert other.people.cached("ana").pseudonym == erased
        assert not await other.ledger.finish(ended(intent, stdout=b"late"))
        assert site.sql("SELECT count(*) FROM bodies") == [(0,)]
        again = await run(other, end_user="Ana")
        assert await listed(store, end_user="ana") == [again.call_id]
    assert site.verify().problems == []


@pytest.mark.parametrize("step", ["_delete_bodies", "_erase_other_outcomes", "_delete_files"])
@pytest.mark.usefixtures("background_retention")
async def test_an_interrupted_erasure_refuses_the_person_and_is_finished_at_the_next_start(
    step, sqlite_site, monkeypatch
):
    site, caller = sqlite_site, Caller("ada", "Zelda")
    async with site.open() as store:
        await fill(store, "Zelda")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(store.eraser, "finish_interrupted", lambda: asyncio.sleep(0))
            patch.setattr(steps, step, lambda *_: 1 / 0)
            await store.eraser.erase("zelda", "root")
        await refused("PERSON_BEING_ERASED", run(store, end_user="Zelda"))
        await refused("PERSON_BEING_ERASED", append(store, 0, b"x", name="new", caller=caller))
        await refused("PERSON_BEING_ERASED", store.blobs.put(caller, files_of({"f": b"x"})))
        await run(store, end_user="Bo")
    assert site.verify().problems == [] and mentions(site, "zelda")
    async with site.open() as store:
        await until(lambda: asyncio.to_thread(events, site, "person.erased"))
        assert not mentions(site, "zelda")
        await refused("REQUEST_ID_USED", run(store, end_user="Zelda", request_id="Zelda-1"))
    assert site.verify().problems == []


async def test_many_calls_are_erased_in_pages_and_a_large_store_says_what_is_left(
    site, monkeypatch
):
    monkeypatch.setattr(compaction, "MAX_REWRITTEN_BYTES", 0)
    async with site.open() as store:
        await asyncio.gather(*(run(store, end_user="Ana", request_id=f"{n}") for n in range(230)))
        await run(store, end_user="Bo")
        reply = await store.eraser.erase("ana", "root")
        assert reply.data.calls == 230 and len(await listed(store, end_user="bo")) == 1
        if site.url.startswith("postgres"):
            assert "VACUUM" in reply.leftovers[-1] and "people" not in reply.leftovers[-1]
        else:
            assert not reply.leftovers
    counts = "SELECT (SELECT count(*) FROM bodies), (SELECT count(*) FROM spent_requests)"
    assert site.sql(counts) == [(2, 230)] and site.verify().problems == []


async def test_a_large_sqlite_file_keeps_no_copy_of_a_deleted_row_and_serves_meanwhile(
    sqlite_site, monkeypatch
):
    monkeypatch.setattr(compaction, "MAX_REWRITTEN_BYTES", 0)
    site, chance = sqlite_site, random.Random(1)
    # Rows that arrive out of order make SQLite move others, and leave copies behind.
    rows = [
        (chance.random(), name * chance.randrange(1, 50)) for name in ("Zelda", "Yusuf") * 20000
    ]
    with closing(driver_for(site.url).connect()) as db:
        db.raw.executescript("CREATE TABLE moved (id PRIMARY KEY, text) WITHOUT ROWID; BEGIN")
        db.run_many("INSERT INTO moved VALUES (?, ?)", rows)
        db.run("DELETE FROM moved WHERE text LIKE 'Z%'")
        db.run("COMMIT")
    assert b"Zelda" in remains.raw(site.home)
    async with site.open() as store:
        await run(store, end_user="Zelda")
        erasing, served = asyncio.create_task(store.eraser.erase("zelda", "root")), 0
        while not erasing.done():
            await run(store, end_user="Bo")
            served += 1
        assert not erasing.result().leftovers
    assert b"Zelda" not in remains.raw(site.home)
    assert site.sql("SELECT * FROM moved ORDER BY id") == sorted(rows[1::2])
    assert site.sql("SELECT * FROM pragma_integrity_check") == [("ok",)]
    report = site.verify()
    assert (report.problems, report.bodies) == ([], 2 * served)


async def test_a_sqlite_file_with_other_kinds_of_page_is_left_to_vacuum(sqlite_site, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_REWRITTEN_BYTES", 0)
    with closing(driver_for(sqlite_site.url).connect()) as db:
        db.raw.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
    async with sqlite_site.open() as store:
        [leftover] = (await store.eraser.erase("ana", "root")).leftovers
    assert "auto_vacuum" in leftover and leftover.endswith("VACUUM")


async def test_erasing_calls_that_an_archive_was_deleting_leaves_a_store_that_verifies(
    site, monkeypatch
):
    async with site.open() as store:
        await run(store, end_user="Zelda", request_id="r")
        with monkeypatch.context() as patch, pytest.raises(RequestError):
            patch.setattr(deletion, "_PER_CALL", [("nowhere", "entry")])
            await archive(store, site.home / "archive.jsonl")
        assert site.sql("SELECT archive FROM spent_requests") == [(1,)]
        assert (await store.eraser.erase("zelda", "root")).data.calls == 1
        await store.archiver.apply_retention()
        await refused("REQUEST_ID_USED", run(store, end_user="Zelda", request_id="r"))
    assert site.verify().problems == []


async def test_it_says_when_a_long_read_keeps_deleted_rows(store, site, monkeypatch):
    monkeypatch.setattr(compaction, "_WAIT_SECONDS", 0)
    await run(store, end_user="Ana")
    driver = driver_for(site.url)
    with closing(driver.connect()) as db:
        db.run(driver.snapshot)
        db.all("SELECT * FROM store")
        assert "A long read" in (await store.eraser.erase("ana", "root")).leftovers[-1]
    monkeypatch.undo()
    assert "A long read" not in str((await store.eraser.erase("ana", "root")).leftovers)


async def test_someone_who_signed_in_is_erased_as_caller_approver_and_actor(store, site):
    async def act(name):
        account = Caller(await store.people.sign_in(ISSUER, f"id of {name}", name), name)
        await run(store, caller=account.name, end_user=name, request_id="r")
        waiting = await pending(store, end_user="Cy")
        denial = Approval(approver=account.actor, comment=f"No. {name}", call_id=waiting.call_id)
        await store.ledger.decide(waiting.call_id, denial, ended(waiting, call_pb2.OUTCOME_DENIED))
        await store.state.put("disabled_tool", "t", {"actor": account.actor}, actor=account.actor)
        return account, denial

    (zelda, hers), (yusuf, his) = await act("Zelda"), await act("Yusuf")
    assert (await store.ledger.get(hers.call_id)).approval == hers
    await refused("OWN_ERASURE", store.eraser.erase("zelda", zelda.actor))
    await refused("CALLER_DISABLED", store.eraser.erase("zelda", "root", disabled=[zelda.name]))
    await store.eraser.erase("zelda", yusuf.actor, disabled=[yusuf.name])

    assert not mentions(site, "zelda") and mentions(site, "yusuf")
    erased = Approval(approver=zelda.name, call_id=hers.call_id)
    assert (await store.ledger.get(hers.call_id)).approval == erased
    assert (await store.ledger.get(his.call_id)).approval == his
    actors = {entry.event.actor for _, entry in await store.audit.events((LATEST, LATEST), 99)}
    assert actors == {"", zelda.name, yusuf.actor}
    again = await store.people.sign_in(ISSUER, "id of Zelda", "Zelda")
    assert again != zelda.name
    await refused("REQUEST_ID_USED", run(store, caller=again, end_user="Zelda", request_id="r"))
    assert site.verify(outside=False).problems == []


async def test_an_account_keeps_its_caller_name_when_it_is_renamed(store):
    first = await store.people.sign_in(ISSUER, "1", "Ana Old")
    assert await store.people.sign_in(ISSUER, "1", "Ana New") == first
    assert await store.people.sign_in(ISSUER, "2", "Ana New") != first
    preview = await store.eraser.preview("ana new")
    assert (preview.accounts, preview.other_names) == (2, ["Ana Old"])


@pytest.mark.parametrize("way", [audit_backup, pg_dump])
async def test_a_restore_does_not_bring_a_person_back(way, request, tmp_path_factory):
    site = site_for(way, request)
    async with served(site) as store:
        for name in ("Zelda", "Yusuf"):
            await run(store, end_user=name, request_id="before")
    restore = way(site, tmp_path_factory.mktemp("backups") / "kept")
    async with served(site) as store:
        await run(store, end_user="Zelda", request_id="after")
        account = await store.people.sign_in(ISSUER, "1", "Wen")
        await run(store, caller=account, end_user="Wen", request_id="after")
        await store.eraser.erase("zelda", "root")
    restore()
    assert mentions(site, "zelda")
    async with served(site) as store:
        assert not mentions(site, "zelda") and mentions(site, "yusuf")
        await store.restores.confirm("root", {})
        for request_id in ("before", "after"):
            await refused("REQUEST_ID_USED", run(store, end_user="Zelda", request_id=request_id))
        again = await store.people.sign_in(ISSUER, "1", "Wen")
        await refused(
            "REQUEST_ID_USED", run(store, caller=again, end_user="Wen", request_id="after")
        )
    assert site.verify(outside=False).problems == []


@pytest.mark.parametrize("archived", [False, True])
async def test_a_replica_that_was_stopped_erases_its_journal_when_it_starts(
    archived, sqlite_site, tmp_path
):
    site, other = sqlite_site, Site(tmp_path / "other", sqlite_site.url)
    async with site.open() as store:
        shutil.copytree(site.home / "keys", other.home / "keys")
        async with other.open() as stopped:
            await run(stopped, end_user="Zelda", request_id="r")
            if archived:
                await archive(stopped, tmp_path / "archive.jsonl")
            await run(stopped, end_user="Yusuf", request_id="r")
        await store.eraser.erase("zelda", "root")
    assert mentions(other, "zelda")
    async with other.open():
        assert not mentions(other, "zelda")
    assert len(remains.secrets_about("yusuf", everything(other))) == 2  # His key and his line.


async def test_data_from_before_pseudonyms_goes_but_for_the_entries(old):  # noqa: F811
    async with old.open(body_days=36_500) as store:
        preview = await store.eraser.preview("ana")
        assert (preview.calls, preview.calls_naming_them, preview.conversations) == (4, 4, 3)
        new = await run(store, end_user="Ana")
        await store.eraser.erase("ana", "root")
        assert await listed(store, end_user=preview.pseudonym) == [new.call_id]
        assert await conversations(store, "Ana") == await listed(store, end_user="ana") == []
        for call_id, (end_user, request_id) in spellings.CALLS.items():
            stored = await store.ledger.get(call_id)
            assert stored.intent.end_user == end_user
            assert stored.erased == (end_user.lower() == "ana")
            with pytest.raises(RequestError if stored.erased else RequestExists):
                await run(store, end_user=end_user, request_id=request_id)
        await run(store, end_user="Ana")
        assert (await store.eraser.erase("Never-Called", "root")).data.conversations == 1
        assert await conversations(store, "Never-Called") == []
        assert await conversations(store, spellings.LONG) == ["only"]
    assert old.verify().problems == []


@pytest.mark.parametrize("mark", ["'erased'", "(SELECT pseudonym FROM people WHERE key IS NULL)"])
async def test_verify_finds_an_old_call_that_passes_for_an_erased_persons(old, mark):  # noqa: F811
    async with old.open(body_days=36_500) as store:
        await store.eraser.erase("ana", "root")
    assert old.verify().problems == []
    others = "SELECT min(entry) FROM calls WHERE end_user NOT IN ('', 'erased')"
    assert old.sql(
        f"UPDATE calls SET end_user = {mark}, request_hash = NULL WHERE entry = ({others})"
    )
    assert "marked as erased, with no event: 1" in str(old.verify().problems)


EDITS = {
    "UPDATE people SET key = NULL WHERE erasure IS NULL": "with no event",
    "UPDATE people SET erasure = 1 WHERE erasure IS NULL": "with no event",
    "UPDATE people SET key = lookup WHERE erasure IS NULL": "missing or has been changed",
    "UPDATE people SET lookup = key WHERE erasure IS NULL": "table of calls",
    "DELETE FROM people WHERE erasure IS NULL": "missing or has been changed",
    "DELETE FROM spent_requests": "lacks request ids",
    "DELETE FROM bodies": "no recorded erasure",
    "UPDATE calls SET end_user = (SELECT pseudonym FROM people WHERE key IS NULL)": "of calls",
}


async def test_verify_finds_an_erasure_that_was_not_recorded(sqlite_site):
    site = sqlite_site
    async with site.open() as store:
        for name in ("Ana", "Bo"):
            await run(store, end_user=name, request_id="r")
        await store.eraser.erase("ana", "root")
        path = await exported(store, site.home / "export.jsonl")
    whole = (site.home / "toolcell.db").read_bytes()
    for edit, expected in EDITS.items():
        assert site.verify().problems == []
        site.sql(edit)
        assert expected in str(site.verify().problems), edit
        (site.home / "toolcell.db").write_bytes(whole)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    [his] = [line for line in lines if any(line.get("keys", ()))]
    for change, expected in [({"keys": ["A" * 43 + "="]}, "do not open"), ({"keys": []}, "view")]:
        path.write_text("\n".join(json.dumps(x | change if x is his else x) for x in lines))
        assert expected in verify_export(path, site.public_keys).problems[0].reason
