"""Retention, keys, checkpoints and backups."""

import asyncio
import json
import shutil
import subprocess

import pytest

from tests.postgres import program
from tests.store.calls import Site, asking, ended, exported, pending, run, until
from tests.store.test_conversations import append
from tests.store.test_state_and_spans import span
from toolcell.v1 import audit_pb2, call_pb2
from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.store import RequestExists, StoreConfig, keys, open_store
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.restore.backup import back_up
from toolcell_runtime.store.verification.sources import verify_export

INSTANT = 1e-12


async def test_retention_erases_ended_calls_bodies_and_the_ledger_still_verifies(site, tmp_path):
    async with site.open() as first, site.open() as second:
        old = [await run(store, request_id=f"{n}") for n, store in enumerate([first, second] * 60)]
        waiting = await pending(first)
        await append(first, 0, b"hello")
    async with site.open(body_days=1, conversation_days=1) as store:
        await store.apply_retention()
        assert (await store.ledger.get(old[0].call_id)).body
        assert site.sql("SELECT count(*) FROM conversation_entries") == [(1,)]
    async with site.open(body_days=INSTANT, conversation_days=INSTANT) as store:
        await store.apply_retention()
        stored = await store.ledger.get(old[-1].call_id)
        assert (stored.body, stored.erased, stored.call.outcome) == (
            None,
            True,
            call_pb2.OUTCOME_OK,
        )
        request = audit_pb2.GetRecordRequest(call_id=old[0].call_id)
        assert (await Audit(store.audit).GetRecord(request, None)).erased
        assert not (await store.ledger.get(waiting.call_id)).erased
        with pytest.raises(RequestExists):
            await run(store, request_id="0")
        path = await exported(store, tmp_path / "export.jsonl", bodies=True)
    assert site.sql("SELECT count(*) FROM conversation_entries") == [(0,)]
    report = site.verify()
    assert (report.problems, report.erased_bodies, report.bodies) == ([], 240, 2)
    assert not verify_export(path, site.public_keys, []).problems


async def test_retention_keeps_the_record_of_a_paused_script(site):
    async with site.open(body_days=INSTANT) as store:
        script, body = asking(tool="run_script")
        await store.ledger.begin(script, body)
        inner = await run(store, parent_call_id=script.call_id)
        await store.ledger.finish(ended(script, call_pb2.OUTCOME_PENDING_APPROVAL, attempts=1))
        await store.apply_retention()
        assert (await store.ledger.get(inner.call_id)).erased
        assert not (await store.ledger.get(script.call_id)).erased


async def test_spans_are_limited_by_count_and_by_age(site):
    async with site.open(max_spans=10) as store:
        await store.spans.add([span(f"{n}") for n in range(250)])
        await store.apply_retention()
        assert [t.trace_id for t in await store.spans.recent()] == [f"{249 - n}" for n in range(10)]
    async with site.open(span_days=INSTANT) as store:
        await store.apply_retention()
        assert await store.spans.recent() == []


async def test_checkpoints_go_out_on_a_schedule_to_the_file_the_log_and_a_sink(site, caplog):
    caplog.set_level("INFO", "toolcell_runtime.store")
    async with site.open(checkpoint_seconds=0.1) as store:
        sent = []
        store.checkpoints.send_to(sent.append)
        await run(store)

        async def covered():
            return not site.verify().uncovered

        await until(covered)
        count = len(sent)
        await store.checkpoints.publish()
        assert len(sent) == count, "an unchanged chain was signed again"
    assert site.outside.read_text().splitlines() == sent
    assert [record.fields["checkpoint"] for record in caplog.records] == sent
    assert json.loads(sent[-1])["chain"] == store.instance_id


async def test_a_checkpoint_file_that_cannot_be_written_stops_the_start(sqlite_site):
    with pytest.raises(SetupError, match="checkpoint_file"):
        async with sqlite_site.open(checkpoint_file=sqlite_site.home / "absent/file"):
            pass


async def test_bodies_stay_readable_across_a_rotation_that_one_replica_meets_first(site):
    async with site.open() as old:
        before = await run(old)
        new_id = keys.rotate_body_key(site.home / "keys")
        async with site.open() as new:
            after = await run(new)
            for store in (old, new):
                assert all([(await store.ledger.get(i.call_id)).body for i in (before, after)])
    [(newest,)] = site.sql("SELECT data FROM bodies ORDER BY entry DESC LIMIT 1")
    assert newest[1:9].hex() == new_id and not site.verify().problems


@pytest.mark.parametrize("has_other_keys", [True, False])
async def test_a_replica_without_the_body_key_is_refused(has_other_keys, site):
    async with site.open() as store:
        intent = await run(store)
    [lost] = store.database.keys.keys
    other = site.home / "other"
    if has_other_keys:
        keys.make_missing(other)
    with pytest.raises(SetupError, match=lost):
        async with site.open(keys=other):
            pass
    async with site.open(keys=other, retired_body_keys=[lost]) as store:
        assert (await store.ledger.get(intent.call_id)).erased


async def test_postgres_needs_a_keys_folder(postgres_site):
    with pytest.raises(SetupError, match="keygen"):
        async with open_store(StoreConfig(url=postgres_site.url), postgres_site.home):
            pass


async def test_key_and_url_files_saved_with_a_bom_and_crlf_work(site):
    async with site.open() as store:
        intent = await run(store)
    (site.home / "url").write_text(site.url + "\n")
    for path in [site.home / "url", *(site.home / "keys").iterdir()]:
        text = path.read_text().upper() if path.name == "body.keys" else path.read_text()
        path.write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    async with site.open(url="", url_file=site.home / "url") as store:
        assert (await store.ledger.get(intent.call_id)).body
    assert not site.verify().problems


async def test_a_backup_taken_under_load_restores_and_verifies(site, server, tmp_path):
    restored = Site(tmp_path / "restored", f"sqlite:///{tmp_path}/restored/toolcell.db")

    def copy():
        if site.url.startswith("sqlite"):
            return back_up(
                driver_for(site.url), site.home / "keys", restored.home, with_secrets=True
            )
        _, options = site.url.split("?")
        restored.url = f"{server.create_database()}?{options}"
        dump = subprocess.check_output(
            [program("pg_dump"), "-n", options.split("%3D")[1], site.url]
        )
        subprocess.run([program("psql"), "-q", restored.url], input=dump, check=True)
        return shutil.copytree(site.home / "keys", restored.home / "keys")

    async with site.open() as store:
        intent = await run(store)
        await store.checkpoints.publish()
        copying = asyncio.create_task(asyncio.to_thread(copy))
        while not copying.done():
            await run(store)
            await asyncio.sleep(0.01)
        await copying
    assert not restored.verify(outside=False).problems
    async with restored.open() as again:
        assert again.id == store.id
        assert (await again.ledger.get(intent.call_id)).call.result_json == '{"value":42}'
        later, body = asking()
        await again.ledger.settle(later, body, ended(later, call_pb2.OUTCOME_DENIED))
    assert not restored.verify().problems


def test_sealed_data_opens_across_reseeding_and_only_whole_and_in_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_MESSAGES_PER_SEED", 2)
    keys.make_missing(tmp_path)
    ring = keys.BodyKeys(tmp_path)
    sealed = [ring.seal(b"body", b"here") for _ in range(7)]
    assert len({data[:25] for data in sealed}) == 3
    assert {keys.BodyKeys(tmp_path).open(data, b"here") for data in sealed} == {b"body"}
    cuts = [(sealed[0][:size], b"here") for size in range(len(sealed[0]))]
    for data, place in [(sealed[0], b"there"), *cuts]:
        with pytest.raises(RequestError):
            ring.open(data, place)
