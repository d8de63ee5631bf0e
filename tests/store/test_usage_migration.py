"""The migration that adds usage totals fills them in from the calls that a store has already."""

import time

import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations

from tests.store.calls import asking, ended, pending, run
from toolcell.v1 import call_pb2
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.migrations.versions import v0009_usage


def migrate_again(site):
    site.sql("DROP TABLE usage")
    site.sql("DROP TABLE usage_held")
    engine = sqlalchemy.create_engine(
        "sqlite://" if site.url.startswith("sqlite") else "postgresql+psycopg://",
        creator=lambda: driver_for(site.url).connect().raw,
        poolclass=sqlalchemy.NullPool,
    )
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        v0009_usage.upgrade()


async def test_earlier_calls_that_ran_are_added_up(site):
    async with site.open() as store:
        for outcome, cpu in (call_pb2.OUTCOME_OK, 1.5), (call_pb2.OUTCOME_TIMEOUT, 2):
            intent, body = asking(end_user="Bo")
            await store.ledger.begin(intent, body)
            usage = {"cpu_seconds": cpu, "wall_seconds": 3}
            await store.ledger.finish(ended(intent, outcome, attempts=1, usage=usage))
        await run(store, call_pb2.OUTCOME_DENIED)
        await pending(store)
        pseudonym = (await store.people.find("bo")).pseudonym
    migrate_again(site)
    rows = site.sql(
        "SELECT caller, end_user, tool, sum(calls), sum(failures), sum(cpu_micros),"
        " sum(wall_micros) FROM usage WHERE day >= ? GROUP BY caller, end_user, tool",
        int(time.time() // 86_400) - 1,
    )
    assert rows == [("ada", pseudonym, "calculate", 2, 1, 3_500_000, 6_000_000)]
