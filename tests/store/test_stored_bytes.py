"""Bodies and conversations count toward `stored_mib` for as long as they are stored."""

import asyncio
import random
from contextlib import closing

import pytest

from tests.store import uncounted
from tests.store.archiving import archive
from tests.store.calls import asking, ended, run
from tests.store.test_usage import quotas_on
from toolcell_runtime.core.caller import Account, Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.policy.quotas import Subject
from toolcell_runtime.store import body_sizes, usage
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.migrations import upgrade
from toolcell_runtime.store.usage import Totals

TURN = len(uncounted.TURN) + 100


async def printing(store, size, **fields):
    intent, body = asking(**fields)
    await store.ledger.begin(intent, body)
    await store.ledger.finish(ended(intent, stdout=bytes(size)))


async def stored(store):
    return await store.database.read(usage.stored_bytes)


def body_bytes(site):
    return site.sql("SELECT coalesce(sum(length(data)), 0) FROM bodies")[0][0]


async def check_upgraded(site):
    [(of_cy,)] = site.sql(
        "SELECT sum(length(data)) FROM bodies b"
        " JOIN calls c ON b.entry IN (c.entry, c.outcome_entry) WHERE caller = 'cy'"
    )
    async with site.open() as store:
        for caller in uncounted.TALKERS:
            assert await store.conversations.read(caller, "chat", 0, 9) == ([uncounted.TURN], 1)
        assert await stored(store) == {
            Account("ada", "bo", ""): body_bytes(site) - of_cy + TURN,
            Account("cy", "", ""): of_cy + TURN,
        }
        # Nothing told the migration this caller's name.
        await store.conversations.append(Caller("silent"), "chat", 1, [uncounted.TURN])
        await store.eraser.erase("Bo", "root")
        assert await stored(store) == {
            Account("cy", "", ""): of_cy + TURN,
            Account("silent", "", ""): 2 * TURN,
        }
    assert site.verify().problems == []


async def test_a_store_from_before_the_totals_opens_whole(tmp_path):
    await check_upgraded(uncounted.unpack(tmp_path / "home"))


async def test_the_migration_counts_what_is_stored_already(site):
    await uncounted.write(site)
    for table in "body_sizes", "body_totals", "counted_chains":
        site.sql(f"DROP TABLE {table}")
    for column in "caller", "role":
        site.sql(f"ALTER TABLE conversations DROP COLUMN {column}")
    site.sql("UPDATE conversations SET person = NULL")  # As in release 0.1.0.
    site.sql("UPDATE toolcell_version SET version_num = '0009'")
    upgrade(driver_for(site.url))
    await check_upgraded(site)


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("removal", ["retention", "erasure", "archiving"])
async def test_output_counts_on_every_replica_until_it_is_removed(site, removal, counted):
    account = Account("oidc:1f", "bo", "team")
    subjects = Subject("caller", "oidc:1f"), Subject("end_user", "bo"), Subject("role", "team")
    async with site.open() as one, site.open() as other:
        here, there = (quotas_on(store, stored_mib=1) for store in (one, other))
        await printing(one, MIB, caller=account.caller, end_user="Bo")
        here.meter.count(account, "calculate", Totals(calls=1))
        await here.meter.exchange()
        if counted:
            await other.tidy()
            assert site.sql("SELECT size FROM body_totals") == [(body_bytes(site),)]
        await there.meter.measure_storage()
        assert [there.meter.stored_bytes[each] for each in subjects] == [body_bytes(site)] * 3
        with pytest.raises(RequestError, match="has stored 1 of its 1 MiB"):
            there.require_storage(account)
        there.require_storage(Account("cy", "", ""))
        if removal == "retention":
            async with site.open(body_days=1e-9) as third:
                await third.apply_retention()
        elif removal == "erasure":
            await one.eraser.erase("Bo", "root")
        else:
            await archive(one, site.home / "archive")
        await other.tidy()
        await there.meter.measure_storage()
        assert [there.meter.stored_bytes[each] for each in subjects] == [0, 0, 0]
        there.require_storage(account)
        assert site.sql("SELECT size FROM body_sizes UNION SELECT size FROM body_totals") == []


async def test_a_conversation_counts_for_the_role_of_a_caller_who_has_made_no_call(store):
    caller = Caller("oidc:1f", "Bo", role="team")
    await store.conversations.append(caller, "chat", 0, [b"", uncounted.TURN])
    assert await stored(store) == {caller.account: TURN + 100}
    await store.conversations.delete(caller, "chat")
    assert await stored(store) == {}


async def test_totals_stay_exact_while_replicas_count_and_delete_at_once(site, monkeypatch):
    monkeypatch.setattr(body_sizes, "_RETRY_SECONDS", 0.001)

    async def work(store, seed):
        rng = random.Random(seed)
        await asyncio.gather(*(run(store) for _ in range(70)))  # More than one batch.
        for _ in range(10):
            await printing(store, rng.randrange(5000), end_user=rng.choice(["", "a", "b"]))
            rows = await store.database.query("SELECT entry FROM bodies")
            some = [entry for (entry,) in rng.sample(rows, 5)]
            await asyncio.gather(
                body_sizes.count_new(store.database), body_sizes.delete(store.database, some)
            )
        await asyncio.gather(*(run(store) for _ in range(70)))

    async with site.open() as one, site.open() as other:
        await asyncio.gather(work(one, 1), work(other, 2))
        assert (await stored(one)).total() == body_bytes(site)
        await body_sizes.count_new(one.database)
        assert (await stored(other)).total() == body_bytes(site)


async def test_a_busy_replica_does_not_keep_another_from_being_counted(site, monkeypatch):
    async with site.open() as busy, site.open() as quiet, site.open() as counting:
        await run(quiet, caller="quiet")
        write = counting.database.write

        async def after_another_call(work):
            await run(busy)
            return await write(work)

        with monkeypatch.context() as patch:
            patch.setattr(counting.database, "write", after_another_call)
            await body_sizes.count_new(counting.database)
        assert ("quiet",) in site.sql("SELECT caller FROM body_totals")


async def test_a_runtime_that_serves_one_command_leaves_nothing_to_count(site):
    async with site.open() as store:
        await run(store)
    assert site.sql("SELECT size FROM body_totals") == [(body_bytes(site),)]


@pytest.mark.postgres
async def test_calls_do_not_wait_while_another_replica_holds_the_totals(postgres_site):
    async with postgres_site.open() as store:
        await run(store)
        [(first,)] = postgres_site.sql("SELECT min(entry) FROM bodies")
        with closing(driver_for(postgres_site.url).connect()) as db:
            db.run("BEGIN")
            db.all("SELECT 1 FROM counted_chains FOR UPDATE")
            deleting = asyncio.create_task(body_sizes.delete(store.database, [first]))
            await store.tidy()
            await run(store)
            assert not deleting.done()
            assert (await stored(store)).total() == body_bytes(postgres_site)
        await deleting
        assert postgres_site.sql("SELECT count(*) FROM bodies") == [(3,)]
