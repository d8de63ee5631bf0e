"""Archiving old entries: what moves, what stays, and that both parts verify."""

import asyncio
import gzip
import random
import shutil
import time
from collections import defaultdict

import pytest

from tests.store import archived_store, formats, independent_verifier, remains
from tests.store.archiving import alone, archive, reading, together
from tests.store.calls import ODD, Site, asking, ended, exported, pending, run
from tests.store.test_audit import listed, shown
from tests.store.test_blobs import call_with, listed_chunks
from tests.store.test_erasure import fill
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
    files = [each.read_text() for each in (first, second, export)]
    trusted = site.outside.read_text(), (site.home / "keys/public.pem").read_text()
    assert independent_verifier.verify_together(files, *trusted) == report.entries
    with pytest.raises(AssertionError):
        independent_verifier.verify_together(files[::2], *trusted)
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


async def test_an_erased_persons_calls_cannot_be_read_from_an_archive(site, store, tmp_path):
    for name in ("Zelda", "Yorick"):
        await fill(store, name)
    path = await archive(store, tmp_path / "1.jsonl")
    assert not remains.says("Zelda", path.read_bytes())

    def read(name):
        with reading(site, path) as reader:
            found = reader.list_records(audit_pb2.RecordFilter(end_user=name), 5)
            first = reader.record(found[-1].intent.call_id)
            return len(found), first, [data for _, data in reader.files(sent=True)]

    count, theirs, files = read("ZELDA")
    assert (count, theirs.call.stdout, files) == (3, b"Zelda", [b"Zelda" * 9])
    twins = read("Yorick")
    pseudonym = (await store.eraser.erase("Zelda", "root")).data.pseudonym
    count, theirs, files = read(pseudonym)
    assert (count, theirs.erased, files, "Zelda" in str(theirs)) == (3, True, [], False)
    assert read("Yorick") == twins
    with pytest.raises(RequestError, match="is in archive 1"):
        await run(store, end_user="Zelda", request_id="Zelda-1")
    assert_intact(site, path, await archive(store, tmp_path / "2.jsonl"))


async def test_files_move_to_the_archive_and_sensitive_values_stay_hidden(site, store, tmp_path):
    contents = {"empty": b"", "large": random.Random(1).randbytes(1_500_000), "a/small": b"x"}
    with_files = await call_with(store, contents)
    secret = await call_with(store, {"key": b"4242"}, sensitive=["/expression"])
    path = await archive(store, tmp_path / "1.jsonl")
    await store.apply_retention()
    assert listed_chunks(site) == [] and assert_intact(site, path)
    with reading(site, path) as reader:
        reader.record(with_files)
        found = defaultdict(bytes)
        for file, data in reader.files(sent=True):
            found[file.path] += data
        assert found == contents
        assert "6*7" not in str(reader.record(secret))
        with pytest.raises(RequestError, match="withheld"):
            next(reader.files(sent=True))


async def test_body_days_erases_the_bodies_in_archives_too(site, tmp_path):
    def erased():
        with reading(site, path) as reader:
            return reader.record(intent.call_id).erased

    async with site.open(body_days=1) as store:
        intent = await run(store)
        path = await archive(store, tmp_path / "1.jsonl")
        await store.apply_retention()
    assert not erased()
    async with site.open(body_days=1e-9) as store:
        await store.apply_retention()
    assert erased() and assert_intact(site, path)


async def test_entries_are_archived_by_age_once_they_are_a_day_overdue(sqlite_site, monkeypatch):
    folder, now = sqlite_site.home / "archives", time.time_ns
    async with sqlite_site.open(archive_days=30, archive_folder=folder) as store:

        async def after(days):
            monkeypatch.setattr(time, "time_ns", lambda: now() + int(days * 86_400e9))
            await store.checkpoints.publish()
            await store.apply_retention()
            return len(await listed(store))

        await store.apply_retention()
        await run(store)
        assert await after(2) == 1
        await run(store)
        assert (await after(30.9), await after(31.1), await after(32.9)) == (2, 1, 1)
    assert assert_intact(sqlite_site, *folder.iterdir()).archives == 1


async def test_a_busy_store_stops_growing_but_for_its_request_ids(site, tmp_path):
    calls, sizes = 200, []
    if site.url.startswith("sqlite"):
        tables = "SELECT name FROM sqlite_master WHERE type = 'table'"
    else:
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    settings = {"archive_days": 1e-9, "archive_folder": tmp_path / "archives"}
    async with site.open(**settings) as store:
        for round_ in range(4):

            async def call(number, round_=round_):
                intent, body = asking(
                    request_id=f"{round_} {number}", end_user=f"user {number % 5}"
                )
                await store.ledger.begin(intent, body)
                facts = {"connections": [{"host": "example.com"}], "usage": {"wall_seconds": 1}}
                await store.ledger.finish(ended(intent, **facts))

            await asyncio.gather(*map(call, range(calls)))
            await call_with(store, {"file": b"%d" % round_})
            await store.state.put("tokens", str(round_), {}, actor="")
            await store.state.delete("tokens", str(round_), actor="")
            await store.checkpoints.publish()
            await store.tidy()
            await store.apply_retention()
            await store.blobs.delete_unused()
            sizes.append(
                {t: site.sql(f"SELECT count(*) FROM {t}")[0][0] for (t,) in site.sql(tables)}
            )
    # Totals are kept by period, and this test may run into the next one.
    grown = {name: rows - sizes[1][name] for name, rows in sizes[3].items() if "totals" not in name}
    grown.pop("usage", None)
    assert {name: rows for name, rows in grown.items() if rows} == {
        "spent_requests": 2 * calls,
        "archives": 2,
    }
    assert_intact(site, *settings["archive_folder"].iterdir())


def unpacked(folder, tmp_path):
    home = shutil.copytree(folder, tmp_path / "home")
    (home / "toolcell.db").write_bytes(gzip.decompress((home / "toolcell.db.gz").read_bytes()))
    return Site(home, f"sqlite:///{home}/toolcell.db")


async def test_the_entries_of_the_first_release_are_archived_and_read_back(tmp_path):
    site = unpacked(formats.FOLDER / "0001", tmp_path)
    async with site.open() as store:
        in_store = await shown(store, formats.PAID)
        path = await archive(store, tmp_path / "1.jsonl")
        assert await listed(store) == [formats.WAITING.call_id]
        with pytest.raises(RequestError, match="is in archive 1"):
            await run(store, end_user=ODD, request_id="first")
        with reading(site, path) as reader:
            assert reader.record(formats.PAID.call_id) == in_store
        await store.eraser.erase(ODD, "root")
    with reading(site, path) as reader:
        assert reader.record(formats.PAID.call_id).erased
    assert_intact(site, path)


async def test_archives_of_format_3_verify_and_are_read_and_followed(tmp_path):
    site = unpacked(archived_store.FOLDER, tmp_path)
    paths = [site.home / f"{number}.jsonl" for number in (1, 2, 3)]
    async with site.open() as store:
        with pytest.raises(RequestError, match="is in archive 1"):
            await run(store, end_user="Maria", request_id="once")
        assert await listed(store) == ["0b"]
        await archive(store, paths[2])
    assert_intact(site, *paths)
    with reading(site, *paths) as reader:
        assert reader.record("0a").record.intent.end_user == "Maria"
        reader.record(reader.list_records(audit_pb2.RecordFilter(), 1)[0].intent.call_id)
        assert {f.path: data for f, data in reader.files(sent=True)} == archived_store.FILES
