"""Archives under crashes, competing replicas, restores and tampering."""

import asyncio
import os
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.store import formats
from tests.store.archiving import alone, archive, reading, reasons, together
from tests.store.calls import exported, pending, run
from tests.store.test_archives import assert_intact
from tests.store.test_audit import listed
from tests.store.test_closed_chains import append
from tests.store.test_restores import audit_backup, events, pg_dump, served, site_for
from toolcell.v1 import record_pb2
from toolcell.v1.audit_pb2 import RecordFilter
from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.store.audit import archived
from toolcell_runtime.store.database.chain import entry_id, link


class Crash(Exception):
    pass


@pytest.fixture
async def three(sqlite_site, tmp_path):
    """Three archives, of a store that has a token, a waiting call and a newer call."""
    async with sqlite_site.open() as store:
        await store.state.put("tokens", "t", {"role": "agent"}, actor="root")
        await pending(store)
        paths = []
        for number in "123":
            await run(store, request_id=number)
            paths.append(await archive(store, tmp_path / f"{number}.jsonl"))
        await run(store)
    assert_intact(sqlite_site, *paths)
    return paths


async def test_a_crash_at_any_write_loses_nothing(site, tmp_path, monkeypatch):
    """Each round lets one more write through than the last, until an archive is made whole."""
    paths, calls, states = [], [], set()
    for allowed in range(100):
        path = tmp_path / f"{allowed}.jsonl"
        async with site.open() as store:
            await store.archiver.apply_retention()
            calls.append(await run(store, request_id=str(allowed)))
            await store.tidy()
            write, left = store.database.write, iter(range(allowed))

            def failing(work, write=write, left=left):
                if asyncio.current_task().get_name() == "archiving" and next(left, None) is None:
                    raise Crash
                return write(work)

            with monkeypatch.context() as patch:
                patch.setattr(store.database, "write", failing)
                task = asyncio.create_task(archive(store, path), name="archiving")
                [crash] = await asyncio.gather(task, return_exceptions=True)
            state = await store.database.read(archived.read)
            paths += [path] * (state.number > len(paths))
            states.add((path in paths, state.finished))
            report = together(site, *paths)
            assert report.problems == [] and not (state.finished and report.undeleted_rows)
            with pytest.raises(Exception, match="request_id"):
                await run(store, request_id=str(allowed))
        if not isinstance(crash, Crash):
            break
    assert crash == path and states == {(False, True), (True, False), (True, True)}
    assert_intact(site, *paths)
    with reading(site, *paths) as reader:
        assert all(reader.record(each.call_id).call.result_json for each in calls)


async def test_nothing_is_deleted_unless_the_caller_says_that_it_has_the_file(
    site, store, tmp_path
):
    async def hang_up():
        raise Crash

    intent = await run(store)
    with pytest.raises(Crash):
        await archive(store, unused := tmp_path / "unused.jsonl", when_written=hang_up)
    assert await listed(store) == [intent.call_id]
    assert "archive 1, which the ledger does not record" in reasons(together(site, unused))
    await run(store)
    real = await archive(store, tmp_path / "1.jsonl")
    assert "archive 1 is missing" in reasons(together(site, unused))
    assert assert_intact(site, real) and together(site, unused, real).ignored_archives == [
        str(unused)
    ]


async def test_of_two_replicas_that_archive_at_once_only_one_takes_effect(site, tmp_path):
    async with site.open() as first, site.open() as second:
        await run(first, request_id="a")
        await run(second, request_id="b")

        async def overtake():
            await archive(second, tmp_path / "winner.jsonl")

        with pytest.raises(RequestError, match="Archive 1 was written meanwhile"):
            await archive(first, tmp_path / "loser.jsonl", when_written=overtake)
    assert assert_intact(site, tmp_path / "winner.jsonl").sealed_bodies == 4


async def test_replicas_that_archive_by_age_under_load_leave_one_file_for_each_number(
    site, tmp_path
):
    settings = {"archive_days": 1e-9, "archive_folder": tmp_path / "archives"}
    async with site.open(**settings) as first, site.open(**settings) as second:
        made = []
        for round_ in range(4):
            for each in (first, second):
                await each.checkpoints.publish()
            calls = [
                run(s, request_id=f"{round_} {s.instance_id} {n}")
                for s in (first, second)
                for n in range(20)
            ]
            made += (
                await asyncio.gather(first.apply_retention(), second.apply_retention(), *calls)
            )[2:]
        left = [row[0] for row in site.sql("SELECT call_id FROM calls")]
    async with site.open() as later:
        await later.archiver.apply_retention()
    paths = sorted(settings["archive_folder"].iterdir())
    assert len(paths) > 1 and not assert_intact(site, *paths).ignored_archives
    with reading(site, *paths) as reader:
        found = {each.intent.call_id for each in reader.list_records(RecordFilter(), 1000)}
    assert found | set(left) == {each.call_id for each in made}


async def test_an_export_that_an_archive_overtakes_fails_and_is_not_signed(store, tmp_path):
    await run(store)
    export = store.audit.export(RecordFilter(), False)
    await anext(export)
    await archive(store, tmp_path / "1.jsonl")
    with pytest.raises(RequestError, match="Try again"):
        [part async for part in export]


def test_a_missing_archive_is_found(sqlite_site, three):
    for missing in three:
        report = together(sqlite_site, *(each for each in three if each != missing))
        assert reasons(report) == f"archive {missing.stem} is missing"
    assert together(sqlite_site, *three[1:], first=2).problems == []
    assert together(sqlite_site, *three[::-1]).problems == []


def test_any_edit_of_an_archive_is_found(sqlite_site, three, tmp_path):
    original, edited = three[1].read_bytes().splitlines(keepends=True), tmp_path / "edited"
    places = st.integers(0, len(original) - 1)

    @given(places, places, st.sampled_from(["drop", "repeat", "flip", "cut"]), st.integers(0, 9999))
    def check(one, other, how, at):
        changed = list(original)
        if how == "flip":
            line = bytearray(changed[one])
            line[at % (len(line) - 1)] ^= 1
            changed[one] = bytes(line)
        elif how == "repeat":
            changed.insert(other, changed[one])
        else:
            del changed[one : one + 1 if how == "drop" else None]
        edited.write_bytes(b"".join(changed))
        try:
            assert alone(sqlite_site, edited).problems
        except SetupError as error:
            assert "is not a ledger export" in str(error) or "Upgrade" in str(error)
        with pytest.raises(SetupError), reading(sqlite_site, edited) as reader:
            reader.list_records(RecordFilter(), 5)

    check()
    edited.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(line.strip() for line in original))
    assert together(sqlite_site, three[0], edited, three[2]).problems == []


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (["DELETE FROM archives WHERE number = 3"], "did not leave the chains"),
        (["DELETE FROM archives"], "missing or out of order"),
        (["UPDATE archives SET summary = 'x'"], "archive 3 has been changed"),
        (
            ["UPDATE archives SET summary = replace(summary, '\"time\":', '\"time\":1')"],
            "signature",
        ),
        (["UPDATE archives SET finished = 0"], "does not agree with the events"),
        (["UPDATE archived_chains SET hash = 7"], "has been changed"),
        (["DELETE FROM spent_requests WHERE archive = 1"], "request ids of archived calls"),
        (
            [
                "DELETE FROM spent_requests",
                "UPDATE archives SET request_ids = 0, request_ids_sum = '0'",
            ],
            "does not agree with the events",
        ),
        (
            ["DELETE FROM state", "DELETE FROM entries WHERE id % 256 = 3"],
            "did not leave the chains",
        ),
        (["UPDATE state SET value = '{}'"], "not what its events say"),
        (["DELETE FROM calls WHERE outcome_entry % 256 = 5"], "missing from the table of calls"),
        (
            ["INSERT INTO entries SELECT id + 1, NULL, hash, data FROM entries WHERE id % 256 = 5"],
            "no entry accounts",
        ),
    ],
)
def test_a_change_to_what_remains_is_found(sqlite_site, three, edits, expected):
    for edit in edits:
        assert sqlite_site.sql(edit)
    assert expected in reasons(sqlite_site.verify(outside=False))


async def test_entries_that_are_dropped_behind_a_moved_cut_are_found(sqlite_site, three, tmp_path):
    site = sqlite_site
    [(cut,)] = site.sql("SELECT sequence FROM archived_chains")
    for table, column in [("entries", "id"), ("bodies", "entry"), ("calls", "entry")]:
        site.sql(f"DELETE FROM {table} WHERE {column} > ?", entry_id(1, cut + 2))
    site.sql("UPDATE archived_chains SET (sequence, hash) = (SELECT sequence, head FROM instances)")
    assert "did not leave the chains" in reasons(site.verify())
    async with site.open() as store:
        assert "did not leave the chains" in reasons(
            alone(site, await exported(store, tmp_path / "e"))
        )
        with pytest.raises(RequestError, match="archive 3 left in the store has been changed"):
            await archive(store, tmp_path / "4.jsonl")


async def test_a_closed_chain_that_is_wholly_archived_still_takes_no_entry(sqlite_site, three):
    async with sqlite_site.open() as store:
        await archive(store, sqlite_site.home / "4.jsonl")
    append(sqlite_site)
    assert "had closed it" in reasons(sqlite_site.verify(outside=False))


@pytest.mark.parametrize("fresh_hashes", [False, True])
async def test_a_changed_entry_is_never_signed_into_an_archive(site, tmp_path, fresh_hashes):
    async with site.open() as first:
        await run(first)
        await run(first)
    previous = bytes(32)
    for id_, data in site.sql("SELECT id, data FROM entries ORDER BY id"):
        if (entry := record_pb2.Entry.FromString(data)).sequence == 3:
            entry.intent.caller = "eve"
            site.sql(
                "UPDATE entries SET data = ? WHERE id = ?", data := entry.SerializeToString(), id_
            )
        if fresh_hashes:
            previous = link(previous, sha256(data).digest())
            site.sql("UPDATE entries SET hash = ? WHERE id = ?", previous, id_)
        if entry.sequence == 5:
            before = entry.time_unix_nano
    async with site.open() as store:
        with pytest.raises(RequestError, match="Nothing was archived, since the chain"):
            await archive(store, tmp_path / "1.jsonl", before)
        assert len(await listed(store)) == 2 and not (tmp_path / "1.jsonl").exists()


async def test_archiving_is_not_taken_for_a_restore(site, tmp_path):
    async with served(site) as earlier:
        await run(earlier)
    async with served(site) as idle, served(site) as store:
        await run(idle)
        await idle.restores._check(None)
        await run(idle)
        await idle.checkpoints.publish()
        await archive(store, tmp_path / "1.jsonl")
        await store.restores._check(None)
    async with served(site) as later:
        assert not later.restores.holding
    assert events(site, "store.restored") == [] and site.verify(home=site.home).problems == []


@pytest.mark.parametrize("way", [audit_backup, pg_dump])
async def test_a_backup_of_an_archived_store_is_restored_with_its_request_ids(
    way, request, tmp_path_factory
):
    site, folder = site_for(way, request), tmp_path_factory.mktemp("kept")
    async with served(site) as store:
        await store.ledger.record_versions([formats.VERSION], [formats.FILE])
        await run(store, request_id="before")
        first = await archive(store, folder / "1.jsonl")
    restore = way(site, folder / "backup")
    async with served(site) as store:
        await run(store, request_id="after")
        lost = await archive(store, folder / "2.jsonl")
    restore()
    async with served(site) as store:
        with pytest.raises(RequestError, match="confirm-restore"):
            await archive(store, folder / "refused.jsonl")
        await store.restores.confirm("root", {})
        for request_id in ("before", "after"):
            with pytest.raises(Exception, match="request_id"):
                await run(store, request_id=request_id)
        second = await archive(store, folder / "2-again.jsonl")
    site.outside.write_text("")  # Its checkpoints are of the entries that the restore lost.
    report = together(site, first, lost, second)
    assert (report.problems, report.ignored_archives) == ([], [str(lost)])
    assert len(report.restores) == 1 and alone(site, lost).problems == []


@pytest.mark.usefixtures("background_retention")
async def test_a_folder_that_cannot_be_written_keeps_everything_and_says_so(sqlite_site, tmp_path):
    async with sqlite_site.open() as first:
        intent = await run(first)
    (folder := tmp_path / "archives").touch()
    async with sqlite_site.open(archive_days=1e-9, archive_folder=folder) as store:
        async with asyncio.timeout(60):
            while not store.retention_problem:
                await asyncio.sleep(0.01)
        assert str(folder) in store.retention_problem and await listed(store) == [intent.call_id]
        folder.unlink()
        folder.mkdir()
        (stale := folder / ".toolcell-draft-x").touch()
        os.utime(stale, (0, 0))
        await store.apply_retention()
        assert await listed(store) == []
    assert_intact(sqlite_site, *folder.iterdir())
