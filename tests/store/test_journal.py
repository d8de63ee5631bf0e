"""A restored store gets back, from the journal, the request ids that ran after its backup."""

import shutil
import time

import pytest

from tests.store.calls import Site, asking, ended, pending, run, until
from tests.store.test_restores import audit_backup, pg_dump, served, site_for
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import RequestExists


@pytest.fixture
def kept(tmp_path_factory):
    return tmp_path_factory.mktemp("backups") / "kept"


def files(site):
    return list(site.home.glob("journal/*/*.calls"))


@pytest.mark.parametrize("way", [audit_backup, pg_dump])
async def test_calls_that_ran_after_the_backup_keep_their_request_ids(way, request, kept):
    site = site_for(way, request)
    async with served(site) as store:
        await run(store, request_id="before")
    restore = way(site, kept)
    async with served(site) as store:
        ran = await run(store, request_id="ran", end_user="Ana")
        approved = await pending(store, request_id="approved", end_user="Ana")
        await store.ledger.decide(approved.call_id, record_pb2.Approval(approved=True), None)
        await pending(store, request_id="waited")
    for path in files(site):
        path.write_bytes(b"\ncut short" + path.read_bytes() + b"\nAQ==")
    restore()

    async with served(site) as store:
        await store.restores.confirm("operator", {})
        assert not store.restores.holding
        for intent in ran, approved:
            found = await store.ledger.find_request("ada", "ANA", intent.request_id)
            assert (found.intent, found.body.fingerprint) == (intent, b"print")
            assert found.call.outcome == call_pb2.OUTCOME_UNKNOWN and "backup" in found.call.error
        before = await store.ledger.find_request("ada", "", "before")
        assert before.call.outcome == call_pb2.OUTCOME_OK
        await run(store, request_id="waited")
    assert not site.verify(outside=False).problems


async def test_a_replica_that_starts_after_the_confirmation_adds_its_calls(
    postgres_site, kept, tmp_path
):
    site, other = postgres_site, Site(tmp_path / "other", postgres_site.url)
    async with served(site):
        restore = pg_dump(site, kept)
    shutil.copytree(site.home / "keys", other.home / "keys")
    async with served(other) as store:
        await run(store, request_id="r")
        await run(store, request_id="taken")
    restore()
    async with served(site) as first:
        await first.restores.confirm("operator", {})
        waiting = await pending(first)
        taken, body = asking(request_id="taken")
        await first.ledger.begin(taken, body)
        async with served(other) as late:
            with pytest.raises(RequestExists):
                await run(first, request_id="r")
            assert late.restores.holding  # The running call may yet free its id, and now does.
            await first.ledger.finish(ended(taken, call_pb2.OUTCOME_REJECTED), release=True)

            async def serves():
                return not late.restores.holding

            await until(serves)
            with pytest.raises(RequestExists):
                await run(first, request_id="taken")
            assert (await late.ledger.get(waiting.call_id)).call.outcome == (
                call_pb2.OUTCOME_PENDING_APPROVAL
            )


async def test_a_call_that_cannot_be_journalled_does_not_start(sqlite_site):
    async with served(sqlite_site) as store:
        waiting = await pending(store, request_id="waits")
        (sqlite_site.home / "journal").touch()
        await run(store)
        with pytest.raises(RequestError, match="request_id cannot be recorded"):
            await run(store, request_id="r")
        with pytest.raises(RequestError, match="request_id cannot be recorded"):
            await store.ledger.decide(waiting.call_id, record_pb2.Approval(approved=True), None)
        assert await store.ledger.count_pending() == 1
        (sqlite_site.home / "journal").unlink()
        await run(store, request_id="r")
    assert not sqlite_site.verify().problems


async def test_the_journal_is_private_and_kept_for_seven_days(sqlite_site):
    async with served(sqlite_site) as store:
        await run(store)
        assert not files(sqlite_site)
        await run(store, request_id="r")
        [today] = files(sqlite_site)
        assert today.stat().st_mode & 0o077 == 0
        days = (time.gmtime(time.time() - age * 86_400) for age in (6, 8))
        recent, old = (today.with_name(time.strftime("%Y-%m-%d-x.calls", day)) for day in days)
        recent.touch()
        old.touch()
        await store.apply_retention()
        assert set(files(sqlite_site)) == {today, recent}
