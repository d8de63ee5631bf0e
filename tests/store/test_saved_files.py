"""Saved workspaces in the store: who holds each, who can name it, and when it goes."""

import asyncio
import time

from tests.store.test_blobs import ADA, backend_of, files_of, held, listed_chunks
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.store.saved_files import ARCHIVE, SNAPSHOT, WORKSPACE, Saved, Usage


async def save(store, workspace_id, data=b"one", expires=None):
    files = files_of({ARCHIVE: data})
    saved = Saved(
        workspace_id,
        opened=time.time_ns(),
        expires=expires or time.time_ns() + 10**12,
        caller=ADA.name,
        blob_id=await store.blobs.put(ADA, files),
        size=files.size,
        sha256=files.describe(content=False)[0].sha256,
    )
    return await store.saved_files.save_workspace(saved)


async def contents(store, workspace_id):
    saved = await store.saved_files.get(WORKSPACE, workspace_id, ADA)
    return b"".join([data async for _, data in store.blobs.read(saved.blob_id, [saved.archive])])


async def test_only_its_owner_can_find_or_delete_a_saved_workspace(store, site):
    await save(store, "w")
    saved, chunks = store.saved_files, listed_chunks(site)
    for other in (Caller("bo"), Caller("ada", end_user="bo")):
        assert await saved.get(WORKSPACE, "w", other) is None
        assert await saved.page(WORKSPACE, other, (0, ""), 10) == []
        await saved.delete(WORKSPACE, "w", other)
    assert await saved.get(SNAPSHOT, "w", ADA) is None
    assert (await contents(store, "w"), await saved.usage(ADA)) == (b"one", Usage(1, 0, 3))
    await saved.delete(WORKSPACE, "w", ADA)
    await store.apply_retention()
    assert (await saved.holder("w"), held(site, chunks)) == (None, {})


async def test_of_replicas_that_ask_together_only_one_holds_it(site):
    async with site.open() as one, site.open() as other:
        await save(one, "w")
        assert await other.saved_files.hold("w") == one.instance_id
        assert not await save(other, "w", b"two")
        for _ in range(10):
            await asyncio.gather(*(each.saved_files.let_go("w") for each in (one, other)))
            assert await one.saved_files.holder("w") == ""
            holders = await asyncio.gather(*(each.saved_files.hold("w") for each in (one, other)))
            running = [await each.saved_files.mark_running("w") for each in (one, other)]
            assert len(set(holders)) == 1 and running.count(True) == 1


async def test_a_holder_that_lost_its_lease_knows_it_and_cannot_overwrite_the_next(site):
    async with site.open() as one, site.open() as other:
        await save(one, "w")
        site.sql("UPDATE instances SET live = 0 WHERE id = ?", one.instance_id)
        assert await other.saved_files.hold("w") == other.instance_id
        assert (await other.saved_files.get(WORKSPACE, "w", ADA)).ran_since
        assert not await save(one, "w", b"stale")
        assert (one.saved_files.lease_losses, other.saved_files.lease_losses) == (1, 0)
        assert await save(other, "w", b"two")
        await other.apply_retention()
        assert await contents(other, "w") == b"two"
        assert site.sql("SELECT count(*) FROM blobs WHERE expires IS NULL") == [(1,)]


async def test_an_expired_workspace_is_deleted_unless_it_is_running(store, site):
    await save(store, "w", expires=1)
    await store.apply_retention()
    chunks = list(held(site))
    assert chunks and await store.saved_files.holder("w") == store.instance_id
    await store.saved_files.let_go("w")
    assert await store.saved_files.get(WORKSPACE, "w", ADA) is None
    await store.apply_retention()
    assert held(site, chunks) == {}


async def test_verify_reads_saved_files(store, site):
    await save(store, "w")
    report = site.verify(outside=False)
    assert (report.problems, report.files) == ([], 1)
    with backend_of(site) as backend:
        backend.delete(listed_chunks(site))
    assert "saved workspace or snapshot w" in site.verify(outside=False).problems[0].reason
