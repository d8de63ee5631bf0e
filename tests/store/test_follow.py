"""Following the ledger: every entry once, or a clear answer as to why not."""

import asyncio
import random
from contextlib import aclosing

import pytest

from tests.store import test_restores as restores
from tests.store.archiving import archive
from tests.store.calls import Site, asking, ended, run
from toolcell.v1.audit_pb2 import FollowLedgerRequest, Gap
from toolcell.v1.record_pb2 import Entry, HttpRequests
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.server.grpc import audit
from toolcell_runtime.store.audit import follow
from toolcell_runtime.store.database.chain import entry_id


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(follow, "MAX_PAGE", 5)
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.01)


class Reader:
    """Keeps what a SIEM would: the entries, the gaps and the cursor."""

    def __init__(self):
        self.entries, self.gaps, self.cursor = [], [], ""

    async def read(self, store, until=lambda batch: batch.caught_up, **asked):
        request = FollowLedgerRequest(cursor=self.cursor, **asked)
        stream = audit.Audit(store.audit).FollowLedger(request, None)
        async with asyncio.timeout(60), aclosing(stream):
            async for batch in stream:
                self.entries += batch.entries
                self.gaps += batch.gaps
                self.cursor = batch.cursor
                if until(batch):
                    break
        return self

    @property
    def calls(self):
        return [each.entry.intent.call_id for each in self.entries if each.entry.intent.call_id]

    def has_all_once(self, site):
        stored = [bytes(hash_) for (hash_,) in site.sql("SELECT hash FROM entries")]
        return sorted(each.hash for each in self.entries) == sorted(stored)


async def test_every_entry_comes_once_while_replicas_write_start_and_stop(site, monkeypatch):
    monkeypatch.setattr(follow, "HEARTBEAT_SECONDS", 0.02)
    rng, reader = random.Random(20), Reader()

    async def replica(calls):
        async with site.open() as store:
            for _ in range(calls):
                await run(store, end_user="Ana")

    async with site.open() as first, site.open() as second:
        writing = asyncio.gather(replica(30), replica(5), *(run(second) for _ in range(20)))
        while not writing.done():
            await reader.read(rng.choice([first, second]), lambda _: rng.random() < 0.6)
        await writing
        await replica(3)
        await reader.read(first)
        assert reader.has_all_once(site)
    async with site.open() as later:
        await reader.read(later)
        assert reader.has_all_once(site)
    assert len(reader.calls) == 58
    for chain in {each.entry.chain for each in reader.entries}:
        order = [each.entry.sequence for each in reader.entries if each.entry.chain == chain]
        assert order == list(range(1, len(order) + 1))
    assert {each.entry.intent.end_user for each in reader.entries} == {"", "Ana"}


async def test_an_open_stream_gives_new_entries_and_can_skip_the_old(store):
    await run(store)
    reader = await Reader().read(store, from_now=True)
    assert reader.entries == []
    waiting = asyncio.Event()

    def has_a_call(batch):
        if batch.caught_up:
            waiting.set()
        return reader.calls

    following = asyncio.create_task(reader.read(store, has_a_call, from_now=True))
    await waiting.wait()
    new = await run(store)
    assert (await following).calls == [new.call_id]


async def test_a_long_chain_does_not_hold_up_another(sqlite_site):
    async with sqlite_site.open() as first, sqlite_site.open() as second:
        await asyncio.gather(*(run(first) for _ in range(30)))
        other, reader = await run(second), Reader()
        await reader.read(first, lambda _: other.call_id in reader.calls)
    assert len(reader.calls) < 10


async def test_requests_come_only_when_asked_for(store):
    intent, body = asking()
    http = HttpRequests(requests=[{"host": "a.example", "path": "/private"}])
    await store.ledger.begin(intent, body)
    await store.ledger.finish(ended(intent), http=http)
    assert "/private" not in str((await Reader().read(store)).entries)
    assert (await Reader().read(store, http=True)).entries[-1].http == http


@pytest.mark.parametrize(
    "way", [restores.audit_backup, pytest.param(restores.pg_dump, marks=pytest.mark.postgres)]
)
async def test_a_restore_is_reported_though_new_chains_take_the_lost_ones_numbers(
    way, request, tmp_path_factory
):
    site = restores.site_for(way, request)
    async with site.open() as store:
        await run(store)
        restore = way(site, tmp_path_factory.mktemp("backup") / "kept")
        early = await Reader().read(store)
        await run(store)
    async with site.open() as store:
        await run(store)
        reader = await Reader().read(store)
    restore()
    async with site.open() as store:
        new = [(await run(store)).call_id for _ in range(9)]
        assert (await early.read(store)).has_all_once(site)
        with pytest.raises(RequestError, match=r"as in a restore.*--accept-gaps") as refused:
            await reader.read(store)
        assert refused.value.reason == "CURSOR_AHEAD"
        await reader.read(store, accept_gaps=True)
        assert [gap.cause for gap in reader.gaps] == [Gap.CAUSE_RESTORED] * 2
        assert (await reader.read(store)).calls[3:] == new


async def test_entries_that_replace_lost_ones_in_a_live_chain_are_not_missed(site):
    """As after a failover to a standby that was behind."""
    async with site.open() as store:
        await run(store)
        [(number, length, head)] = site.sql("SELECT number, sequence, head FROM instances")
        await run(store)
        reader = await Reader().read(store)
        for table, key in (("entries", "id"), ("bodies", "entry"), ("calls", "entry")):
            site.sql(f"DELETE FROM {table} WHERE {key} > ?", entry_id(number, length))
        site.sql("UPDATE instances SET sequence = ?, head = ?", length, head)
        new = [(await run(store)).call_id for _ in range(3)]
        await reader.read(store, accept_gaps=True)
    assert [(gap.first, gap.last) for gap in reader.gaps] == [(length + 1, length + 2)]
    assert reader.calls[2:] == new


async def test_only_a_cursor_that_an_archive_has_passed_is_told_so(store, tmp_path):
    await run(store)
    behind = await Reader().read(store)
    await run(store)
    current = await Reader().read(store)
    await archive(store, tmp_path / "archive.jsonl")
    new = await run(store)
    assert (await current.read(store)).calls[2:] == [new.call_id]
    assert (await Reader().read(store)).calls == [new.call_id]
    with pytest.raises(RequestError, match="archived before they were read") as refused:
        await behind.read(store)
    assert refused.value.reason == "CURSOR_ARCHIVED"
    last_read = behind.entries[-1].entry.sequence
    assert (await behind.read(store, accept_gaps=True)).calls[1:] == [new.call_id]
    [gap] = behind.gaps
    assert (gap.cause, gap.first, gap.last) == (Gap.CAUSE_ARCHIVED, last_read + 1, last_read + 2)


@pytest.mark.parametrize("edit", ["DELETE FROM entries", "UPDATE entries SET data = x'ff'"])
async def test_a_damaged_entry_is_never_skipped_silently(sqlite_site, edit):
    async with sqlite_site.open() as store:
        reader = await Reader().read(store)
        await run(store)
        kept = await run(store)
        [(first, data), _] = sqlite_site.sql(
            "SELECT id, data FROM calls JOIN entries ON id = entry ORDER BY id"
        )
        sqlite_site.sql(f"{edit} WHERE id = ?", first)
        with pytest.raises(RequestError, match="audit verify"):
            await reader.read(store)
        await reader.read(store, accept_gaps=True)
    sequence = Entry.FromString(data).sequence
    assert [(gap.first, gap.last) for gap in reader.gaps] == [(sequence, sequence)]
    assert reader.calls == [kept.call_id]


async def test_a_cursor_that_is_not_this_stores_is_refused(sqlite_site, tmp_path):
    rng = random.Random(20)
    async with sqlite_site.open() as store:
        await run(store)
        reader = await Reader().read(store)
        good, refused = reader.cursor, 0
        for _ in range(300):
            at = rng.randrange(len(good))
            reader.cursor = good[:at] + rng.choice(["A", "_", "z9", "é", "\0"]) + good[at + 1 :]
            try:
                await reader.read(store)
            except RequestError:
                refused += 1
        assert refused > 250
        reader.cursor = good
        await reader.read(store)
    (tmp_path / "other").mkdir()
    async with Site(tmp_path / "other", "").open() as other:
        with pytest.raises(RequestError, match="of another store"):
            await reader.read(other)


async def test_followers_are_limited_and_one_that_leaves_makes_room(store, monkeypatch):
    monkeypatch.setattr(audit, "MAX_FOLLOWERS", 1)
    service = audit.Audit(store.audit)
    first, second, third = (service.FollowLedger(FollowLedgerRequest(), None) for _ in range(3))
    async with aclosing(first):
        await anext(first)
        with pytest.raises(RequestError, match="following the ledger here already"):
            await anext(second)
    async with aclosing(third):
        assert (await anext(third)).cursor


async def test_a_follower_that_stops_reading_holds_nothing_up_and_misses_nothing(store, site):
    first = [await run(store, end_user="Zelda") for _ in range(9)]
    reader = Reader()
    async with aclosing(store.audit.follow(FollowLedgerRequest())) as stalled:
        for _ in range(2):
            reader.entries += (await anext(stalled)).entries
        later = await run(store)
        assert "A long read" not in str((await store.eraser.erase("zelda", "root")).leftovers)
        read_before = len(reader.entries)
        async for batch in stalled:
            reader.entries += batch.entries
            if batch.caught_up:
                break
    assert reader.calls == [each.call_id for each in (*first, later)] and reader.has_all_once(site)
    assert "Zelda" in str(reader.entries) and "Zelda" not in str(reader.entries[read_before:])
