"""Each way of restoring a store is noticed, and a restart, a crash or a move is not."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import asynccontextmanager, closing

import pytest

from tests.postgres import program
from tests.store.calls import Site, asking, ended, pending, run, until
from toolcell.v1 import call_pb2, record_pb2, restores_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.credentials.tokens import reapply
from toolcell_runtime.server.grpc.restores import Restores
from toolcell_runtime.store import RequestExists
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.restore.backup import back_up

OPERATOR = Caller("operator")
TOKEN = {"caller": "ada", "create_unix_nano": 1, "expire_unix_nano": 0}


@asynccontextmanager
async def served(site):
    async with site.open() as store, store.restores.watching(reapply):
        yield store


def events(site, kind):
    rows = site.sql("SELECT data FROM entries WHERE event_time IS NOT NULL ORDER BY id")
    found = (record_pb2.Entry.FromString(data).event for (data,) in rows)
    return [json.loads(event.details_json) for event in found if event.kind == kind]


def forget_bookmarks(site):
    """As on another host, or in a new pod."""
    shutil.rmtree(site.home / "bookmarks", ignore_errors=True)


# Each way takes a backup, and returns the function that restores it.


def audit_backup(site, kept):
    back_up(driver_for(site.url), site.home / "keys", kept, with_secrets=False)
    return lambda: shutil.copyfile(kept / "toolcell.db", site.home / "toolcell.db")


def file_overwritten(site, kept):
    shutil.copy2(site.home / "toolcell.db", kept)
    return lambda: shutil.copy2(kept, site.home / "toolcell.db")


def folder_overwritten(site, kept):
    shutil.copytree(site.home, kept)
    return lambda: shutil.copytree(kept, site.home, dirs_exist_ok=True)


def folder_replaced(site, kept):
    shutil.copytree(site.home, kept)
    return lambda: (shutil.rmtree(site.home), shutil.copytree(kept, site.home))


def pg_dump(site, kept, *options):
    schema = site.url.split("%3D")[1]
    subprocess.run(
        [program("pg_dump"), "-Fc", "-n", schema, "-f", kept, *options, site.url], check=True
    )
    restore = [program("pg_restore"), "--clean", "-d", site.url, kept]
    return lambda: subprocess.run(restore, check=True)


def pg_dump_as_inserts(site, kept):
    return pg_dump(site, kept, "--inserts")


def site_for(way, request):
    return request.getfixturevalue("postgres_site" if "pg_" in way.__name__ else "sqlite_site")


@pytest.fixture
def kept(tmp_path_factory):
    return tmp_path_factory.mktemp("backups") / "kept"


@pytest.mark.parametrize(
    ("way", "same_host"),
    [
        (audit_backup, True),
        (audit_backup, False),
        (file_overwritten, True),
        (folder_overwritten, True),
        (folder_replaced, False),
        (pg_dump, True),
        (pg_dump, False),
        (pg_dump_as_inserts, False),
    ],
)
async def test_a_restored_store_ends_its_waiting_calls_and_holds_until_confirmed(
    way, same_host, request, kept
):
    site = site_for(way, request)
    async with served(site) as store:
        waiting = await pending(store, request_id="r")
        for token_id in ("revoked", "good"):
            await store.state.put("token", token_id, TOKEN, actor="")
    restore = way(site, kept)
    async with served(site) as store:
        assert not store.problem and await store.ledger.count_pending() == 1
        await store.state.delete("token", "revoked", actor="")
        await store.state.put("token_rotation", "good", {"replaced_by": "new"}, actor="")
        await store.state.put("disabled_caller", "eve", {}, actor="")
    restore()
    if not same_host:
        forget_bookmarks(site)

    for _ in range(2):  # A restart neither lifts the hold nor counts as another restore.
        async with served(site) as store:
            assert store.restores.holding and "confirm-restore" in store.problem
    [event] = events(site, "store.restored")
    assert event["reapplied"] == same_host
    async with served(site) as store:
        assert (await store.ledger.get(waiting.call_id)).call.outcome == call_pb2.OUTCOME_UNKNOWN
        keep = restores_pb2.ConfirmRestoreRequest(keep_tokens=same_host)
        await Restores(store).ConfirmRestore(keep, OPERATOR)
        state = await store.state.all()
        assert list(state.get("token", ())) == (["good"] if same_host else [])
        assert ("disabled_caller" in state) == ("token_rotation" in state) == same_host
        with pytest.raises(RequestExists):
            await run(store, request_id="r")
        await pending(store)
    async with served(site) as store:
        assert not store.problem and await store.ledger.count_pending() == 1
        with pytest.raises(RequestError, match="no restore"):
            await Restores(store).ConfirmRestore(keep, OPERATOR)
    assert events(site, "store.restore_confirmed") == [{"keep_tokens": same_host}]
    assert not site.verify(outside=False).problems


@pytest.mark.parametrize("way", [audit_backup, pg_dump])
@pytest.mark.parametrize("restored", [True, False])
async def test_a_backup_of_a_store_that_never_recorded_its_location_is_known(
    way, restored, request, kept
):
    """Release 0.1.0 kept neither a location nor bookmarks."""
    site = site_for(way, request)
    async with site.open() as store:
        await pending(store)
    restore = way(site, kept)
    if restored:
        restore()
    with pytest.raises(SetupError, match="body key"):  # A failed start must not hide the signs.
        async with site.open(keys=site.home / "absent"):
            pass
    async with served(site) as store:
        assert store.restores.holding == restored
        assert await store.ledger.count_pending() == (not restored)


async def test_replicas_share_the_hold_and_one_that_starts_late_does_not_renew_it(
    postgres_site, kept, tmp_path
):
    site, other = postgres_site, Site(tmp_path / "other", postgres_site.url)
    async with served(site) as store:
        restore = pg_dump(site, kept)
    shutil.copytree(site.home / "keys", other.home / "keys")
    async with served(other) as store:
        await run(store)
    restore()
    async with served(site) as first, served(site) as second:
        assert first.restores.holding and second.restores.holding
        await first.restores.confirm("operator", {})
        await second.state.refresh()
        assert not second.restores.holding
    async with served(other) as late:
        assert not late.restores.holding


async def test_a_database_that_is_restored_while_in_use_is_held(sqlite_site, kept):
    def copy(source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)

    async with served(sqlite_site) as store:
        waiting = await pending(store)
        running, body = asking(request_id="ran")
        await store.ledger.begin(running, body)
        copy(sqlite_site.home / "toolcell.db", kept)
        await store.ledger.finish(ended(running))
        assert not store.restores.holding
        copy(kept, sqlite_site.home / "toolcell.db")
        await store.ledger.record_event("any", "", {})
        with pytest.raises(RequestError, match="confirm-restore"):
            store.restores.refuse_if_holding()
        await store.ledger.recover()
        found = await store.ledger.find_request("ada", "", "ran")
        assert found.call.outcome == call_pb2.OUTCOME_UNKNOWN

        async def waits_no_more():
            return (
                await store.ledger.get(waiting.call_id)
            ).call.outcome == call_pb2.OUTCOME_UNKNOWN

        await until(waits_no_more)
        assert store.restores.holding


async def test_a_state_folder_that_is_renamed_or_loses_its_bookmarks_goes_on(sqlite_site, kept):
    async with served(sqlite_site) as store:
        await pending(store)
    moved = Site(sqlite_site.home.rename(kept), f"sqlite:///{kept}/toolcell.db")
    for _ in range(2):
        async with served(moved) as store:
            assert not store.problem and await store.ledger.count_pending() == 1
        forget_bookmarks(moved)


async def test_a_copy_that_is_served_beside_its_original_leaves_it_alone(sqlite_site, kept):
    copy = Site(kept, f"sqlite:///{kept}/toolcell.db")
    async with served(sqlite_site) as original:
        back_up(driver_for(sqlite_site.url), sqlite_site.home / "keys", kept, with_secrets=True)
        async with served(copy) as first, served(copy) as second:
            assert first.restores.label == second.restores.label != original.restores.label
    async with served(sqlite_site) as again:
        assert again.restores.label == original.id and not again.restores.holding


async def test_an_operator_can_report_a_restore_that_left_no_sign(site):
    async with served(site) as store:
        await pending(store)
        assert not store.restores.holding
        await Restores(store).ReportRestore(restores_pb2.ReportRestoreRequest(), OPERATOR)
        assert store.restores.holding and await store.ledger.count_pending() == 0
    assert events(site, "store.restored")[0]["signs"] == ["operator says so"]
