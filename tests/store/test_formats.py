import gzip
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.store import formats
from tests.store.archiving import reading, together
from tests.store.calls import ODD, Site, run
from tests.store.test_audit import listed, shown
from tests.store.test_blobs import sent_to
from tests.store.test_conversations import read
from tests.store.test_erasure import refused
from tests.store.test_saved_files import contents
from toolcell_runtime.core.paging import LATEST
from toolcell_runtime.store import body_sizes, schema
from toolcell_runtime.store.usage import UsageFilter
from toolcell_runtime.store.verification.sources import verify_export


def schema_of(path):
    with closing(sqlite3.connect(path)) as db:
        return sorted(db.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL"))


async def check_people(store):
    for name, request_id in (("Cy", "archived"), ("Zelda", "erased")):
        await refused("REQUEST_ID_USED", run(store, end_user=name, request_id=request_id))
    erased = await store.ledger.get("0e")
    assert erased.erased and erased.intent.end_user.startswith("person-")
    events = await store.audit.events((LATEST, LATEST), 99)
    account = await store.people.sign_in(*formats.ACCOUNT)
    assert f"Wen ({account})" in {entry.event.actor for _, entry in events}


@pytest.mark.parametrize("revision", [f"{n + 1:04}" for n in range(int(schema.REVISION))])
async def test_a_store_of_each_format_opens_whole_and_verifies(revision, tmp_path, migrated_file):
    home = shutil.copytree(formats.FOLDER / revision, tmp_path / "home")
    (home / "toolcell.db").write_bytes(gzip.decompress((home / "toolcell.db.gz").read_bytes()))
    site = Site(home, f"sqlite:///{home}/toolcell.db")
    async with site.open(span_days=36_500) as store:
        paid = await store.ledger.find_request("ada", ODD, "first")
        assert (paid.intent, paid.body) == (formats.PAID, formats.PAID_BODY)
        assert (paid.call, paid.sensitive) == (formats.PAID_CALL, ("/receipt",))
        assert paid.approval == formats.APPROVAL
        [waiting] = await store.ledger.list_open(pending=True)
        assert (waiting.intent, waiting.body) == (formats.WAITING, formats.WAITING_BODY)
        assert await store.ledger.decide(waiting.intent.call_id, formats.APPROVAL, None)
        version = (await shown(store, formats.PAID)).tool_version
        assert (version.grant_json, version.sources) == ("{}", {"pay.proto": ODD})
        assert await store.state.all() == {"tokens": {ODD: {"role": "agent"}}}
        assert await store.spans.trace(formats.SPAN.trace_id) == [formats.SPAN]
        assert (await read(store)).entries == formats.TURNS
        assert await listed(store, end_user=ODD) == [formats.PAID.call_id]
        if has_blobs := revision >= "0004":
            assert await sent_to(store, "0c") == formats.FILES
            assert await contents(store, "w") == b"one"
        assert await listed(store, min_seconds=1) == ["0c"] * (revision >= "0007")
        if revision >= "0009":
            wanted = UsageFilter(formats.USAGE_DAY, formats.USAGE_DAY)
            [(who, totals)] = await store.usage.report(wanted, ["end_user"], 9)
            assert (who, totals.calls) == ({"end_user": "bo"}, 2)
            assert await listed(store, host=formats.HOST) == ["0c"]
            await check_people(store)
        [(in_bodies,)] = site.sql("SELECT sum(length(data)) FROM bodies")
        assert (await store.database.read(body_sizes.totals)).total() == in_bodies
        await run(store)
    report = site.verify()
    if revision >= "0009":
        report = together(site, home / "archive.jsonl", report=report)
        with reading(site, home / "archive.jsonl") as archive:
            shown_again = archive.record("0d")
        assert shown_again.record.intent.end_user == "Cy" and "42" in shown_again.call.result_json
    assert (report.problems, report.uncovered, report.chains) == ([], [], 3)
    old = [formats.FOLDER / revision / "checkpoints.jsonl"]
    report = verify_export(home / "export.jsonl", site.public_keys, old)
    assert (report.problems, report.uncovered, report.bodies) == ([], [], 4 if has_blobs else 2)
    assert schema_of(home / "toolcell.db") == schema_of(migrated_file), "a migration is missing"
