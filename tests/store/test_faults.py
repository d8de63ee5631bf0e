import asyncio
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.store.calls import Site, asking, ended, pending, run, until
from tests.store.small_disk import fill, small_disk
from toolcell.v1 import audit_pb2, call_pb2
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.store import RequestExists
from toolcell_runtime.store.database import writer
from toolcell_runtime.store.drivers import driver_for


def expire(site, store):
    site.sql("UPDATE instances SET expires = 0 WHERE id = ?", store.instance_id)


async def begun(store, **fields):
    intent, body = asking(**fields)
    await store.ledger.begin(intent, body)
    return intent


async def outcome_of(store, intent):
    return (await store.ledger.get(intent.call_id)).call.outcome


async def event_kinds(store):
    page = await Audit(store.audit).ListEvents(audit_pb2.ListEventsRequest(), None)
    return [entry.event.kind for entry in page.entries]


async def test_a_full_disk_refuses_writes_and_recovers(tmp_path, migrated_file):
    with small_disk(tmp_path / "disk") as disk:
        shutil.copy(migrated_file, disk / "toolcell.db")
        site = Site(tmp_path, f"sqlite:///{disk}/toolcell.db")
        async with site.open() as store:
            before, in_flight = await run(store), await begun(store)
            filler = fill(disk)
            assert store.headroom_bytes() == 0
            large = os.urandom(200_000)
            with pytest.raises(RequestError) as refused:
                await run(store, arguments={"code": large.hex()}, request_id="r")
            assert refused.value.code == ErrorCode.UNAVAILABLE and "full" in store.problem
            with pytest.raises(RequestError):
                await store.ledger.finish(ended(in_flight, stdout=large))
            assert await outcome_of(store, before) == call_pb2.OUTCOME_OK

            filler.unlink()
            await store.ledger.recover()
            assert await store.ledger.finish(ended(in_flight, stdout=large))
            await run(store, request_id="r")
            assert store.problem == ""
        report = site.verify()
        assert (report.problems, report.bodies) == ([], 6)


async def test_a_locked_store_leaves_the_loop_running_and_refuses_in_time(site, store, monkeypatch):
    monkeypatch.setattr(writer, "WAIT_SECONDS", 0.3)
    driver = driver_for(site.url)
    with closing(driver.connect()) as other:
        other.run(driver.begin)
        other.run("UPDATE instances SET expires = expires")
        intent, body = asking(request_id="r")
        with pytest.raises(RequestError):
            await store.ledger.begin(intent, body)
        other.run("ROLLBACK")
    monkeypatch.undo()
    # The write that was given up on may go through once the lock is gone, but nothing runs it.
    await store.ledger.recover()
    stored = await store.ledger.get(intent.call_id)
    assert stored is None or stored.call.outcome == call_pb2.OUTCOME_CANCELLED
    await run(store, request_id="r")
    assert not site.verify().problems


async def test_only_an_expired_instances_running_calls_become_unknown(site):
    async with site.open() as dead, site.open() as alive:
        lost, waiting, safe = await begun(dead), await pending(dead), await begun(alive)
        await alive.advertise("host:1\ncertificate")
        expire(site, dead)
        async with site.open() as later:
            assert await later.live_instances() == {
                alive.instance_id: "host:1\ncertificate",
                later.instance_id: "",
            }
            assert await outcome_of(later, lost) == call_pb2.OUTCOME_UNKNOWN
            assert await outcome_of(later, waiting) == call_pb2.OUTCOME_PENDING_APPROVAL
            assert await outcome_of(later, safe) == call_pb2.OUTCOME_UNSPECIFIED
        # The survivor signed the tail that the dead instance never could.
        assert [gap.chain for gap in site.verify().uncovered] == [alive.instance_id]


async def test_an_instance_that_lost_its_lease_rejoins_and_cannot_undo_unknown(site):
    async with site.open() as sleeper:
        told = []
        sleeper.ledger.on_lost(told.append)
        intent = await begun(sleeper, request_id="r")
        expire(site, sleeper)
        async with site.open() as other:
            await sleeper.ledger.recover()
            assert told == [intent.call_id]
            assert not await sleeper.ledger.finish(ended(intent), release=True)
            assert await outcome_of(other, intent) == call_pb2.OUTCOME_UNKNOWN
            with pytest.raises(RequestExists):
                await run(sleeper, request_id="r")
            await run(sleeper)
            assert sleeper.instance_id in await other.live_instances()
            assert (await event_kinds(other))[:2] == ["lease.rejoined", "lease.revoked"]
    assert not site.verify().problems


async def test_instances_that_slept_together_do_not_revoke_each_other(site, monkeypatch):
    async with site.open() as one, site.open() as two:
        intent = await begun(two)
        site.sql("UPDATE instances SET expires = 0")
        woken = time.time() + 3600
        monkeypatch.setattr(time, "time", lambda: woken)
        await one._keep_lease()
        assert await two.ledger.finish(ended(intent))
        assert "lease.revoked" not in await event_kinds(one)


async def test_a_running_instance_recovers_one_that_dies_later(site):
    async with site.open(lease_seconds=1) as survivor, site.open() as dead:
        intent = await begun(dead)
        expire(site, dead)
        assert await until(lambda: outcome_of(survivor, intent)) == call_pb2.OUTCOME_UNKNOWN


async def test_closing_gives_up_the_lease_and_ends_what_still_runs(site):
    async with site.open() as other:
        async with site.open() as store:
            intent = await begun(store)
        assert list(await other.live_instances()) == [other.instance_id]
        assert await outcome_of(other, intent) == call_pb2.OUTCOME_UNKNOWN


async def test_a_store_rolled_back_under_its_writer_fails_verification(site, store):
    [head] = site.sql("SELECT sequence, head FROM instances")
    [(last,)] = site.sql("SELECT max(id) FROM entries")
    await run(store)
    for table, column in [("entries", "id"), ("bodies", "entry"), ("calls", "entry")]:
        site.sql(f"DELETE FROM {table} WHERE {column} > ?", last)
    site.sql("UPDATE instances SET sequence = ?, head = ?", *head)
    await run(store)
    assert "had lost or changed entries" in site.verify().problems[0].reason


async def test_the_store_carries_on_after_postgres_crashes(postgres_site, server):
    async with postgres_site.open() as store:
        intent = await begun(store)
        await asyncio.gather(*(store.ledger.get(intent.call_id) for _ in range(4)))
        server.stop("immediate")
        try:
            for attempt in (run(store), store.ledger.get(intent.call_id)):
                with pytest.raises(RequestError):
                    await attempt
        finally:
            server.start()
        assert await store.ledger.finish(ended(intent))
        assert await outcome_of(store, intent) == call_pb2.OUTCOME_OK
        server.stop()
        server.start()
        await run(store)  # A restart while it was idle costs no call.
    assert not postgres_site.verify().problems


_BUSY_WRITER = """if True:
    import asyncio, pathlib, sys
    from tests.store.calls import Site, run
    async def caller(store):
        while True:
            print((await run(store)).call_id, flush=True)
    async def main():
        async with Site(pathlib.Path(sys.argv[1]), sys.argv[2]).open() as store:
            await asyncio.gather(*(caller(store) for _ in range(8)))
    asyncio.run(main())
"""


async def test_killing_a_busy_writer_loses_no_confirmed_call(site):
    command = [sys.executable, "-c", _BUSY_WRITER, site.home, site.url]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        confirmed = [process.stdout.readline().strip() for _ in range(100)]
        process.kill()
        confirmed += process.stdout.read().split()
    site.sql("UPDATE instances SET expires = 0")
    async with site.open() as store:
        assert await store.ledger.list_open(pending=False) == []
        outcomes = {(await store.ledger.get(call_id)).call.outcome for call_id in confirmed}
        assert outcomes == {call_pb2.OUTCOME_OK}
    report = site.verify()
    assert (report.problems, report.uncovered) == ([], [])
