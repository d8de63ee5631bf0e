"""Edits to a store that leave every remaining entry whole. No outside checkpoint is given."""

import asyncio
import gzip
import shutil
import time

import pytest

from tests.store import formats
from tests.store.calls import Site, exported, first_problem, pending, run
from tests.store.test_restores import served
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.store.database.chain import entry_id
from toolcell_runtime.store.verification.sources import verify_export

APPROVED = record_pb2.Approval(approved=True)


def verified(site):
    return site.verify(outside=False, home=site.home)


async def serve(site, times):
    chains = []
    for _ in range(times):
        async with served(site) as store:
            await run(store)
            chains.append(store.instance_id)
    return chains


def delete_chain(site, chain):
    [(number,)] = site.sql("SELECT number FROM instances WHERE id = ?", chain)
    span = entry_id(number, 0), entry_id(number + 1, 0)
    for table, column in [("entries", "id"), ("bodies", "entry"), ("calls", "entry")]:
        site.sql(f"DELETE FROM {table} WHERE {column} BETWEEN ? AND ?", *span)
    site.sql("DELETE FROM instances WHERE id = ?", chain)


@pytest.mark.parametrize("which", [0, 1, 2], ids=["first", "middle", "newest"])
async def test_a_deleted_chain_is_named_in_the_store_and_fails_a_later_export(which, site):
    chains = await serve(site, 3)
    assert verified(site).problems == []
    delete_chain(site, chains[which])
    report = verified(site)
    assert first_problem(report) == (chains[which], 1)
    assert "whole chain is missing" in report.problems[0].reason
    async with served(site) as store:
        path = await exported(store, site.home / "export.jsonl")
    for report in (verified(site), verify_export(path, site.public_keys)):
        if which < 2:
            assert first_problem(report) == (chains[which], 1)
        else:
            assert "had lost entries" in report.problems[0].reason
            assert f'\\"lost\\": {{\\"{chains[2]}' in path.read_text()


async def test_runtimes_that_write_nothing_do_not_hide_the_newest_chain(site):
    _, newest = await serve(site, 2)
    for _ in range(3):
        async with served(site):
            pass
    assert verified(site).problems == []
    assert len(list(site.home.glob("bookmarks/*/*"))) == 2
    delete_chain(site, newest)
    assert first_problem(verified(site)) == (newest, 1)


async def test_it_says_when_a_chain_was_signed_by_another_than_its_writer(sqlite_site):
    await serve(sqlite_site, 2)
    assert "another instance" not in str(verified(sqlite_site).not_checked)
    sqlite_site.sql("UPDATE instances SET checkpoint = '', checkpointed = 0 WHERE number = 1")
    await serve(sqlite_site, 1)
    report = verified(sqlite_site)
    assert report.problems == [] and "another instance" in str(report.not_checked)


async def test_without_the_state_folder_it_says_that_the_newest_chain_is_not_checked(sqlite_site):
    await serve(sqlite_site, 1)
    assert "newest" in str(sqlite_site.verify(outside=False).not_checked)
    assert "newest" not in str(verified(sqlite_site).not_checked)


async def test_a_replica_vouches_for_one_that_started_after_it(site):
    async with site.open() as older:
        [younger] = await serve(site, 1)
        await run(older)
        await older.checkpoints.publish()
        await run(older)
    assert site.verify(outside=False).problems == []
    delete_chain(site, younger)
    assert first_problem(site.verify(outside=False)) == (younger, 1)


EDITS = {
    "UPDATE state SET value = replace(value, 'svc', 'agent')": "token good in the table state",
    "UPDATE state SET value = 'x' WHERE name = 'good'": "token good in the table state",
    "UPDATE state SET name = 'revoked' WHERE name = 'good'": "token revoked is in the table",
    "INSERT INTO state VALUES ('token', 'mine', '{}')": "token mine is in the table",
    "DELETE FROM state WHERE name = 'eve'": "disabled_caller eve is missing",
    "DELETE FROM used_keys WHERE purpose = 'body'": "used_keys",
    "UPDATE calls SET request_hash = NULL WHERE tool = 'paid'": "table of calls",
    "UPDATE calls SET request_hash = NULL WHERE tool = 'waiting'": "table of calls",
    "UPDATE calls SET filed = 2 WHERE tool = 'paid'": "table of calls",
    "UPDATE calls SET filed = 1 WHERE tool = 'waiting'": "table of calls",
    "UPDATE calls SET instance = 9 WHERE tool = 'paid'": "table of calls",
    "UPDATE calls SET approval_entry = entry WHERE tool = 'paid'": "calls.approval_entry",
    "UPDATE calls SET outcome = 7, outcome_entry = entry + 1 WHERE tool = 'approved'": "of calls",
    "UPDATE calls SET outcome = 1, outcome_entry = entry + 1 WHERE tool = 'approved'": "outcome_",
    "INSERT INTO calls (entry, call_id, time, caller, end_user, tool, trace_id, conversation_id,"
    " instance, outcome, filed) VALUES (1, 'ff', 1, '', '', '', '', '', 1, 1, 1)": "calls has rows",
    "INSERT INTO tool_versions VALUES ('v9', 1)": "tool_versions has rows",
    "INSERT INTO contract_files VALUES ('d9', 1)": "contract_files has rows",
    "INSERT INTO entries SELECT -1, event_time, hash, data FROM entries LIMIT 1": "entries has",
    "INSERT INTO bodies SELECT 1, time, data FROM bodies LIMIT 1": "bodies has rows",
    "UPDATE entries SET event_time = 1 WHERE event_time IS NOT NULL": "list of events",
    "UPDATE bodies SET time = 1": "body's time",
    "UPDATE instances SET sequence = sequence - 1": "table instances",
    "UPDATE instances SET checkpointed = 1000": "table instances",
    "UPDATE instances SET head = (SELECT hash FROM entries ORDER BY id LIMIT 1)": "table instances",
    "UPDATE store SET id = 'ab'": "is a checkpoint of the store",
}


async def test_an_edit_to_any_table_is_found(site):
    async with site.open() as store:
        for token in ("good", "revoked"):
            await store.state.put("token", token, {"caller": "svc"}, actor="root")
        await run(store, tool="paid", request_id="1", end_user="Ada")
        await run(store, call_pb2.OUTCOME_DENIED)
        await pending(store, tool="waiting", request_id="2")
        approved = await pending(store, tool="approved")
    async with site.open() as store:
        await store.state.delete("token", "revoked", actor="root")
        await store.state.put("disabled_caller", "eve", {}, actor="root")
        await store.ledger.decide(approved.call_id, APPROVED, None)
        # As in a crash, so that the approved call stays running.
        await store.database.writer.close()
    for edit, expected in EDITS.items():
        assert verified(site).problems == []
        words = edit.split()
        table = words[1] if words[0] == "UPDATE" else words[2]
        site.sql(f"CREATE TABLE kept AS SELECT * FROM {table}")
        site.sql(edit)
        assert expected in first_reason(verified(site)), edit
        for undo in (f"DELETE FROM {table}", f"INSERT INTO {table} SELECT * FROM kept"):
            site.sql(undo)
        site.sql("DROP TABLE kept")


def first_reason(report):
    return report.problems[0].reason if report.problems else "it verified"


async def test_replicas_whose_clocks_differ_raise_no_alarm(site, monkeypatch):
    async with site.open() as first, site.open() as second:
        await second.state.put("disabled_tool", "pay", {}, actor="root")
        now = time.time_ns()
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda: now - 30 * 10**9)
            await first.state.delete("disabled_tool", "pay", actor="root")
    assert verified(site).problems == []


async def test_a_store_verifies_while_it_is_written(site):
    async def work(store):
        while not done.is_set():
            await store.ledger.decide((await pending(store)).call_id, APPROVED, None)
            await store.state.put("token", "t", {"at": time.time()}, actor="")
            await store.checkpoints.publish()

    done = asyncio.Event()
    async with site.open() as first, site.open() as second:
        workers = asyncio.gather(work(first), work(second))
        reports = [await asyncio.to_thread(verified, site) for _ in range(9)]
        await run(first)  # However slow the workers are, the last report has more entries.
        reports.append(await asyncio.to_thread(verified, site))
        done.set()
        await workers
    assert [report.problems for report in reports] == [[]] * 10
    assert reports[-1].entries > reports[0].entries


async def test_the_first_chain_after_an_upgrade_vouches_for_all_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("toolcell_runtime.store.database.chain._RECORDED_HEADS", 1)
    home = shutil.copytree(formats.FOLDER / "0001", tmp_path / "home")
    (home / "toolcell.db").write_bytes(gzip.decompress((home / "toolcell.db.gz").read_bytes()))
    site = Site(home, f"sqlite:///{home}/toolcell.db")
    before = site.verify(outside=False)
    assert before.problems == [] and "do not vouch" in str(before.not_checked)
    async with site.open() as store:
        await run(store)
    after = site.verify(outside=False)
    assert after.problems == [] and "do not vouch" not in str(after.not_checked)
    [(oldest,)] = site.sql("SELECT id FROM instances WHERE number = 1")
    delete_chain(site, oldest)
    report = site.verify(outside=False)
    assert first_problem(report) == (oldest, 1) and store.instance_id in report.problems[0].reason
    assert "only 2 of the 3 chains" in report.problems[-1].reason
