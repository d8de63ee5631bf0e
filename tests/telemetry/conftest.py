import secrets

import pytest

from tests.actions import token_for
from tests.harness import free_port, serving
from tests.telemetry.receivers import collecting, posting_to

CONFIG = """
[sandbox]
warm = 2

[telemetry]
prometheus_port = {port}
reported_spans_per_minute = 1200

[roles.agent]
tools = ["calculate", "run_python"]

[callers]
ana = {{ role = "agent" }}
ben = {{ role = "agent" }}
flood = {{ role = "agent" }}
models = {{ role = "agent" }}
relay = {{ role = "agent" }}

[upstreams.api]
url = "{api}"
methods = ["POST"]
paths = ["/open"]

[grants.run_python]
upstreams = ["api"]

[[rules]]
name = "review"
tools = ["run_python"]
when = "args.code.contains('review')"
effect = "require_approval"
"""


@pytest.fixture(scope="package")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="package")
def rt(tmp_path_factory, collector):
    """A runtime with everything on, and a token for each of its callers."""
    port = free_port()
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "OTEL_METRIC_EXPORT_INTERVAL": "1000",
    }
    with (
        posting_to(lambda *_: ("text/plain", b"hello")) as api,
        serving(
            tmp_path_factory.mktemp("telemetry"), CONFIG.format(port=port, api=api), env
        ) as site,
    ):
        site.tokens = {
            name: token_for(site, name) for name in ("ana", "ben", "flood", "models", "relay")
        }
        site.metrics_url = f"http://127.0.0.1:{port}/metrics"
        yield site


@pytest.fixture
def trace_id():
    return secrets.token_hex(16)
