"""The alert rules, the dashboard and their guide, on a real Prometheus that scrapes a runtime."""

import json
import math
import re
import secrets
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx2
import pytest
import yaml

from tests.actions import refusal, token_for
from tests.credentials.test_expiry import issue
from tests.deploy.conftest import DEPLOY
from tests.deploy.counter import counter
from tests.harness import eventually, free_port, serving
from toolcell.v1 import traces_pb2, traces_pb2_grpc

ALERTS = DEPLOY / "alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
CASES = Path(__file__).with_name("alert_cases.yml")
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
GUIDE_PATH = "docs/guides/production.md"
GUIDE = (DEPLOY.parent / GUIDE_PATH).read_text()
# The witness is no OIDC issuer, so the alert about that has a cause.
CONFIG = """
sandbox.warm = 2
telemetry.prometheus_port = {metrics}
server = {{ listen = "127.0.0.1:{port}", certificate = "server.pem", key = "server.pem" }}
roles.agent.tools = ["calculate", "run_python"]
callers.limited.role = "agent"
quotas = {{ store_mib = 1000, callers.limited.workspaces = 0 }}
oidc = [{{ issuer = "{witness}", audience = "toolcell", roles = {{ staff = "agent" }} }}]
upstreams.api = {{ url = "{witness}", paths = ["/open"] }}
grants.run_python.upstreams = ["api"]
"""
REFUSED = "import os, urllib.request as r; r.urlopen(os.environ['TOOLCELL_UPSTREAM_API'] + '/shut')"


@pytest.mark.slow
def test_each_rule_passes_promtool_and_has_a_case_in_which_it_fires():
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    subprocess.run(["promtool", "test", "rules", CASES], check=True)
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == {r["alert"] for r in RULES}


def test_each_alert_links_to_its_own_section_of_the_guide():
    assert re.findall(r"^### (Toolcell\w+)$", GUIDE, re.MULTILINE) == [r["alert"] for r in RULES]
    for rule in RULES:
        assert rule["annotations"]["runbook_url"] == f"{GUIDE_PATH}#{rule['alert'].lower()}"
        assert rule["labels"]["severity"] in ("page", "ticket")


def test_the_guide_names_only_real_commands_and_options():
    reference = (DEPLOY.parent / "docs/reference/commands.md").read_text()
    sections = dict(
        re.findall(r"^#+ `?(toolcell[a-z -]*)`?\n(.*?)(?=^#|\Z)", reference, re.M | re.S)
    )
    named = re.findall(r"`(toolcell(?: [a-z][a-z-]*)+)([^`]*)`", " ".join(GUIDE.split()))
    assert len(named) > 20
    for command, rest in named:
        section = sections.get(command) or sections[command.removesuffix(" tool")]
        assert all(option in section for option in re.findall(r"--[\w-]+", rest)), command


@contextmanager
def prometheus(folder, target):
    """Runs with the guide's settings. Gives a function that asks its API."""
    settings = yaml.safe_load(re.search(r'title="prometheus.yml"\n(.*?)```', GUIDE, re.DOTALL)[1])
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    shutil.copy(ALERTS, folder)
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def ask(path, **query):
        with suppress(httpx2.ConnectError):
            reply = httpx2.get(
                f"http://{address}/api/v1/{path}", params=query, trust_env=False, timeout=60
            )
            if reply.status_code != 503:  # It is starting.
                return reply.raise_for_status().json()["data"]
        return None

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as server:
        try:
            yield ask
        finally:
            server.kill()


def do_one_of_everything(site, limited):
    assert site.client().call("calculate", {"expression": "6*7"}).outcome == "OK"
    assert site.client().call("run_python", {"code": REFUSED}).outcome == "TOOL_ERROR"
    assert refusal(site.client(token="wrong").list_tools)
    assert refusal(lambda: limited.open_workspace("run_python"))
    usage = {f"gen_ai.usage.{way}_tokens": "7" for way in ("input", "output")}
    turn = traces_pb2.Span(
        trace_id=secrets.token_hex(16),
        span_id=secrets.token_hex(8),
        name="chat",
        start_unix_nano=time.time_ns() - 10**9,
        end_unix_nano=time.time_ns(),
        attributes={"gen_ai.operation.name": "chat", "gen_ai.request.model": "model", **usage},
    )
    traces = site.client().service(traces_pb2_grpc.TracesStub)
    traces.ReportSpans(traces_pb2.ReportSpansRequest(spans=[turn]))


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """A Prometheus that has seen every counter rise."""
    folder, metrics = tmp_path_factory.mktemp("monitoring"), free_port()
    issue(folder / "server.pem", days=5)
    with counter() as witness, prometheus(folder, f"127.0.0.1:{metrics}") as ask:
        url = f"http://127.0.0.1:{witness.port}"
        with serving(folder, CONFIG.format(metrics=metrics, port=free_port(), witness=url)) as site:
            limited = site.client(token=token_for(site, "limited"))
            for rounds in (1, 2):
                do_one_of_everything(site, limited)
                seen = f"gen_ai_client_inference_duration_seconds_count == {rounds}"
                seen += (
                    f' and on () toolcell_calls_total{{toolcell_outcome="TOOL_ERROR"}} == {rounds}'
                )
                eventually(lambda seen=seen: (ask("query", query=seen) or {}).get("result"))
            yield ask


def test_every_query_of_the_dashboard_returns_data(ask):
    values = {"$__rate_interval": "5m", "$instance": ".*"}

    def filled(text):
        return re.sub(r"\$\w+", lambda name: values[name[0]], text)

    def data(query):
        result = ask("query", query=filled(query))["result"]
        return any(math.isfinite(float(each["value"][1])) for each in result) and result

    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        [values[f"${variable['name']}"]] = ask(
            f"label/{label}/values", **{"match[]": filled(series)}
        )

    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 30
    for target in targets:
        print(target["expr"])  # Names the query if the wait fails.
        # A scrape that takes over a second fails, and hides every series until the next one.
        result = eventually(partial(data, target["expr"]))
        in_legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert all(in_legend <= each["metric"].keys() for each in result), target["expr"]


def test_the_rules_use_only_what_a_runtime_serves_and_notice_its_troubles(ask):
    served = {*ask("label/__name__/values"), *ask("labels")}
    for rule in RULES:
        used = re.findall(r"toolcell_\w+", rule["expr"])
        used += re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        assert set(used) <= served, rule["alert"]

    def raised():
        return {alert["labels"]["alertname"] for alert in ask("alerts")["alerts"]}

    def health():
        return {rule["health"] for group in ask("rules")["groups"] for rule in group["rules"]}

    causes = ("CertificateExpiring", "ConnectionRefused", "IssuerUnreachable", "QuotaRefusals")
    eventually(lambda: raised() >= {f"Toolcell{cause}" for cause in causes})
    assert not raised() & {"ToolcellEngineDown", "ToolcellLedgerUnwritable", "ToolcellStoreFull"}
    eventually(lambda: "unknown" not in health())  # Each group is first evaluated at its own time.
    assert health() == {"ok"}
