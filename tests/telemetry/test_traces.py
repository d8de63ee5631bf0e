import json
import secrets
import subprocess
import sys
import time

import grpc
import pytest

from tests.harness import Site
from toolcell import RpcError
from toolcell.v1 import traces_pb2, traces_pb2_grpc
from toolcell.v1.traces_pb2 import GetTraceRequest, ListTracesRequest, ReportSpansRequest

PHASES = [
    "authorise",
    "validate",
    "policy",
    "queue",
    "record_intent",
    "take_sandbox",
    "run",
    "validate_result",
    "record_outcome",
]


def traces(rt, name, **credentials):
    token = rt.operator_token if name == "operator" else rt.tokens[name]
    return rt.client(token=token, **credentials).service(traces_pb2_grpc.TracesStub)


def span(trace_id, **fields):
    now = time.time_ns()
    usual = {"span_id": secrets.token_hex(8), "name": "step"}
    times = {"start_unix_nano": now - 1000, "end_unix_nano": now}
    return traces_pb2.Span(trace_id=trace_id, **usual | times | fields)


def refusal(rpc, request):
    with pytest.raises(RpcError) as raised:
        rpc(request)
    return raised.value


def test_a_trace_is_readable_as_soon_as_its_call_returns(rt):
    call = rt.client(token=rt.tokens["ana"]).call("calculate", {"expression": "123456 + 654321"})
    root, *phases = traces(rt, "ana").GetTrace(GetTraceRequest(trace_id=call.trace_id)).spans
    assert root.name == "toolcell.v1.ToolRuntime/Execute"
    assert root.attributes["toolcell.call.id"] == call.call_id
    assert (root.caller, root.reporter) == ("ana", "")
    assert sorted(phase.name for phase in phases) == sorted(PHASES)
    assert {phase.parent_span_id for phase in phases} == {root.span_id}
    assert "123456 + " not in str(root)


def test_a_trace_survives_the_runtime_that_made_it(tmp_path):
    site = Site(tmp_path)
    called = site.cli("call", "calculate", '{"expression": "1 / 0"}', "--json")
    drawn = site.cli("trace")
    assert drawn.returncode == 0, drawn.stderr
    assert drawn.stdout.startswith(f"Trace {json.loads(called.stdout)['trace_id']}")
    assert all(
        word in drawn.stdout for word in ["ExecuteStream calculate", "TOOL_ERROR", "█", "run"]
    )


def test_only_its_caller_and_an_auditor_can_read_a_trace(rt):
    call = rt.client(token=rt.tokens["ana"]).call("calculate", {"expression": "1 + 1"})
    request, ben = GetTraceRequest(trace_id=call.trace_id), traces(rt, "ben")
    for name in ("ana", "operator"):
        assert traces(rt, name).GetTrace(request).spans
        assert traces(rt, name).ListTraces(ListTracesRequest()).traces[0].trace_id == call.trace_id
    assert refusal(ben.GetTrace, request).code == grpc.StatusCode.NOT_FOUND
    assert call.trace_id not in str(ben.ListTraces(ListTracesRequest()))
    denied = grpc.StatusCode.PERMISSION_DENIED
    assert refusal(ben.ListTraces, ListTracesRequest(caller="ana")).code == denied
    request.caller = "ana"
    assert refusal(ben.GetTrace, request).code == denied
    assert refusal(ben.GetTrace, request).reason == "MISSING_RIGHT"


def test_knowing_a_trace_id_lets_a_reporter_neither_into_nor_see_anothers_view(rt):
    call = rt.client(token=rt.tokens["ana"]).call("calculate", {"expression": "1 + 1"})
    request = GetTraceRequest(trace_id=call.trace_id)
    before = traces(rt, "ana").GetTrace(request)
    claim = span(call.trace_id, span_id=before.spans[0].span_id, caller="ana", reporter="")
    traces(rt, "ben").ReportSpans(ReportSpansRequest(spans=[claim]))
    assert traces(rt, "ana").GetTrace(request) == before
    [own] = traces(rt, "ben").GetTrace(request).spans
    assert (own.caller, own.reporter) == ("ben", "ben")
    assert list(traces(rt, "operator").GetTrace(request).spans) == [*before.spans, own]


def test_content_is_not_kept_even_if_it_is_reported(rt, trace_id):
    attributes = {"gen_ai.input.messages": "my card", "gen_ai.request.model": "m"}
    ana = traces(rt, "ana")
    ana.ReportSpans(ReportSpansRequest(spans=[span(trace_id, attributes=attributes)]))
    [kept] = ana.GetTrace(GetTraceRequest(trace_id=trace_id)).spans
    assert dict(kept.attributes) == {"gen_ai.request.model": "m"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"span_id": "0" * 16}, "span_id"),
        ({"parent_span_id": "xyz"}, "parent_span_id"),
        ({"name": ""}, "name"),
        ({"name": "n" * 257}, "name"),
        ({"attributes": {"a": "v" * 4096}}, "4096 bytes"),
        ({"end_unix_nano": 1}, "start before it ends"),
        ({"end_unix_nano": 2**64 - 1}, "an hour from now"),
    ],
)
def test_a_bad_span_is_named_and_nothing_of_its_batch_is_kept(rt, trace_id, fields, named):
    ana = traces(rt, "ana")
    error = refusal(
        ana.ReportSpans, ReportSpansRequest(spans=[span(trace_id), span(trace_id, **fields)])
    )
    assert error.code == grpc.StatusCode.INVALID_ARGUMENT
    assert str(error).startswith("spans[1]: ")
    assert named in str(error)
    assert refusal(ana.GetTrace, GetTraceRequest(trace_id=trace_id)).reason == "TRACE_NOT_FOUND"


def test_a_flood_of_spans_is_bounded_and_holds_up_no_other_caller(rt, trace_id):
    flood, big = traces(rt, "flood"), span(trace_id, attributes={"a": "v" * 3900})
    too_many = refusal(flood.ReportSpans, ReportSpansRequest(spans=[big] * 257))
    assert too_many.code == grpc.StatusCode.INVALID_ARGUMENT
    with pytest.raises(RpcError) as raised:
        for _ in range(10):  # Enough for two minutes' worth, should a new one begin.
            flood.ReportSpans(ReportSpansRequest(spans=[big] * 256))
    assert raised.value.reason == "TOO_MANY_SPANS"
    assert 0 < raised.value.retry_after <= 60
    traces(rt, "ben").ReportSpans(ReportSpansRequest(spans=[span(trace_id)] * 256))
    reply = flood.GetTrace(GetTraceRequest(trace_id=trace_id))
    assert reply.truncated
    assert reply.ByteSize() < 3.1 * 2**20


def test_traces_are_listed_in_pages_and_by_failure(rt):
    ben, ids = traces(rt, "ben"), [secrets.token_hex(16) for _ in range(5)]
    ben.ReportSpans(ReportSpansRequest(spans=[span(i, error=i == ids[1]) for i in ids]))
    first = ben.ListTraces(ListTracesRequest(page_size=3))
    second = ben.ListTraces(ListTracesRequest(page_size=2, page_token=first.next_page_token))
    assert [each.trace_id for each in [*first.traces, *second.traces]] == ids[::-1]
    failed = ben.ListTraces(ListTracesRequest(errors_only=True))
    assert [each.trace_id for each in failed.traces] == [ids[1]]
    bad = refusal(ben.ListTraces, ListTracesRequest(page_token="9" * 30))
    assert bad.code == grpc.StatusCode.INVALID_ARGUMENT


def test_the_command_takes_an_id_as_pasted_and_explains_a_wrong_one(rt):
    call = rt.client().call("calculate", {"expression": "1 + 1"})
    shown = json.loads(rt.cli("trace", f" {call.trace_id.upper()}\r", "--json").stdout)
    assert shown["trace_id"] == call.trace_id
    assert [each["depth"] for each in shown["spans"]] == [0] + [1] * len(PHASES)
    assert call.trace_id in rt.cli("trace", "--list").stdout.splitlines()[1]
    wrong = rt.cli("trace", "abc")
    assert wrong.returncode == 1
    assert "32 hex digits" in wrong.stderr


HOST_APPLICATION = """
import sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from toolcell.telemetry import on_behalf_of, reporting

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("host")
with reporting(token=sys.argv[1]), tracer.start_as_current_span("own") as root:
    with on_behalf_of(sys.argv[2]):
        huge = {f"key{n}": "\\ud800" + "é" * 5000 for n in range(100)}
        tracer.start_span("served", attributes=huge).end()
tracer.start_span("afterwards").end()
print(f"{root.context.trace_id:032x}", *(span.name for span in exporter.get_finished_spans()))
"""


def test_a_host_keeps_its_provider_and_a_services_spans_go_to_the_caller_it_serves(rt):
    command = [sys.executable, "-c", HOST_APPLICATION, rt.tokens["relay"], rt.tokens["ana"]]
    trace_id, *exported = subprocess.check_output(command, env=rt.env, text=True).split()
    assert exported == ["served", "own", "afterwards"]
    found = traces(rt, "operator").GetTrace(GetTraceRequest(trace_id=trace_id)).spans
    assert {(each.name, each.caller, each.reporter) for each in found} == {
        ("own", "relay", "relay"),
        ("served", "ana", "relay"),
    }
