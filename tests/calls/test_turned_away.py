"""What the record says of calls that never ran, and what a caller is told of a lowered limit."""

import asyncio
import json
import os

import pytest

import toolcell
from tests.actions import token_for
from tests.harness import serving
from toolcell.v1 import audit_pb2, audit_pb2_grpc, call_pb2, record_pb2
from toolcell_runtime.calls import floods
from toolcell_runtime.core.errors import unavailable

CONFIG = """
sandbox.warm = 2
roles.slow = { tools = ["calculate"], calls_per_second = 0.001, burst = 1 }
callers.svc.role = "slow"
grants.run_python.limits = { time_seconds = 4, output_bytes = 100 }

[[rules]]
name = "no-shell"
tools = ["run_shell"]
effect = "deny"
"""


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("limited"), CONFIG) as site:
        yield site


def stored_bytes(site):
    with site.store() as db:
        [bodies] = db.execute("SELECT coalesce(sum(length(data)), 0) FROM bodies").fetchone()
        [files] = db.execute("SELECT coalesce(sum(size), 0) FROM chunks").fetchone()
    return bodies + files


@pytest.mark.parametrize(
    ("tool", "arguments", "outcome", "kept"),
    [
        ("nope", {}, "UNKNOWN_TOOL", False),
        ("calculate", {"sum": "1"}, "INVALID_ARGUMENTS", False),
        ("run_shell", {"command": "true"}, "DENIED", False),
        ("calculate", {"expression": "1"}, "OK", True),
    ],
)
def test_only_a_call_that_can_run_stores_its_files(limited, tool, arguments, outcome, kept):
    before, data = stored_bytes(limited), os.urandom(1 << 20)
    call = limited.client().call(tool, arguments, files={"big": data})
    assert call.outcome == outcome
    assert (stored_bytes(limited) - before > len(data)) == kept
    audit = limited.operator().service(audit_pb2_grpc.AuditStub)
    record = audit.GetRecord(audit_pb2.GetRecordRequest(call_id=call.call_id))
    assert 'path: "big"' in str(record) and f"size: {len(data)}" in str(record)


@pytest.mark.parametrize(
    ("code", "above", "within", "facts"),
    [
        (
            "import time; time.sleep(60)",
            {"timeout": 120},
            {"timeout": 0.2},
            ("asked for 120 s", "allowed 4 s", "limits.time_seconds under [grants.run_python]"),
        ),
        (
            "print('x' * 500)",
            {"output_bytes": 2_000_000},
            {"output_bytes": 50},
            ("asked for 2,000,000 bytes", "allowed 100 bytes", "limits.output_bytes"),
        ),
    ],
)
def test_a_limit_that_the_caller_could_not_raise_says_who_can(limited, code, above, within, facts):
    error = limited.client().call("run_python", {"code": code}, **above).error
    assert [fact for fact in facts if fact not in error] == []
    own = limited.client().call("run_python", {"code": code}, **within)
    assert own.limit and "asked for" not in own.error


def test_a_flood_is_overload_and_is_recorded_as_counts(tmp_path):
    with serving(tmp_path, CONFIG) as site:
        client = site.client(token=token_for(site, "svc"))
        assert client.call("calculate", {"expression": "1"}).outcome == "OK"
        for _ in range(300):
            with pytest.raises(toolcell.RpcError, match="calls a second"):
                client.call("calculate", {"expression": "1"})
        assert site.client().call("run_shell", {"command": "true"}).outcome == "DENIED"
    with site.store() as db:
        outcomes = dict(db.execute("SELECT outcome, count(*) FROM calls GROUP BY outcome"))
        [spans] = db.execute("SELECT count(*) FROM spans").fetchone()
        entries = [
            record_pb2.Entry.FromString(row[0]) for row in db.execute("SELECT data FROM entries")
        ]
    assert outcomes == {
        call_pb2.OUTCOME_OK: 1,
        call_pb2.OUTCOME_DENIED: 1,
        call_pb2.OUTCOME_OVERLOADED: floods.RECORDED_IN_FULL,
    }
    assert spans == floods.RECORDED_IN_FULL + 2
    events = [json.loads(e.event.details_json) for e in entries if e.event.kind == floods.EVENT]
    assert {event["caller"] for event in events} == {"svc"}
    assert sum(event["counts"]["RATE_LIMITED"] for event in events) == 300 - floods.RECORDED_IN_FULL


async def test_counts_outlast_a_failed_write_and_a_quiet_caller_is_recorded_in_full_again():
    class Ledger:
        def __init__(self):
            self.failures, self.counts = 1, []

        async def record_event(self, kind, actor, details):
            if self.failures:
                self.failures -= 1
                raise unavailable("STORE", "The disk is full.")
            self.counts.append(dict(details["counts"]))

    ledger = Ledger()
    counter = floods.FloodCounter(ledger, interval_seconds=0)
    counted = [counter.count("svc", "QUEUE_FULL") for _ in range(floods.RECORDED_IN_FULL + 3)]
    assert counted == [False] * floods.RECORDED_IN_FULL + [True] * 3
    assert not counter.count("other", "QUEUE_FULL")
    for _ in range(100):
        await asyncio.sleep(0)
    assert ledger.counts == [{"QUEUE_FULL": 3}]
    assert not counter.count("svc", "QUEUE_FULL")
    await counter.close()
