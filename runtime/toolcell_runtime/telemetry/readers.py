"""Where metrics go: to an OTLP collector, to Prometheus, or both."""

import os
from contextlib import ExitStack

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import Counter, Histogram, ObservableGauge
from opentelemetry.sdk.metrics.export import (
    CardinalityLimits,
    MetricReader,
    PeriodicExportingMetricReader,
)
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from toolcell.telemetry import environment
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.telemetry.config import TelemetryConfig

# The SDK's 2,000 is too few for 500 tools, each with several outcomes.
_MAX_SERIES: CardinalityLimits = {Counter: 20_000, Histogram: 20_000, ObservableGauge: 20_000}


def open_readers(config: TelemetryConfig, names: set[str], stack: ExitStack) -> list[MetricReader]:
    readers: list[MetricReader] = []
    if "prometheus" in names:
        readers.append(_serve_prometheus(config, stack))
    if "otlp" in names:
        exporter = environment.otlp_exporter("metrics")
        readers.append(PeriodicExportingMetricReader(exporter, cardinality_limits=_MAX_SERIES))
    return readers


def _serve_prometheus(config: TelemetryConfig, stack: ExitStack) -> MetricReader:
    host = os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST") or config.prometheus_host
    port = os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT") or config.prometheus_port or 9464
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(int(port), host, registry)
    except (OSError, ValueError, OverflowError) as error:
        raise SetupError(
            f"Cannot serve Prometheus metrics on {host}:{port}: {error}. "
            "Set another telemetry.prometheus_port or prometheus_host."
        ) from error
    # The library sets no timeout, so each idle connection would hold a thread for ever.
    server.RequestHandlerClass.timeout = 10  # type: ignore[attr-defined]
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return PrometheusMetricReader(
        registry=registry, scope_info_enabled=False, cardinality_limits=_MAX_SERIES
    )
