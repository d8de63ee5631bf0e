import base64
import itertools
import json
import random
from functools import partial
from types import SimpleNamespace

import pytest
from google.protobuf.json_format import MessageToJson

from tests.store.calls import ODD, asking, ended, exported, run
from toolcell.v1 import audit_pb2, call_pb2, record_pb2
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.store import filing
from toolcell_runtime.store.ledger import search
from toolcell_runtime.store.verification.sources import verify_export

OUTCOMES = [call_pb2.OUTCOME_UNSPECIFIED, call_pb2.OUTCOME_OK, call_pb2.OUTCOME_DENIED]


async def listed(store, **wanted):
    request, found = audit_pb2.ListRecordsRequest(filter=wanted, page_size=7), []
    while True:
        page = await Audit(store.audit).ListRecords(request, None)
        found += [record.intent.call_id for record in page.records]
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token


async def shown(store, intent):
    return await Audit(store.audit).GetRecord(
        audit_pb2.GetRecordRequest(call_id=intent.call_id), None
    )


async def test_every_pair_of_filters_pages_through_exactly_its_calls(store):
    choices = {
        "caller": ["ada", ODD],
        "end_user": ["", "x" * 5000],
        "tool": ["calculate", "run_python"],
        "trace_id": ["aa", "bb"],
        "conversation_id": ["", ODD],
    }
    chance, calls = random.Random(1), []
    for n in range(60):
        fields = {name: chance.choice(values) for name, values in choices.items()}
        # Equal times, so that pages must break between them.
        intent, body = asking(**fields, time_unix_nano=chance.randint(1, 12))
        await store.ledger.begin(intent, body)
        if outcome := chance.choice(OUTCOMES):
            await store.ledger.finish(ended(intent, outcome))
        calls.append((intent.time_unix_nano, n, intent.call_id, fields | {"outcome": outcome}))
        if n == 40:
            await filing.file_ended_calls(store.database)
    filters = [(name, values[1]) for name, values in choices.items()]
    filters += [("outcome", OUTCOMES[0]), ("since_unix_nano", 4), ("until_unix_nano", 9)]
    for pair in itertools.combinations_with_replacement([*filters, ("outcome", OUTCOMES[1])], 2):
        wanted = dict(pair)
        expected = [
            call_id
            for at, _, call_id, fields in sorted(calls, reverse=True)
            if wanted.get("since_unix_nano", 0) <= at < wanted.get("until_unix_nano", 99)
            and all(fields.get(name, value) == value for name, value in wanted.items())
        ]
        assert expected and await listed(store, **wanted) == expected, wanted
    assert len(await listed(store, until_unix_nano=2**64 - 1)) == 60
    assert await listed(store, caller="nobody") == []


@pytest.mark.parametrize(
    "request_", [{"page_token": "é"}, {"page_token": "kQE="}, {"page_size": -1}]
)
async def test_a_bad_page_is_refused(request_, sqlite_site):
    async with sqlite_site.open() as store:
        with pytest.raises(RequestError) as raised:
            await Audit(store.audit).ListRecords(audit_pb2.ListRecordsRequest(**request_), None)
    assert raised.value.code == ErrorCode.INVALID_ARGUMENT


async def test_a_record_shows_what_the_tool_could_reach(store):
    version = record_pb2.ToolVersion(version="v", tool="calculate", grant_json='{"hosts":["a"]}')
    await store.ledger.record_versions([version])
    answer = await shown(store, await run(store, tool_version="v"))
    assert answer.tool_version == version and answer.call.result_json == '{"value":42}'
    assert answer.request.request.arguments_json == '{"expression": "6*7"}'
    with pytest.raises(RequestError) as raised:
        await shown(store, record_pb2.Intent(call_id=ODD))
    assert raised.value.code == ErrorCode.NOT_FOUND


@pytest.mark.parametrize("marked", [True, False])
async def test_sensitive_values_are_redacted_wherever_they_recur(marked, sqlite_site, tmp_path):
    arguments = {"card": "swordfish", "note": "my swordfish", "amount": "visible"}
    intent, body = asking(arguments, ["/card"] if marked else [])
    call = ended(
        intent,
        result_json='{"token":"opensesame","echo":"swordfish!"}',
        stdout=b"\xff swordfish opensesame",
        stderr=b"opensesame",
        error="bad swordfish",
        files=[{"path": "swordfish.txt", "content": b"swordfish"}],
        connections=[{"host": "swordfish.example", "reason": "no opensesame"}],
    )
    async with sqlite_site.open() as store:
        await store.ledger.begin(intent, body)
        await store.ledger.finish(call, sensitive=["/token"] if marked else [])
        answer = await shown(store, intent)
        path = await exported(store, tmp_path / "export.jsonl", bodies=True)
        assert (await store.ledger.get(intent.call_id)).call == call  # Its caller gets it whole.
    assert not verify_export(path, sqlite_site.public_keys).problems
    places = {
        "record": answer.SerializeToString(),
        "export": path.read_bytes(),
        "store": (tmp_path / "toolcell.db").read_bytes(),
    }
    for name, data in places.items():
        assert (b"swordfish" in data, b"opensesame" in data) == (not marked, not marked), name
    assert "visible" in MessageToJson(answer) and b"visible" in places["export"]
    if marked:
        assert answer.call.stdout == b"\xff [redacted] [redacted]"
        assert json.loads(answer.call.result_json) == {"token": "[redacted]", "echo": "[redacted]!"}
        outcome = json.loads(path.read_text().splitlines()[-2])
        assert "body" not in outcome
        assert base64.b64decode(outcome["redacted_body"]["call"]["stderr"]) == b"[redacted]"


async def test_arguments_that_never_parsed_are_withheld_whole(store):
    intent, body = asking(sensitive=[""])
    body.request.arguments_json = '{"pin": swordfish'
    await store.ledger.settle(intent, body, ended(intent, call_pb2.OUTCOME_INVALID_ARGUMENTS))
    assert (await shown(store, intent)).request.request.arguments_json == '"[redacted]"'


async def test_events_page_newest_first(store):
    await store.ledger.record_event("config.loaded", ODD, {"path": ODD})
    await store.state.put("tokens", "ci", {"role": "agent"}, actor="root")
    first = await Audit(store.audit).ListEvents(audit_pb2.ListEventsRequest(page_size=2), None)
    assert [(e.event.kind, e.event.actor) for e in first.entries] == [
        ("tokens.put", "root"),
        ("config.loaded", ODD),
    ]
    request = audit_pb2.ListEventsRequest(page_token=first.next_page_token)
    rest = await Audit(store.audit).ListEvents(request, None)
    assert [e.event.kind for e in rest.entries] == ["key.signing", "key.body"]


async def test_every_mix_of_filters_is_answered_from_an_index_that_has_them_all(sqlite_site):
    values = {"end_user": "u", "caller": "c", "tool": "t", "outcome": call_pb2.OUTCOME_OK}
    async with sqlite_site.open() as store:
        for size in range(1, 5):
            for names in itertools.combinations(values, size):
                wanted = audit_pb2.RecordFilter(**{name: values[name] for name in names})
                plan = await store.database.read(partial(plan_of, wanted))
                assert f"calls_by_{'_'.join(names)}_time_entry " in plan


def plan_of(wanted, db):
    steps = []

    def explain(sql, *values):
        steps.extend(db.all(f"EXPLAIN QUERY PLAN {sql}", *values))
        return []

    search.page(SimpleNamespace(all=explain, value=db.value), wanted, (9, 9), 1)
    return str(steps)
