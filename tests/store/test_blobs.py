"""The blob store, on SQLite's folder and on PostgreSQL's table."""

import asyncio
import base64
import hashlib
import json
import random
import shutil
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.store.calls import Site, asking, ended, exported
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store import keys
from toolcell_runtime.store.blobs import chunking, writing
from toolcell_runtime.store.blobs.placement import folder_beside, open_backend
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.restore.backup import back_up
from toolcell_runtime.store.verification.sources import verify_export

ADA = Caller("ada")
BIG = random.Random(1).randbytes(6 * MIB)
MIXED = {"a/empty": b"", "note.txt": b"my plain text", "big.bin": BIG, "zeros": bytes(3 * MIB)}


def files_of(contents):
    files = Files(sys.maxsize)
    for path, data in contents.items():
        files.add(path, data)
    return files


def contents_of(files):
    return {file.path: file.content for file in files.describe(content=True)}


async def call_with(store, contents, caller=ADA, sensitive=()):
    """Records a call that was sent these files, and returns its id."""
    files, (intent, body) = files_of(contents), asking(sensitive=sensitive)
    body.blob_id = await store.blobs.put(caller, files)
    body.request.files.extend(files.describe(content=False))
    await store.ledger.begin(intent, body)
    await store.ledger.finish(ended(intent))
    return intent.call_id


async def sent_to(store, call_id):
    body = (await store.ledger.get(call_id)).body
    return contents_of(await store.blobs.load(body.blob_id, body.request.files))


def backend_of(site, bucket=None):
    [(store_id,)] = site.sql("SELECT id FROM store")
    return closing(open_backend(driver_for(site.url), store_id, bucket))


def listed_chunks(site):
    return [chunk_id for (chunk_id,) in site.sql("SELECT id FROM chunks ORDER BY size")]


def held(site, ids=None):
    """What is really in the folder or the table."""
    with backend_of(site) as backend:
        return backend.read(ids or listed_chunks(site))


def held_bytes(site):
    return sum(map(len, held(site).values()))


async def erase(store, site, call_id):
    site.sql(
        "DELETE FROM bodies WHERE entry = (SELECT entry FROM calls WHERE call_id = ?)", call_id
    )
    await store.apply_retention()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0, 1, 65_535, 65_536, MIB, MIB + 1, 2_500_000]), max_size=5))
def test_chunks_hold_the_bytes_in_order_and_none_is_too_large(sizes):
    contents = {f"f{at}": BIG[at : at + size] for at, size in enumerate(sizes)}
    chunks = list(chunking.chunks_of(files_of(contents), seed=7))
    assert b"".join(chunks) == b"".join(contents.values())
    assert all(0 < len(chunk) <= chunking.MAX_CHUNK_BYTES for chunk in chunks)


async def test_files_come_back_whole_and_are_stored_encrypted(store, site):
    assert await sent_to(store, await call_with(store, MIXED)) == MIXED
    stored = b"".join(held(site).values())
    assert b"my plain text" not in stored and BIG[:32] not in stored
    assert site.sql("SELECT max(length(data)) FROM bodies")[0][0] < 1000
    report = site.verify(outside=False)
    assert (report.problems, report.files) == ([], 4)


async def test_a_file_is_stored_once_for_its_owner_and_again_for_another(store, site):
    await asyncio.gather(*(call_with(store, {f"n{n}": b"x" * n, "f": BIG}) for n in range(4)))
    await call_with(store, {"f": BIG}, Caller("ada", end_user="Bo"))
    await call_with(store, {"f": BIG}, Caller("ada", end_user="bo"))
    assert 2 * len(BIG) < held_bytes(site) < 2.01 * len(BIG)
    owners = site.sql("SELECT caller, end_user, sum(size) FROM chunks GROUP BY 1, 2 ORDER BY 2")
    bo = (await store.people.find("bo")).pseudonym
    assert owners == [("ada", "", len(BIG) + 6), ("ada", bo, len(BIG))]


async def test_small_changes_anywhere_in_a_file_cost_a_chunk_each(store, site):
    data = BIG
    for at in range(0, len(BIG) + 1, len(BIG) // 8):
        data = data[:at] + b"x" + data[at:]
        await call_with(store, {"log": data})
    assert held_bytes(site) < 3 * len(BIG)


async def test_many_small_files_share_a_few_chunks(store, site):
    small = {f"src/{n}.py": BIG[n * 500 : n * 500 + 500] for n in range(1000)}
    assert await sent_to(store, await call_with(store, small)) == small
    assert len(listed_chunks(site)) < 10


async def test_erasing_one_call_keeps_another_and_erasing_both_leaves_nothing(store, site):
    first, second = await call_with(store, MIXED), await call_with(store, {"same": BIG})
    ids = listed_chunks(site)
    await erase(store, site, first)
    assert await sent_to(store, second) == {"same": BIG}
    assert sum(map(len, held(site, ids).values())) < 1.01 * len(BIG)
    await erase(store, site, second)
    assert held(site, ids) == {}
    for table in ("blobs", "blob_chunks", "chunks"):
        assert site.sql(f"SELECT count(*) FROM {table}") == [(0,)]


async def test_retention_erases_files_with_their_bodies(site):
    async with site.open(body_days=1e-9) as store:
        await call_with(store, MIXED)
        ids = listed_chunks(site)
        await store.apply_retention()
    assert ids and held(site, ids) == {}
    assert site.verify().problems == []


async def test_a_blob_that_no_record_came_to_name_is_deleted_in_time(store, site):
    await store.blobs.put(ADA, files_of({"a": b"1"}))
    await store.blobs.delete_unused()
    [chunk] = held(site)
    site.sql("UPDATE blobs SET expires = expires - ?", 86_400 * 10**9)
    await store.blobs.delete_unused()
    assert held(site, [chunk]) == {}


async def test_two_replicas_can_store_and_delete_the_same_content_at_once(site):
    contents = {"f": BIG[: MIB // 2]}

    async def churn(store):
        for _ in range(15):
            files = files_of(contents)
            blob_id = await store.blobs.put(ADA, files)
            loaded = await store.blobs.load(blob_id, files.describe(content=False))
            assert contents_of(loaded) == contents
            await store.blobs.release(blob_id)
            await store.blobs.delete_unused()

    async with site.open() as one, site.open() as other:
        await asyncio.gather(churn(one), churn(other))
        await one.blobs.delete_unused()
    assert listed_chunks(site) == []


async def test_a_retired_key_destroys_only_the_files_from_before_the_rotation(site):
    folder = site.home / "keys"
    async with site.open() as store:
        old = await call_with(store, {"f": BIG})
        body = (await store.ledger.get(old)).body
        [old_key] = keys.BodyKeys(folder).keys
        keys.rotate_body_key(folder)
        await store.keyring.refresh()
        new = await call_with(store, {"f": BIG})
        assert await sent_to(store, old) == {"f": BIG}
    (folder / keys.BODY_KEYS).write_text((folder / keys.BODY_KEYS).read_text().split()[0])
    async with site.open(retired_body_keys=[old_key]) as store:
        assert await sent_to(store, new) == {"f": BIG}
        assert await store.blobs.load(body.blob_id, body.request.files) is None


@pytest.mark.parametrize("damage", ["removed", "changed", "reordered", "set to expire"])
async def test_verify_names_the_call_whose_files_were_damaged(store, site, damage):
    call_id, ids = await call_with(store, {"f": BIG[: 2 * MIB]}), listed_chunks(site)
    assert site.verify(outside=False).problems == []
    with backend_of(site) as backend:
        if damage == "reordered":
            site.sql("UPDATE blob_chunks SET position = 1000 WHERE position = 0")
        elif damage == "set to expire":
            site.sql("UPDATE blobs SET expires = ?", 2**62)
        else:
            backend.delete(ids[:1])
        if damage == "changed":
            backend.write({ids[0]: backend.read(ids[1:2])[ids[1]]})
    [problem] = site.verify(outside=False).problems
    assert "files" in problem.reason and problem.chain == store.instance_id
    if damage != "set to expire":
        with pytest.raises(RequestError, match="Stored data"):
            await sent_to(store, call_id)


async def test_a_lost_chunk_is_written_again_when_its_content_is_next_sent(store, site):
    first = await call_with(store, {"f": BIG})
    with backend_of(site) as backend:
        backend.delete(listed_chunks(site))
    second = await call_with(store, {"f": BIG})
    assert await sent_to(store, first) == await sent_to(store, second) == {"f": BIG}


async def test_an_export_holds_the_files_unless_the_call_is_sensitive(store, site):
    await call_with(store, MIXED)
    await call_with(store, {"card.txt": b"4242"}, sensitive=["/expression"])
    path = await exported(store, site.home / "export.jsonl", bodies=True)
    lines, found = path.read_text().splitlines(), {}
    for line in map(json.loads, lines):
        if line["type"] == "file":
            found[line["path"]] = found.get(line["path"], b"") + base64.b64decode(line["data"])
    assert found == {path: data for path, data in MIXED.items() if data}
    report = verify_export(path, site.public_keys)
    assert (report.problems, report.files) == ([], 3)

    at = next(at for at, line in enumerate(lines) if line.startswith('{"type":"file"'))
    lines[at] = json.dumps(json.loads(lines[at]) | {"data": "A" * 20})
    path.write_text("\n".join(lines))
    assert "recorded hash" in verify_export(path, site.public_keys).problems[0].reason
    without = await exported(store, site.home / "bare.jsonl")
    assert '"type":"file"' not in without.read_text()


async def test_a_backup_holds_the_files_and_deletion_waits_for_it(sqlite_site, tmp_path):
    site, driver = sqlite_site, driver_for(sqlite_site.url)
    async with site.open() as store:
        call_id = await call_with(store, MIXED)
        back_up(driver, site.home / "keys", tmp_path / "backup", with_secrets=True)
        ids = listed_chunks(site)
        with folder_beside(driver, store.id).without_deletions():
            await erase(store, site, call_id)
            assert len(held(site, ids)) == len(ids)
        await store.blobs.delete_unused()
        assert held(site, ids) == {}
    copy = Site(tmp_path / "backup", f"sqlite:///{tmp_path}/backup/toolcell.db")
    report = copy.verify(outside=False)
    assert (report.problems, report.files) == ([], 4)
    shutil.rmtree(copy.home / "blobs")
    assert "blobs folder" in copy.verify(outside=False).problems[0].reason


async def test_a_large_file_has_larger_chunks_and_is_read_in_pieces_of_one_mib(store, site):
    data = random.Random(2).randbytes(chunking.LARGE_FILE_BYTES + 1)
    files = files_of({"small": b"first", "large": data})
    described = files.describe(content=False)
    assert described[1].sha256 == hashlib.sha256(data).hexdigest()
    blob_id = await store.blobs.put(ADA, files)
    pieces = [piece async for _, piece in store.blobs.read(blob_id, described)]
    assert b"".join(pieces) == b"first" + data and max(map(len, pieces)) == MIB
    assert len(listed_chunks(site)) < 45
    await store.blobs.put(ADA, files_of({"large": data[:999] + b"x" + data[999:]}))
    assert held_bytes(site) < 1.5 * len(data)


async def test_one_batch_that_fails_fails_the_put_and_leaves_no_chunk(store, site, monkeypatch):
    write_batch, numbers = writing.Upload.write_batch, iter(range(999))

    def fail_the_second(*arguments):
        if next(numbers) == 1:
            raise OSError("No space left on device")
        write_batch(*arguments)

    monkeypatch.setattr(writing, "BATCH_BYTES", MIB)
    monkeypatch.setattr(writing.Upload, "write_batch", fail_the_second)
    with pytest.raises(RequestError, match="cannot be stored"):
        await store.blobs.put(ADA, files_of({"f": BIG + BIG[::-1]}))
    chunks = listed_chunks(site)
    assert 0 < len(held(site, chunks)) < len(chunks)
    await store.apply_retention()
    assert (listed_chunks(site), held(site, chunks)) == ([], {})
