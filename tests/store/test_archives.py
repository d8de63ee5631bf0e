"""Archiving old entries: what moves, what stays, and that both parts verify."""

import time

import pytest

from tests.store import formats
from tests.store.archiving import alone, archive, reading, together
from tests.store.calls import asking, ended, exported, pending, run
from tests.store.test_audit import listed
from tests.store.test_hosts import old, old_postgres, old_sqlite, reach  # noqa: F401
from toolcell.v1 import audit_pb2, call_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import history
from toolcell_runtime.store.verification.sources import verify_export


def assert_intact(site, *paths):
    reports = [site.verify(), *(alone(site, path) for path in paths), together(site, *paths)]
    assert [report.problems for report in reports] == [[]] * len(reports)
    assert (reports[-1].archives, reports[-1].follows) == (len(paths), None)
    [(written,)] = site.sql("SELECT sum(sequence) FROM instances")
    assert reports[-1].entries == written
    return reports[-1]


async def test_archive_and_verify_both_parts(site, tmp_path):
    async with site.open() as dead:
        oldest = await run(dead, request_id="once", end_user="Maria")
    async with site.open() as store:
        await reach(store, "api.example.com")
        before = time.time_ns()
        newer = await run(store)
        first = await archive(store, tmp_path / "1.jsonl", before)
        assert await listed(store) == [newer.call_id]
        assert await store.ledger.get(oldest.call_id) is None
        assert_intact(site, first)
        assert await archive(store, tmp_path / "none.jsonl", before) is None

        second = await archive(store, tmp_path / "2.jsonl")
        assert await listed(store) == []
        with pytest.raises(RequestError, match="is in archive 1") as refusal:
            await run(store, request_id="once", end_user="MARIA")
        assert refusal.value.reason == "REQUEST_ID_USED"
        await run(store, request_id="once", end_user="bo")
        export = await exported(store, tmp_path / "export", bodies=True)
    report = assert_intact(site, first, second)
    assert (report.uncovered, report.covered, report.sealed_bodies) == ([], report.entries, 6)
    of_export = verify_export(export, site.public_keys, [site.outside])
    assert (of_export.problems, of_export.follows.number, of_export.bodies) == ([], 2, 2)
    assert together(site, first, second, report=of_export).problems == []
    assert together(site, first, report=alone(site, second)).problems == []
    with reading(site, first) as reader:
        answer = reader.record(oldest.call_id)
    assert (answer.record.intent, answer.call.result_json) == (oldest, '{"value":42}')


async def test_what_is_still_live_stays_and_goes_on_working(site, tmp_path):
    async with site.open() as first:
        await first.ledger.record_versions([formats.VERSION], [formats.FILE])
        for name, role in [("kept", "old"), ("kept", "new"), ("revoked", "agent")]:
            await first.state.put("tokens", name, {"role": role}, actor="root")
        await first.state.delete("tokens", "revoked", actor="root")
        for settings in ({"rules": 1}, {"rules": 2}, {"rules": 2}):
            await first.ledger.record_event("configuration.loaded", "", {"settings": settings})
        waiting = await pending(first, tool_version="v1", request_id="waits")
    async with site.open() as store:
        running, body = asking()
        await store.ledger.begin(running, body)
        paths = [await archive(store, tmp_path / "1.jsonl")]
        assert_intact(site, *paths)
        assert await store.state.all() == {"tokens": {"kept": {"role": "new"}}}
        assert (await store.ledger.tool_version("v1")).sources
        loaded = list(history.settings_since(store.database.driver, 0))
        assert loaded == [{"rules": 2}, {"rules": 1}]
        # Two keys, a version and its file, a token, two configurations, and the two calls.
        assert site.sql("SELECT count(*) FROM kept_entries") == [(10,)]

        assert (await store.ledger.find_request("ada", "", "waits")).body
        assert await store.ledger.decide(waiting.call_id, formats.APPROVAL, None)
        for intent in (waiting, running):
            assert await store.ledger.finish(ended(intent, stdout=b"done"))
        assert_intact(site, *paths)
        paths.append(await archive(store, tmp_path / "2.jsonl"))
        assert await listed(store) == []
    assert_intact(site, *paths)
    for given in (paths[1:], paths, paths[::-1]):
        with reading(site, *given) as reader:
            answer = reader.record(waiting.call_id)
            found = reader.list_records(audit_pb2.RecordFilter(), 5)
        assert (answer.record.approval.approver, answer.call.stdout) == ("grace", b"done")
        assert answer.request.request.arguments_json and answer.tool_version.sources
        assert [each.outcome.outcome for each in found] == [call_pb2.OUTCOME_OK] * 2


async def test_the_calls_that_a_waiting_call_depends_on_stay(site, store, tmp_path):
    script = await pending(store, tool="run_script")
    inner = await run(store, parent_call_id=script.call_id, trace_id=script.trace_id)
    failed = await run(store, call_pb2.OUTCOME_TIMEOUT)
    fallback = await pending(store, fallback_for=failed.call_id)
    await run(store, trace_id=script.trace_id)
    path = await archive(store, tmp_path / "1.jsonl")
    assert set(await listed(store)) == {each.call_id for each in (script, inner, failed, fallback)}
    assert_intact(site, path)


@pytest.mark.parametrize("late_during_archiving", [False, True])
async def test_a_late_outcome_after_the_cut(site, tmp_path, late_during_archiving):
    async with site.open() as zombie, site.open() as other:
        intent, body = asking()
        await zombie.ledger.begin(intent, body)
        site.sql("UPDATE instances SET live = 0 WHERE id = ?", zombie.instance_id)
        await other.ledger.recover()
        await other.checkpoints.publish()
        before = time.time_ns()

        async def finish():
            call = ended(intent, connections=[{"host": "late.example.com"}])
            assert not await zombie.ledger.finish(call)

        if not late_during_archiving:
            await finish()
        first = await archive(other, tmp_path / "1", before, late_during_archiving and finish)
        assert bool(await other.ledger.get(intent.call_id)) != late_during_archiving
        assert_intact(site, first)
        await zombie.checkpoints.publish()
        assert_intact(site, first, await archive(other, tmp_path / "2"))
    assert site.sql("SELECT * FROM call_hosts") == site.sql("SELECT * FROM calls") == []


async def test_a_deletion_outlasts_an_earlier_change_that_could_not_be_archived(site, tmp_path):
    async with site.open() as unsigned, site.open() as store:
        await unsigned.state.put("tokens", "t", {"role": "agent"}, actor="root")
        await store.state.delete("tokens", "t", actor="root")
        assert_intact(site, await archive(store, tmp_path / "1.jsonl"))
        assert await store.state.all() == {}


async def test_a_store_of_an_older_format_is_archived(old, tmp_path):  # noqa: F811
    async with old.open() as store:
        calls = await listed(store)
        path = await archive(store, tmp_path / "1.jsonl")
        calls = set(calls) - set(await listed(store))
    assert_intact(old, path)
    with reading(old, path) as reader:
        found = reader.list_records(audit_pb2.RecordFilter(), 100)
        reached = reader.list_records(audit_pb2.RecordFilter(host="Refused.example.com"), 100)
    assert calls and calls <= {each.intent.call_id for each in found}
    assert [each.intent.call_id for each in reached] == ["03"]
