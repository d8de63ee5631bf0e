import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.telemetry import Timeline, rows

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
METHOD = "toolcell.v1.ToolRuntime/Execute"
INTENT = record_pb2.Intent(call_id="c1", tool="weather", tool_version="v1", caller="ana")


def started(traceparent="", method=METHOD):
    delivered = []
    timeline = Timeline(method, {"traceparent": traceparent}, lambda t, _: delivered.append(t))
    return timeline, delivered


def stored(delivered):
    [trace] = delivered
    return rows.spans_in(rows.of_call(trace))


@pytest.mark.parametrize("header", [f"00-{TRACE}-{PARENT}-01", f"cc-{TRACE}-{PARENT}-01-more"])
def test_a_call_continues_its_callers_trace(header):
    timeline, delivered = started(header)
    timeline.finish(INTENT, None)
    [root] = stored(delivered)
    assert (root.trace_id, root.parent_span_id) == (TRACE, PARENT)
    assert timeline.traceparent == f"00-{TRACE}-{root.span_id}-01"


@pytest.mark.parametrize(
    "header",
    [
        "",
        f"ff-{TRACE}-{PARENT}-01",
        f"00-{TRACE}-{PARENT}-01-more",
        f"00-{TRACE}-{PARENT}-01\n",
        f"00-{TRACE.upper()}-{PARENT}-01",
        f"00-{'0' * 32}-{PARENT}-01",
        f"00-{TRACE}-{'0' * 16}-01",
    ],
)
def test_a_malformed_traceparent_starts_a_new_trace(header):
    timeline, delivered = started(header)
    timeline.finish(INTENT, None)
    [root] = stored(delivered)
    assert root.trace_id not in (TRACE, "0" * 32)
    assert root.parent_span_id == ""


@given(st.integers(0, 55), st.integers(0, 2), st.text("0f-1aG", max_size=3))
def test_traceparents_are_read_as_opentelemetry_reads_them(at, removed, added):
    good = f"00-{TRACE}-{PARENT}-01"
    header = good[:at] + added + good[at + removed :]
    context = TraceContextTextMapPropagator().extract({"traceparent": header})
    theirs = get_current_span(context).get_span_context()
    timeline, delivered = started(header)
    timeline.finish(None, None)
    assert bool(delivered[0].parent_id) == theirs.is_valid
    assert (int(timeline.trace_id, 16) == theirs.trace_id) == theirs.is_valid


def test_a_connection_is_a_span_under_the_attempt_that_made_it():
    timeline, delivered = started()
    timeline.add("run", 100, 200)
    timeline.add("run", 300, 400)
    refused = call_pb2.Connection(
        host="example.com", port=443, reason="GET /private", start_unix_nano=310, end_unix_nano=320
    )
    timeline.finish(INTENT, call_pb2.Call(outcome=call_pb2.OUTCOME_OK, connections=[refused]))
    root, _, second, connection = spans = stored(delivered)
    assert len({span.span_id for span in spans}) == 4
    assert connection.parent_span_id == second.span_id
    assert connection.attributes["server.address"] == "example.com"
    assert connection.error
    assert not root.error
    assert "private" not in str(spans)


@pytest.mark.parametrize(
    ("outcome", "status", "error_type"),
    [
        (call_pb2.OUTCOME_OK, "OK", None),
        (call_pb2.OUTCOME_PENDING_APPROVAL, "OK", None),
        (call_pb2.OUTCOME_TIMEOUT, "OK", "TIMEOUT"),
        (call_pb2.OUTCOME_UNSPECIFIED, "RESOURCE_EXHAUSTED", None),
        (call_pb2.OUTCOME_UNSPECIFIED, "UNAVAILABLE", "UNAVAILABLE"),
    ],
)
def test_a_failure_is_named_but_never_quoted(outcome, status, error_type):
    timeline, delivered = started()
    timeline.finish(INTENT, call_pb2.Call(outcome=outcome, error="card 4111"), status=status)
    [root] = stored(delivered)
    assert root.attributes.get("error.type") == error_type
    assert root.error == bool(error_type)
    assert "card" not in str(root)


def test_a_phase_that_raises_is_still_timed_and_a_call_is_delivered_once():
    timeline, delivered = started()
    with pytest.raises(KeyError), timeline.phase("validate"):
        raise KeyError
    timeline.finish(INTENT, None)
    timeline.finish(INTENT, None, status="INTERNAL")
    root, phase = stored(delivered)
    assert (phase.name, phase.parent_span_id) == ("validate", root.span_id)
    assert (
        root.start_unix_nano <= phase.start_unix_nano <= phase.end_unix_nano <= root.end_unix_nano
    )
    assert root.attributes["rpc.status_code"] == "OK"


def test_a_call_that_goes_on_after_approval_covers_the_wait_and_claims_no_rpc():
    timeline, delivered = started(f"00-{TRACE}-{PARENT}-01", method="")
    timeline.add("approval", 1000, 2000)
    timeline.finish(INTENT, None)
    root, _ = stored(delivered)
    assert root.start_unix_nano == 1000
    assert "rpc.method" not in root.attributes
