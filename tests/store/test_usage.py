"""Counting use in the store, for one replica and for several. Each round is run by hand."""

import asyncio
import os
import random
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.store.calls import ODD, asking, ended
from tests.store.test_blobs import files_of
from toolcell.v1 import call_pb2
from toolcell_runtime.app.config import Config
from toolcell_runtime.app.reloading import snapshot_of
from toolcell_runtime.calls.quotas import quotas as enforcing
from toolcell_runtime.calls.quotas.meter import Meter
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.core.caller import Account, Caller
from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.policy.quotas import Subject
from toolcell_runtime.store import usage
from toolcell_runtime.store.usage import Totals, UsageFilter

ADA, BO = Account("ada", "", ""), Account("bo", "", "")
EVERY_DAY = UsageFilter(0, 10**6)
NO_METRICS = SimpleNamespace(counter=lambda *_: lambda *_: None)


def quotas_on(store, store_mib=None, **each):
    config = Config.model_validate(
        {
            "roles": {"team": {"tools": []}},
            "quotas": {"store_mib": store_mib, "callers": {"*": each}},
        }
    )
    return enforcing.Quotas(
        Meter(LiveSnapshot(snapshot_of(config), store.state), store), NO_METRICS
    )


def set_clock(monkeypatch, text):
    clock = SimpleNamespace(time=datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp)
    monkeypatch.setattr(usage, "time", clock)
    monkeypatch.setattr(enforcing, "time", clock)


async def test_replicas_count_all_cpu_time_once_whatever_the_order_of_their_rounds(
    site, monkeypatch
):
    set_clock(monkeypatch, "2040-01-31T12:00:00")
    chance, spent = random.Random(20), Counter()
    async with site.open() as one, site.open() as other:
        meters = [quotas_on(store, cpu_seconds_per_day=1).meter for store in (one, other)]

        def counted(meter):
            return meter.cpu_micros[usage.today(), Subject("caller", "ada")]

        async def spend():
            for _ in range(200):
                meter, micros = chance.choice(meters), chance.randrange(1000)
                meter.count(ADA, chance.choice("ab"), Totals(cpu_micros=micros))
                spent[meter] += micros
                assert spent[meter] <= counted(meter) <= spent.total()
                await asyncio.sleep(chance.random() / 1000)

        async def exchange(meter):
            while not spending.done():
                await meter.exchange()

        spending = asyncio.create_task(spend())
        await asyncio.gather(spending, *map(exchange, meters))
        for meter in meters * 2:
            await meter.exchange()
        assert list(map(counted, meters)) == [spent.total()] * 2


@pytest.mark.parametrize("was_stored", [False, True])
async def test_a_write_that_is_reported_as_failed_counts_once(store, monkeypatch, was_stored):
    set_clock(monkeypatch, "2040-01-31T12:00:00")
    meter, write = quotas_on(store, cpu_seconds_per_day=1).meter, store.database.write

    async def failing(work):
        if was_stored:
            await write(work)
        raise unavailable("LEDGER_UNAVAILABLE", "")

    meter.count(ADA, "a", Totals(1, 0, 5, 7))
    with monkeypatch.context() as patch, pytest.raises(RequestError):
        patch.setattr(store.database, "write", failing)
        await meter.exchange()
    meter.count(ADA, "a", Totals(1, 1, 10, 20))
    await meter.exchange()
    assert await store.usage.report(EVERY_DAY, ["tool"], 9) == [
        ({"tool": "a"}, Totals(2, 1, 15, 27))
    ]
    assert meter.cpu_micros[usage.today(), Subject("caller", "ada")] == 15


async def test_cpu_time_outlasts_a_restart_and_returns_at_midnight_utc(site, monkeypatch):
    set_clock(monkeypatch, "2040-01-31T22:29:30")
    async with site.open() as store:
        meter = quotas_on(store).meter  # Use from before the quota was set counts too.
        meter.count(ADA, "a", Totals(cpu_micros=2_000_000))
        await meter.exchange()
    async with site.open() as store:
        quotas = quotas_on(store, cpu_seconds_per_day=2)
        await quotas.meter.exchange()
        with pytest.raises(RequestError, match=r"returns at 00:00 UTC, in 1 h 31 min") as refused:
            quotas.require_cpu_and_storage(ADA)
        assert refused.value.retry_after == 5430
        quotas.require_cpu_and_storage(BO)
        set_clock(monkeypatch, "2040-02-01T00:00:00")
        quotas.require_cpu_and_storage(ADA)
        quotas.meter.count(ADA, "a", Totals(cpu_micros=1))
        await quotas.meter.exchange()
        quotas.require_cpu_and_storage(ADA)
        days = await store.usage.report(EVERY_DAY, ["day"], 9)
        assert [totals.cpu_micros for _, totals in days] == [1, 2_000_000]
        set_clock(monkeypatch, "2040-02-02T00:00:00")
        await store.usage.delete_old(1)
        assert await store.usage.report(EVERY_DAY, ["day"], 9) == days[:1]


async def test_a_dead_replica_holds_nothing_once_its_lease_has_run_out(site):
    async with site.open() as one, site.open() as other:
        here, there = quotas_on(one, workspaces=1), quotas_on(other, workspaces=1)
        await there.hold_workspace(ADA, is_new=True)
        await there.meter.exchange()
        with pytest.raises(RequestError, match="1 of the 1 workspaces"):
            await here.hold_workspace(ADA, is_new=True)
        site.sql("UPDATE instances SET expires = 0 WHERE id = ?", other.instance_id)
        await here.hold_workspace(ADA, is_new=True)


async def test_totals_hold_a_pseudonym_and_show_the_name(site, store):
    meter, caller = quotas_on(store).meter, Caller("ada", f"Bo{ODD}")
    pseudonym = (await store.people.enrol(caller.end_user)).pseudonym
    meter.count(caller.account, "a", Totals(calls=1))
    meter.count(ADA, "a", Totals(calls=5))
    meter.calls.take(caller.account, ())
    await meter.exchange()
    wanted = EVERY_DAY._replace(end_user=f"BO{ODD}")
    found = await store.usage.report(wanted, ["end_user"], 9)
    assert found == [({"end_user": caller.end_user}, Totals(calls=1))]
    assert sorted(site.sql("SELECT end_user FROM usage")) == [("",), (pseudonym,)]
    assert site.sql("SELECT end_user FROM usage_held") == [(pseudonym,)]


async def test_files_count_once_for_their_owner_and_role_until_they_are_released(site):
    caller, content = Caller("oidc:1f", role="team"), {"a": os.urandom(MIB)}
    subjects = Subject("caller", caller.name), Subject("role", "team"), Subject("caller", "bo")
    async with site.open() as one, site.open() as other:
        here, there = (quotas_on(store, stored_mib=9).meter for store in (one, other))
        here.count(caller.account, "a", Totals(calls=1))
        blobs = [await one.blobs.put(caller, files_of(content)) for _ in range(2)]
        assert [here.stored_bytes[each] for each in subjects] == [MIB, MIB, 0]
        await here.exchange()
        for meter in here, there:
            await meter.measure_storage()
            assert [meter.stored_bytes[each] for each in subjects] == [MIB, MIB, 0]
        for blob_id in blobs:
            await one.blobs.release(blob_id)
        await there.measure_storage()
        assert [there.stored_bytes[each] for each in subjects] == [0, 0, 0]


async def test_the_cap_counts_bodies_and_lifts_when_they_are_erased(site):
    async with site.open() as store:
        quotas = quotas_on(store, store_mib=3)
        await quotas.meter.measure_storage()
        quotas.require_store_room()
        intent, body = asking()
        await store.ledger.begin(intent, body)
        await store.ledger.finish(ended(intent, call_pb2.OUTCOME_OK, stdout=os.urandom(4 * MIB)))
        await quotas.meter.measure_storage()
        with pytest.raises(RequestError, match=r"holds 4(\.\d+)? MiB, and its cap is 3 MiB"):
            quotas.require_store_room()
    async with site.open(body_days=1e-9) as store:
        await store.apply_retention()
        quotas = quotas_on(store, store_mib=3)
        await quotas.meter.measure_storage()
        assert 0 < quotas.meter.store_bytes < MIB
