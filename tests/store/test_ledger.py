import asyncio

import pytest

from tests.store.calls import ODD, asking, ended, pending, run
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.store import RequestExists
from toolcell_runtime.store.ledger import records

YES = record_pb2.Approval(approver="grace", approved=True)


async def test_a_call_reads_back_as_written_after_a_restart(site):
    intent, body = asking(tool=ODD * 500, caller=ODD, end_user=ODD, conversation_id=ODD)
    call = ended(intent, stdout=b"\x96\xff\x00", exit_code=0, result_json='{"pin":1}', error=ODD)
    async with site.open() as store:
        await store.ledger.begin(intent, body)
        running = await store.ledger.get(intent.call_id)
        assert running.call.outcome == call_pb2.OUTCOME_UNSPECIFIED
        assert await store.ledger.finish(call, sensitive=["/pin"])
    async with site.open() as later:
        stored = await later.ledger.get(intent.call_id)
        assert (stored.intent, stored.body, stored.call) == (intent, body, call)
        assert (stored.sensitive, stored.instance_id) == (("/pin",), store.instance_id)
        assert await later.ledger.get(ODD) is None
        assert later.id == store.id and later.instance_id != store.instance_id


async def test_one_of_many_racers_on_two_replicas_gets_a_request_id(site):
    async with site.open() as one, site.open() as two:
        racers = [(store, *asking(request_id=ODD)) for store in (one, two) * 10]
        results = await asyncio.gather(
            *(store.ledger.begin(*call) for store, *call in racers), return_exceptions=True
        )
        assert results.count(None) == 1
        winner = racers[results.index(None)][1]
        assert {error.call_id for error in results if error} == {winner.call_id}
        assert (await two.ledger.find_request("ada", "", ODD)).intent == winner


async def test_a_request_id_belongs_to_one_caller_and_end_user(store):
    for caller, end_user in [("ab", ""), ("a", "b"), ("a", "")]:
        await run(store, caller=caller, end_user=end_user, request_id="r")
    with pytest.raises(RequestExists):
        await pending(store, caller="a", request_id="r")


async def test_a_request_id_is_free_again_if_nothing_ran(store):
    intent, body = asking(request_id="r")
    await store.ledger.settle(intent, body, ended(intent, call_pb2.OUTCOME_DENIED), claim=False)
    intent, body = asking(request_id="r")
    await store.ledger.begin(intent, body)
    await store.ledger.finish(ended(intent, call_pb2.OUTCOME_CANCELLED), release=True)
    last = await run(store, request_id="r")
    assert (await store.ledger.find_request("ada", "", "r")).intent == last


async def test_repeating_a_finish_adds_nothing(site, store):
    intent = await run(store)
    before = site.sql("SELECT count(*) FROM entries")
    assert await store.ledger.finish(ended(intent))
    assert site.sql("SELECT count(*) FROM entries") == before


async def test_one_of_two_racing_approvals_wins(site):
    async with site.open() as one, site.open() as two:
        intent = await pending(one)
        replicas = [one, two, one, two]
        won = await asyncio.gather(*(s.ledger.decide(intent.call_id, YES, None) for s in replicas))
        assert sum(won) == 1
        winner = replicas[won.index(True)]
        await winner.ledger.recover()
        stored = await one.ledger.get(intent.call_id)
        assert (stored.instance_id, stored.approval.approver) == (winner.instance_id, "grace")
        assert await winner.ledger.finish(ended(intent))


async def test_pending_calls_page_oldest_first_and_leave_when_denied(store):
    intents = [await pending(store) for _ in range(5)]
    denial = ended(intents[1], call_pb2.OUTCOME_DENIED, error="no")
    assert await store.ledger.decide(intents[1].call_id, record_pb2.Approval(), denial)
    assert (await store.ledger.get(intents[1].call_id)).call == denial
    assert await store.ledger.count_pending() == 4
    page = await store.ledger.list_open(True, after=intents[1].call_id, limit=2)
    assert [stored.intent for stored in page] == intents[2:4]
    assert await store.ledger.list_open(False) == []


async def test_a_write_completes_though_its_awaiter_is_cancelled(store):
    intent, body = asking()
    task = asyncio.create_task(store.ledger.begin(intent, body))
    await asyncio.sleep(0)
    task.cancel()
    assert await store.ledger.finish(ended(intent))


async def test_a_bad_write_does_not_fail_those_committed_with_it(store):
    def bad(db):
        db.run("INSERT INTO nowhere VALUES (1)")

    results = await asyncio.gather(
        *(run(store) if n != 5 else _awaiting(store, bad) for n in range(10)),
        return_exceptions=True,
    )
    assert [isinstance(result, Exception) for result in results] == [n == 5 for n in range(10)]


async def _awaiting(store, work):
    await store.database.write(work)


async def test_each_tool_version_and_each_file_is_kept_once(site, store):
    file = record_pb2.ContractFile(digest="d", name="a.proto", source=ODD)
    versions = [record_pb2.ToolVersion(version=v, files=["d"], grant_json=ODD) for v in "12"]
    [(before,)] = site.sql("SELECT count(*) FROM entries")
    await store.ledger.record_versions(versions[:1], [file, file])
    await store.ledger.record_versions(versions, [file])
    assert site.sql("SELECT count(*) FROM entries") == [(before + 3,)]
    found = await store.database.read(lambda db: records.tool_version(db, "2"))
    assert (found.grant_json, found.sources) == (ODD, {"a.proto": ODD})
    assert site.verify().problems == []
    site.sql("UPDATE tool_versions SET entry = entry - 1 WHERE id = '2'")
    assert ["tool_versions" in each.reason for each in site.verify().problems] == [True]


async def test_the_size_of_a_calls_bodies_is_known_without_reading_them(store):
    intent, body = asking()
    body.request.arguments_json = "x" * 100_000
    await store.ledger.begin(intent, body)
    assert 100_000 < await store.ledger.body_bytes(intent.call_id) < 110_000
    await store.ledger.finish(ended(intent, stdout=b"y" * 200_000))
    assert 300_000 < await store.ledger.body_bytes(intent.call_id) < 320_000
    assert await store.ledger.body_bytes(ODD) == 0
