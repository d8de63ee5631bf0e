"""Entries with correct hashes that are added to a chain after its runtime has stopped."""

import time
from hashlib import sha256

import pytest

from tests.store.calls import exported, first_problem, run
from toolcell.v1 import record_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store.database.chain import entry_id, link
from toolcell_runtime.store.verification.sources import verify_export


def append(site, number=1):
    """Returns the new entry's chain and sequence. Every table agrees with it."""
    sql = "SELECT id, sequence, head FROM instances WHERE number = ?"
    [(chain, last, head)] = site.sql(sql, number)
    place, now = {"chain": chain, "sequence": last + 1}, time.time_ns()
    data = record_pb2.Entry(**place, time_unix_nano=now, event={"kind": "x"}).SerializeToString()
    head = link(head, sha256(data).digest())
    site.sql("INSERT INTO entries VALUES (?, ?, ?, ?)", entry_id(number, last + 1), now, head, data)
    site.sql("UPDATE instances SET sequence = ?, head = ? WHERE number = ?", last + 1, head, number)
    return chain, last + 1


def unsign(site):
    site.sql("UPDATE instances SET checkpoint = '', checkpointed = 0 WHERE number = 1")


@pytest.fixture
async def closed(site):
    async with site.open() as store:
        await run(store)
    assert site.verify().problems == []
    return store


async def test_an_added_entry_fails_and_no_later_runtime_signs_it(site, closed, tmp_path):
    added = append(site)
    assert first_problem(site.verify(outside=False)) == added
    async with site.open() as later:
        path = await exported(later, tmp_path / "export")
    for report in site.verify(outside=False), verify_export(path, site.public_keys):
        assert first_problem(report) == added and "had closed it" in report.problems[0].reason


def test_without_the_stored_checkpoint_an_outside_one_shows_it(site, closed):
    unsign(site)
    added = append(site)
    assert first_problem(site.verify()) == added
    report = site.verify(outside=False)  # Now it cannot be told from a crash.
    assert (report.problems, report.signed) == ([], 0)


async def test_without_any_checkpoint_a_later_chain_shows_it(site, closed):
    async with site.open() as later:
        await run(later)
    unsign(site)
    added = append(site)
    assert first_problem(site.verify(outside=False)) == added


async def test_the_unsigned_entries_of_a_runtime_that_crashed_are_no_failure(site, monkeypatch):
    async with site.open() as store:
        await store.checkpoints.publish()
        await run(store)
        monkeypatch.setattr(store.checkpoints, "close_chain", store.tidy)
    report = site.verify()
    assert (report.problems, report.entries - report.signed) == ([], 2)


async def test_a_runtime_adds_nothing_to_its_closed_chain(site):
    async with site.open() as store:
        await store.checkpoints.close_chain()
        with pytest.raises(RequestError, match="stopping"):
            await run(store)
        site.sql("UPDATE instances SET live = 0")  # Joining again must not add its event.
    assert site.verify().problems == []
