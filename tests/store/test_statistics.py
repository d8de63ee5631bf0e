import asyncio
import itertools
import math
import random
import time

import pytest
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations

from tests.store.calls import ODD, asking, ended
from tests.store.test_audit import listed
from toolcell.v1 import audit_pb2, call_pb2, record_pb2, statistics_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.outcomes import FAILED, REFUSED
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.server.grpc.statistics import Statistics
from toolcell_runtime.store import filing
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.ledger import query, search
from toolcell_runtime.store.migrations.versions import v0008_durations
from toolcell_runtime.store.statistics import slowdowns, table
from toolcell_runtime.store.statistics.table import DAY, HOUR, MINUTE
from toolcell_runtime.store.statistics.totals import Totals

OK, ERROR, DENIED = call_pb2.OUTCOME_OK, call_pb2.OUTCOME_TOOL_ERROR, call_pb2.OUTCOME_DENIED
NOW = time.time_ns() // MINUTE * MINUTE


def took(store, seconds, ago=MINUTE, outcome=OK, hosts=(), **fields):
    intent, body = asking(**{"time_unix_nano": NOW - ago, "tool_version": "v1", **fields})
    usage = {"wall_seconds": seconds, "warm": True} if seconds else None
    connections = [{"host": host} for host in hosts]
    call = ended(intent, outcome, usage=usage, connections=connections)
    return store.ledger.settle(intent, body, call)


async def together(writes):
    await asyncio.gather(*writes)


async def figures(store, ago=DAY, **fields):
    request = statistics_pb2.GetToolStatisticsRequest(since_unix_nano=NOW - ago, **fields)
    return await Statistics(store).GetToolStatistics(request, None)


def totals_of(seconds):
    totals = Totals()
    for each in seconds:
        totals.count(audit_pb2.Record(outcome={"outcome": OK, "usage": {"wall_seconds": each}}))
    return totals


def test_every_outcome_that_ends_a_call_is_ok_failed_or_refused():
    is_open = [call_pb2.OUTCOME_UNSPECIFIED, call_pb2.OUTCOME_PENDING_APPROVAL]
    assert sorted([*is_open, OK, *FAILED, *REFUSED]) == sorted(call_pb2.Outcome.values())


@pytest.mark.parametrize("count", [1, 2, 19, 100, 2000])
def test_percentiles_are_within_five_percent(count):
    chance = random.Random(count)
    seconds = sorted(chance.lognormvariate(-2, 1.5) for _ in range(count))
    found = totals_of(seconds).to_proto(0)
    for percent, given in (
        (50, found.p50_seconds),
        (95, found.p95_seconds),
        (99, found.p99_seconds),
    ):
        assert given == pytest.approx(seconds[math.ceil(count * percent / 100) - 1], rel=0.05)
    assert found.max_seconds == pytest.approx(seconds[-1], abs=1e-6)


def series(chance, factor, calls=30, spread=0.5, median=0.1):
    return {
        step: totals_of(
            median * factor(step) * chance.lognormvariate(0, spread) for _ in range(calls)
        )
        for step in range(48)
    }


@pytest.mark.parametrize(("start", "end"), [(3, 48), (30, 48), (47, 48), (20, 22)])
def test_a_slowdown_is_found_with_its_start_and_end(start, end):
    found = slowdowns.find(series(random.Random(1), lambda n: 4 if start <= n < end else 1), 1)
    assert (found.slowdown.during.start_unix_nano, found.slowdown.end_unix_nano) == (
        start,
        end % 48,
    )
    assert found.slowdown.before.p50_seconds == pytest.approx(0.1, rel=0.2)


def test_a_slowdown_of_only_some_calls_is_found():
    chance = random.Random(1)
    some = series(chance, lambda n: 30 if n >= 24 and chance.random() < 0.15 else 1, calls=100)
    assert slowdowns.find(some, 1).slowdown.during.start_unix_nano == 24


def test_noise_a_speed_up_and_a_change_too_small_to_matter_are_no_slowdown():
    chance = random.Random(2)
    for calls, spread, _ in itertools.product((1, 5, 30), (0.3, 2.5), range(10)):
        assert not slowdowns.find(series(chance, lambda _: 1, calls, spread), 1)
    assert not slowdowns.find(series(chance, lambda n: 0.2 if n > 20 else 1), 1)
    assert not slowdowns.find(series(chance, lambda n: 1.4 if n > 20 else 1), 1)
    assert not slowdowns.find(series(chance, lambda n: 3 if n > 20 else 1, median=0.001), 1)


async def test_totals_count_each_call_once_across_replicas(site):
    async with site.open() as first, site.open() as second:
        for store in (first, second):
            await together(took(store, 0.1, n * MINUTE, tool=ODD) for n in range(1, 71))
            await took(store, 2, outcome=ERROR, tool=ODD)
            await took(store, 0, outcome=DENIED, tool=ODD)
            await took(store, 0, outcome=call_pb2.OUTCOME_PENDING_APPROVAL, tool=ODD)
            unknown = {"outcome": call_pb2.OUTCOME_UNKNOWN_TOOL, "tool_version": ""}
            await took(store, 0, tool=store.instance_id, **unknown)
            await together(filing.file_ended_calls(each.database) for each in (first, second))
        for ago in (90 * MINUTE, DAY, 7 * DAY, 30 * DAY, 3000 * DAY):
            found = await figures(first, ago)
            assert [(each.tool, each.period.calls) for each in found.tools] == [(ODD, 144), ("", 2)]
            period = found.tools[0].period
            assert (period.failed, period.refused, period.ran, period.max_seconds) == (2, 2, 142, 2)
            assert sum(each.calls for each in found.overall.intervals) == 146
            assert found.until_unix_nano - found.since_unix_nano <= found.step_seconds * 100 * 10**9
        assert (await figures(first, 10 * MINUTE, tool=ODD)).overall.period.calls == 24
        with pytest.raises(RequestError, match="begin before it ends"):
            await figures(first, until_unix_nano=1)


async def test_a_slowdown_from_before_the_period_is_dated_and_its_version_named(store):
    await store.ledger.record_versions(
        [record_pb2.ToolVersion(version=v, code_digest=v, image="same") for v in ("v1", "v2")]
    )
    began = 40 * HOUR + 7 * MINUTE
    for ago in range(began + 200 * 11 * MINUTE, 0, -11 * 20 * MINUTE):
        await together(
            write
            for at in range(ago, max(0, ago - 11 * 20 * MINUTE), -11 * MINUTE)
            for write in (
                took(store, 0.05, at, tool="steady"),
                took(store, 0.05, at) if at > began else took(store, 1, at, tool_version="v2"),
            )
        )
    for ago in (HOUR, DAY, 7 * DAY):
        slow, steady = (await figures(store, ago)).tools
        assert (slow.slowdown.during.start_unix_nano, slow.slowdown.end_unix_nano) == (
            NOW - began,
            0,
        )
        [change] = slow.version_changes
        assert (change.time_unix_nano, change.version, change.changed) == (
            NOW - began,
            "v2",
            ["code"],
        )
        assert not steady.HasField("slowdown") and not steady.version_changes
    earlier = await figures(store, 60 * HOUR, until_unix_nano=NOW - 45 * HOUR)
    assert [each.HasField("slowdown") for each in earlier.tools] == [False, False]


async def test_a_rollback_and_a_change_of_settings_are_listed(store):
    for minutes, version in ((30, "v1"), (20, "v2"), (10, "v1")):
        await took(store, 1, minutes * MINUTE, tool_version=version)
    for settings in ({}, {}, {"grants": {"a": {"hosts": ["x"]}}, "rules": [1]}):
        await store.ledger.record_event("configuration.loaded", "", {"settings": settings})
        await store.ledger.record_event("other", "", {"kind": "configuration.loaded"})
    found = await figures(store, HOUR)
    assert [each.version for each in found.tools[0].version_changes] == ["v2", "v1"]
    assert [each.keys for each in found.configuration_changes] == [["grants.a", "rules"]]

    async def events(**wanted):
        return await Audit(store.audit).ListEvents(audit_pb2.ListEventsRequest(**wanted), None)

    page = await events(kind="configuration")
    assert page.configuration_changes == found.configuration_changes
    last, middle, _ = (entry.time_unix_nano for entry in page.entries)
    between = await events(since_unix_nano=middle, until_unix_nano=last)
    assert [entry.event.kind for entry in between.entries] == ["other", "configuration.loaded"]


async def test_old_totals_are_deleted_and_wider_ones_remain(site, store, monkeypatch):
    await took(store, 1, 2 * DAY)
    await filing.file_ended_calls(store.database)
    monkeypatch.setitem(table.KEPT, MINUTE, DAY)
    await table.delete_old(store.database)
    assert [w for (w,) in site.sql("SELECT width FROM tool_totals ORDER BY 1")] == [*table.KEPT][1:]
    assert (await figures(store, 3 * DAY)).overall.period.calls == 1


async def test_a_damaged_total_does_not_stop_calls_from_being_filed(site, store):
    for _ in range(2):
        site.sql("UPDATE tool_totals SET data = ?", b"?")
        await took(store, 1)
        await filing.file_ended_calls(store.database)
    assert site.sql("SELECT filed FROM calls") == [(1,), (1,)]


async def test_duration_host_and_outcomes_combine_with_every_filter(store, monkeypatch):
    chance, calls = random.Random(3), []
    for n in range(90):
        fields = {
            "call_id": f"{n:02}",
            "tool": chance.choice(["a", ODD]),
            "end_user": chance.choice(["", "bo"]),
            "conversation_id": chance.choice(["", "c"]),
            "outcome": chance.choice([OK, ERROR, DENIED]),
            "hosts": chance.choice([[], ["a.example"], ["a.example", "b.example"]]),
            "seconds": chance.choice([0, 0.001, 0.299999, 0.3, 5, 4000]),
            "ago": chance.randint(1, 9),
        }
        await took(store, **fields)
        calls.append(fields)
        if n == 70:
            await filing.file_ended_calls(store.database)
    calls.sort(key=lambda call: (-call["ago"], call["call_id"]), reverse=True)
    filters = [
        ("min_seconds", 0.3, lambda call: call["seconds"] >= 0.3),
        ("host", "A.example", lambda call: call["hosts"]),
        ("outcomes", [ERROR, DENIED], lambda call: call["outcome"] != OK),
        ("outcome", ERROR, lambda call: call["outcome"] == ERROR),
        ("tool", ODD, lambda call: call["tool"] == ODD),
        ("end_user", "Bo", lambda call: call["end_user"]),
        ("conversation_id", "c", lambda call: call["conversation_id"]),
        ("since_unix_nano", NOW - 5, lambda call: call["ago"] <= 5),
    ]
    ids = [call["call_id"] for call in calls]
    # Whichever table a search reads first, it must find the same calls.
    monkeypatch.setattr(query.Query, "_count", lambda *_: chance.random())
    for chosen in (c for size in (1, 2, 3) for c in itertools.combinations(filters, size)):
        wanted = {name: value for name, value, _ in chosen}
        expected = [call["call_id"] for call in calls if all(test(call) for *_, test in chosen)]
        assert expected and await listed(store, **wanted) == expected, wanted
        exported = await store.database.read(
            lambda db, wanted=wanted: search.matching(db, audit_pb2.RecordFilter(**wanted), ids)
        )
        assert exported == set(expected)
    monkeypatch.undo()
    assert await listed(store, outcome=OK, outcomes=[ERROR]) == []
    assert await listed(store, min_seconds=math.inf, tool="a", host="a.example") == []
    for wrong in (-1, math.nan):
        with pytest.raises(RequestError, match="min_seconds"):
            await listed(store, min_seconds=wrong)


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM call_durations",
        "UPDATE call_durations SET micros = 1",
        "UPDATE call_durations SET band = 0",
        "UPDATE call_durations SET tool = 'other'",
        "INSERT INTO call_durations VALUES (5, 'a', 1, 1, 1)",
    ],
)
async def test_verify_finds_an_edit_that_would_change_a_search_by_duration(sqlite_site, edit):
    async with sqlite_site.open() as store:
        await took(store, 2)
    assert sqlite_site.verify().problems == []
    sqlite_site.sql(edit)
    assert "call_durations" in str(sqlite_site.verify().problems)


async def test_the_migration_covers_the_calls_that_were_filed_before_it(site):
    async with site.open() as store:
        await together(took(store, n / 100, n * MINUTE) for n in range(1, 1001))
        await filing.file_ended_calls(store.database, 500)
        before = await figures(store, until_unix_nano=NOW)
    for name in ("call_durations", "tool_totals"):
        site.sql(f"DROP TABLE {name}")
    dialect = "sqlite://" if site.url.startswith("sqlite") else "postgresql+psycopg://"
    raw = driver_for(site.url).connect().raw
    engine = sqlalchemy.create_engine(dialect, creator=lambda: raw, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        connection.exec_driver_sql("BEGIN")
        v0008_durations.upgrade()
    async with site.open() as store:
        assert (await figures(store, until_unix_nano=NOW)).tools == before.tools
        assert before.overall.period.calls == 1000
        assert len(await listed(store, min_seconds=9.9)) == 11
    assert site.verify().problems == []
