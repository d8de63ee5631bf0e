import json
import secrets
import socket
import subprocess
import time
import urllib.request
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import Site, eventually, serving
from tests.telemetry.receivers import collecting, posting_to, two_sums, values
from toolcell.v1 import traces_pb2, traces_pb2_grpc

QUESTION = "What are 12 + 30 and 9 * 8?"
CAPTURE = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
PATIENT = {"OTEL_BSP_EXPORT_TIMEOUT": "60000"}
EXECUTE = "toolcell.v1.ToolRuntime/Execute"


def ask(site, **env):
    """Runs an agent in a process of its own, and returns the trace as the runtime kept it."""
    with posting_to(two_sums) as url:
        model = ["--model", "openai-chat:scripted", "--base-url", f"{url}/v1", "--no-stream"]
        asked = site.cli("ask", *model, "--tools", "calculate", QUESTION, env=PATIENT | env)
    assert "forty-two" in asked.stdout, asked.stderr
    return json.loads(site.cli("trace", "--json").stdout)


def exported(collector, kept):
    """The collector's copy of a trace, once all of it has come."""
    eventually(lambda: len(collector.spans(kept["trace_id"])) >= len(kept["spans"]))
    return collector.spans(kept["trace_id"])


def scrape(rt):
    with urllib.request.urlopen(rt.metrics_url) as response:
        return response.read().decode()


def samples(rt):
    return [s for family in text_string_to_metric_families(scrape(rt)) for s in family.samples]


def total(rt, name, **labels):
    return sum(
        s.value for s in samples(rt) if s.name == name and labels.items() <= s.labels.items()
    )


@pytest.fixture(scope="module")
def agent_run(rt, collector):
    """The orchestrator exports over HTTP, and the runtime over gRPC."""
    over_http = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "",
    }
    return ask(rt, **over_http)


@pytest.fixture(scope="module")
def reaching_out(rt):
    """A call that asks its upstream for one path that it was granted, and one that it was not."""
    code = (
        "import os, urllib.request\n"
        "for path in ('/open', '/closed'):\n"
        "    urllib.request.urlopen(os.environ['TOOLCELL_UPSTREAM_API'] + path, b'x').read()"
    )
    call = rt.client().call("run_python", {"code": code})
    return json.loads(rt.cli("trace", call.trace_id, "--json").stdout)


def test_each_outbound_connection_is_a_span_under_the_run(rt, collector, reaching_out):
    spans = [span for _, span in exported(collector, reaching_out)]
    [run] = [span for span in spans if span.name == "run"]
    children = [span for span in spans if span.parent_span_id == run.span_id]
    made = [values(span.attributes) for span in children if span.name == "connect"]
    [request] = [values(span.attributes) for span in children if span.name != "connect"]
    assert request["http.request.method"] == "POST"
    assert [(each["toolcell.upstream"], each.get("error.type")) for each in made] == [
        ("api", None),
        ("api", "refused"),
    ]
    for result in ("allowed", "refused"):
        assert total(rt, "toolcell_connections_total", result=result) == 1


def test_a_collector_gets_one_connected_trace_across_orchestrator_and_runtime(collector, agent_run):
    spans = exported(collector, agent_run)
    by_id = {span.span_id: span for _, span in spans}
    assert len(by_id) == len(spans), "no span is exported twice"
    assert {span_id.hex() for span_id in by_id} == {s["span_id"] for s in agent_run["spans"]}

    def path(span):
        above = path(by_id[span.parent_span_id]) if span.parent_span_id else ()
        return (*above, span.name.split()[0])

    paths = Counter((service, path(span)) for service, span in spans)
    agent, runtime = "toolcell-orchestrator", "toolcell-runtime"
    assert {each[0] for _, each in paths} == {"invoke_agent"}
    assert paths[agent, ("invoke_agent",)] == 1
    assert paths[agent, ("invoke_agent", "chat")] == 2
    assert paths[agent, ("invoke_agent", "execute_tool")] == 2
    assert paths[runtime, ("invoke_agent", "execute_tool", EXECUTE)] == 2
    assert paths[runtime, ("invoke_agent", "execute_tool", EXECUTE, "run")] == 2
    turns = [values(span.attributes) for _, span in spans if span.name.startswith("chat")]
    assert [turn["gen_ai.usage.input_tokens"] for turn in turns] == [100, 100]


def test_the_runtime_keeps_the_orchestrators_spans_marked_with_their_reporter(agent_run):
    steps = [(s["name"].split()[0], s["reporter"]) for s in agent_run["spans"] if s["depth"] <= 2]
    model, tool = [("chat", "local")], [("execute_tool", "local"), (EXECUTE, "")]
    assert steps == [("invoke_agent", "local"), *model, *tool, *tool, *model]


def test_content_is_exported_only_when_asked_for_and_is_never_kept(collector, agent_run, tmp_path):
    content = ["What are", "12 + 30", "forty-two"]
    assert not any(text in str(exported(collector, agent_run)) for text in content)
    kept = ask(Site(tmp_path), OTEL_EXPORTER_OTLP_ENDPOINT=collector.http_url, **CAPTURE)
    spans = exported(collector, kept)
    assert all(text in str(spans) for text in content)
    calls = [values(span.attributes) for _, span in spans if span.name == EXECUTE]
    assert '{"expression":"12 + 30"}' in [call["gen_ai.tool.call.arguments"] for call in calls]
    assert not any(text in str(kept) for text in content)


def test_a_trace_that_is_sampled_out_is_kept_but_not_exported(rt, collector):
    kept = ask(rt, OTEL_TRACES_SAMPLER="always_off")
    later = rt.client().call("calculate", {"expression": "1"})
    eventually(lambda: collector.spans(later.trace_id))
    assert collector.spans(kept["trace_id"]) == []
    assert sum(span["name"].startswith(("chat", EXECUTE)) for span in kept["spans"]) == 4


def test_a_runtime_exports_its_last_checkpoint_however_it_samples(tmp_path):
    with collecting() as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
            "OTEL_TRACES_SAMPLER": "always_off",
        }
        site = Site(tmp_path)
        assert (
            site.cli("call", "calculate", '{"expression": "1"}', env=PATIENT | env).returncode == 0
        )
    lines = [values(span.attributes)["toolcell.checkpoint"] for _, span in collector.spans()]
    (tmp_path / "checkpoints").write_text("\n".join(lines))
    assert lines
    verified = site.cli("audit", "verify", "--checkpoints", "checkpoints")
    assert verified.returncode == 0, verified.stdout + verified.stderr


@pytest.mark.integration
def test_a_collector_that_never_answers_holds_up_neither_calls_nor_the_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }
        with serving(tmp_path, "[sandbox]\nwarm = 1", env) as rt:
            rt.client().call("calculate", {"expression": "1"})
            silent.settimeout(60)
            with silent.accept()[0]:  # The export is now stuck, for as long as this is open.
                call = rt.client().call("calculate", {"expression": "6 * 7"})
                assert call.outcome == "OK"
                assert rt.cli("trace", call.trace_id).returncode == 0
                assert rt.stop() == 0


def test_the_prometheus_endpoint_passes_promtool(rt, agent_run):
    assert total(rt, "toolcell_calls_total", toolcell_tool_name="calculate", toolcell_outcome="OK")
    assert total(rt, "toolcell_phase_duration_seconds_count", toolcell_phase="run") >= 2
    assert total(rt, "toolcell_pool_takes_total", toolcell_tool_name="calculate") >= 2
    assert total(rt, "gen_ai_client_inference_usage_input_tokens_total") >= 200
    assert total(rt, "toolcell_store_headroom_bytes") > 0
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=scrape(rt), capture_output=True, text=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_metrics_also_go_out_by_otlp(collector, agent_run):
    wanted = {
        "toolcell.calls",
        "toolcell.queue.depth",
        "gen_ai.client.inference.usage.output_tokens",
    }
    eventually(lambda: wanted <= collector.latest_metrics().keys())
    labels = {"toolcell.tool.name": "calculate", "toolcell.outcome": "OK"}

    def counted():
        points = collector.latest_metrics()["toolcell.calls"].sum.data_points
        return sum(point.as_int for point in points if values(point.attributes) == labels)

    eventually(lambda: counted() >= 2)


def test_a_call_is_counted_once_however_often_it_is_repeated(rt):
    def counted(outcome):
        return total(rt, "toolcell_calls_total", toolcell_outcome=outcome)

    stub = rt.client().service(traces_pb2_grpc.TracesStub)
    stub.ListTraces(traces_pb2.ListTracesRequest())  # Settles the calls of earlier tests.
    before = counted("OK")
    for _ in range(3):
        rt.client().call("calculate", {"expression": "2 + 2"}, request_id="once")
    eventually(lambda: counted("REPEATED") == 2)
    assert counted("OK") == before + 1


def test_a_waiting_call_shows_in_the_gauge_of_pending_approvals(rt):
    before = total(rt, "toolcell_approvals_pending")
    call = rt.client().call("run_python", {"code": "# review"})
    assert total(rt, "toolcell_approvals_pending") == before + 1
    rt.client().cancel_call(call.call_id)
    assert total(rt, "toolcell_approvals_pending") == before


def test_callers_cannot_make_series_without_bound(rt, trace_id):
    client, now = rt.client(token=rt.tokens["models"]), time.time_ns()
    client.call("invented_tool")
    turns = [
        traces_pb2.Span(
            trace_id=trace_id,
            span_id=secrets.token_hex(8),
            name="chat",
            start_unix_nano=now,
            end_unix_nano=now,
            attributes={
                "gen_ai.operation.name": "chat",
                "gen_ai.request.model": f'made "up"\n{n}',
                "gen_ai.usage.input_tokens": "-5",
                "gen_ai.usage.output_tokens": "1",
            },
        )
        for n in range(50)
    ]
    stub = client.service(traces_pb2_grpc.TracesStub)
    stub.ReportSpans(traces_pb2.ReportSpansRequest(spans=turns))
    eventually(lambda: total(rt, "toolcell_calls_total", toolcell_tool_name="(unknown)"))
    assert "invented_tool" not in scrape(rt)
    tokens = "gen_ai_client_inference_usage_output_tokens_total"
    assert total(rt, tokens, gen_ai_request_model='made "up"\n19') == 1
    assert total(rt, tokens, gen_ai_request_model="_OTHER") == 30


def test_each_call_has_a_json_log_line_with_its_trace_id(rt):
    call = rt.client().call("calculate", {"expression": "31337 + 1"})
    eventually(lambda: call.call_id in rt.log())
    [line] = [json.loads(line) for line in rt.log().splitlines() if call.call_id in line]
    assert (line["trace_id"], line["tool"], line["outcome"]) == (call.trace_id, "calculate", "OK")
    assert "31337 + 1" not in rt.log()


def test_a_prometheus_port_in_use_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        site = Site(tmp_path, f"[telemetry]\nprometheus_port = {taken.getsockname()[1]}")
        served = site.cli("serve")
        assert served.returncode == 1
        assert "telemetry.prometheus_port" in served.stderr
        assert site.cli("trace", "--list").returncode == 0
