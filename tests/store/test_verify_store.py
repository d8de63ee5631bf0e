"""Each test changes a store as someone with access to its database could."""

import asyncio
import json
import tracemalloc
from functools import partial
from hashlib import sha256

import pytest

from tests.store.calls import exported, first_problem, pending, run
from toolcell.v1 import audit_pb2, call_pb2, record_pb2
from toolcell_runtime.store import keys
from toolcell_runtime.store.database.chain import entry_id, link
from toolcell_runtime.store.verification.report import Uncovered
from toolcell_runtime.store.verification.sources import verify_export

# The first chain: two key events, then an intent and an outcome for each of six calls.
LENGTH = 14
INTENT = 7


def at(sequence):
    return entry_id(1, sequence)


@pytest.fixture
async def chain(site):
    """The first of two chains. It has checkpoints at entries 6, 10 and 14."""
    async with site.open() as store:
        for _ in range(3):
            await run(store)
            await run(store, caller="bob")
            await store.checkpoints.publish()
    async with site.open() as second:
        await pending(second)
    return store.instance_id


def edit(site, sequence):
    [(data,)] = site.sql("SELECT data FROM entries WHERE id = ?", at(sequence))
    entry = record_pb2.Entry.FromString(data)
    entry.intent.caller = "eve"
    site.sql("UPDATE entries SET data = ? WHERE id = ?", entry.SerializeToString(), at(sequence))


def cut(site, after):
    """Leaves the store consistent with itself."""
    site.sql("DELETE FROM entries WHERE id > ? AND id <= ?", at(after), at(LENGTH))
    site.sql("DELETE FROM calls WHERE entry > ? AND entry <= ?", at(after), at(LENGTH))
    site.sql("DELETE FROM bodies WHERE entry > ? AND entry <= ?", at(after), at(LENGTH))
    site.sql(
        "UPDATE instances SET sequence = ?, checkpoint = '', checkpointed = 0,"
        " head = coalesce((SELECT hash FROM entries WHERE id = ?), head) WHERE number = 1",
        *(after, at(after)),
    )


def remove_second_chain(site):
    for table, column in [("entries", "id"), ("bodies", "entry"), ("calls", "entry")]:
        site.sql(f"DELETE FROM {table} WHERE {column} > ?", at(LENGTH))
    site.sql("DELETE FROM instances WHERE number = 2")


def test_an_untouched_store_verifies_and_is_covered(site, chain):
    report = site.verify()
    assert (report.problems, report.uncovered, report.chains) == ([], [], 2)
    assert (report.entries, report.covered, report.bodies) == (LENGTH + 2, LENGTH + 2, LENGTH)


def test_an_edit_is_named(site, chain):
    edit(site, INTENT)
    assert first_problem(site.verify()) == (chain, INTENT)


def test_a_deletion_is_named(site, chain):
    site.sql("DELETE FROM entries WHERE id = ?", at(INTENT))
    assert first_problem(site.verify()) == (chain, INTENT)


def test_a_reordering_is_named(site, chain):
    for old, new in [(at(INTENT), 0), (at(INTENT + 2), at(INTENT)), (0, at(INTENT + 2))]:
        site.sql("UPDATE entries SET id = ? WHERE id = ?", new, old)
    assert first_problem(site.verify()) == (chain, INTENT)


def test_a_cut_off_tail_is_named_against_an_outside_checkpoint(site, chain):
    cut(site, after=10)
    assert first_problem(site.verify()) == (chain, 11)
    assert first_problem(site.verify(outside=False)) == (chain, 11)  # The next chain saw it.
    remove_second_chain(site)
    assert (chain, 11) in [(each.chain, each.sequence) for each in site.verify().problems]
    alone = site.verify(outside=False)
    assert not alone.problems and Uncovered(chain, 1, 10) in alone.uncovered


def test_a_deleted_chain_is_named_against_an_outside_checkpoint(site, chain):
    cut(site, after=0)
    site.sql("DELETE FROM instances WHERE number = 1")
    assert first_problem(site.verify()) == (chain, 1)
    assert first_problem(site.verify(outside=False)) == (chain, 1)


def test_a_rewrite_with_fresh_hashes_is_narrowed_to_two_checkpoints(site, chain):
    edit(site, INTENT)
    site.sql("UPDATE calls SET caller = 'eve' WHERE entry = ?", at(INTENT))
    previous = bytes(32)
    for id_, data in site.sql("SELECT id, data FROM entries WHERE id <= ? ORDER BY id", at(LENGTH)):
        previous = link(previous, sha256(data).digest())
        site.sql("UPDATE entries SET hash = ? WHERE id = ?", previous, id_)
    report = site.verify()
    assert first_problem(report) == (chain, 7) and "entry 10" in report.problems[0].reason
    site.sql("UPDATE instances SET checkpoint = '', checkpointed = 0")
    site.sql("UPDATE instances SET head = ? WHERE number = 1", previous)
    [problem] = site.verify(outside=False).problems
    assert problem.chain == chain and "entry 14 contradicts the chain" in problem.reason


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE calls SET caller = 'eve' WHERE entry = ?",
        "DELETE FROM calls WHERE entry = ?",
        "DELETE FROM bodies WHERE entry = ?",
        "UPDATE bodies SET data = (SELECT data FROM bodies ORDER BY entry LIMIT 1) WHERE entry = ?",
    ],
)
def test_a_change_to_what_readers_see_is_named(change, site, chain):
    site.sql(change, at(INTENT))
    assert first_problem(site.verify()) == (chain, INTENT)


def test_an_outcome_changed_for_searches_is_named(site, chain):
    site.sql("UPDATE calls SET outcome = ? WHERE entry = ?", call_pb2.OUTCOME_DENIED, at(INTENT))
    assert first_problem(site.verify()) == (chain, INTENT + 1)


def test_a_chain_hidden_from_exports_is_noticed(site, chain):
    site.sql("DELETE FROM instances WHERE number = 1")
    assert "no known chain" in str(site.verify(outside=False).problems)


def test_a_filter_counts_only_its_calls_but_checks_whole_chains(site, chain):
    wanted = audit_pb2.RecordFilter(caller="bob")
    report = site.verify(outside=False, wanted=wanted)
    assert (report.problems, report.bodies) == ([], 6)
    assert [gap.chain for gap in report.uncovered] == [chain]
    edit(site, INTENT)
    assert first_problem(site.verify(wanted=wanted)) == (chain, INTENT)


async def test_a_store_in_use_verifies_and_says_what_is_not_yet_covered(site, store):
    intent = await pending(store)
    await store.checkpoints.publish()
    await store.ledger.decide(intent.call_id, record_pb2.Approval(approved=True), None)
    report = site.verify()
    assert (report.problems, report.uncovered) == ([], [Uncovered(store.instance_id, 5, 5)])


async def test_checkpoints_verify_across_a_rotation_with_both_public_keys(site):
    async with site.open() as store:
        await run(store)
    old = site.public_keys
    new = keys.rotate_signing_key(site.home / "keys")
    async with site.open() as store:
        await run(store)
    assert set(site.public_keys) == {*old, new} and not site.verify().problems
    (site.home / "keys/public.pem").write_text("".join(map(keys.public_pem, old.values())))
    assert new in site.verify().problems[0].reason


def test_a_forged_checkpoint_is_refused(site, chain):
    site.outside.write_text(site.outside.read_text().replace('"sequence":6', '"sequence":5'))
    assert "line 1 has a wrong signature" in site.verify().problems[0].reason


def test_checkpoints_from_after_a_copy_was_made_can_be_left_out(site, chain):
    cut(site, after=10)
    remove_second_chain(site)
    first = json.loads(site.outside.read_text().splitlines()[0])["time"]
    assert not site.verify(as_of=first).problems
    assert site.verify(as_of=first + 3600).problems


async def test_memory_does_not_grow_with_the_ledger(sqlite_site, tmp_path):
    def peak(verify):
        tracemalloc.start()
        try:
            assert not verify().problems
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peaks = []
    for calls in (400, 1600):
        async with sqlite_site.open() as store:
            await asyncio.gather(*(run(store) for _ in range(calls)))
            path = await exported(store, tmp_path / "export.jsonl")
        from_file = partial(verify_export, path, sqlite_site.public_keys)
        peaks.append((peak(sqlite_site.verify), peak(from_file)))
    # Holding even one hash for each further entry would take more than this.
    assert all(large - small < 150_000 for small, large in zip(*peaks, strict=True)), peaks
