"""Where metrics go: to an OTLP collector, to Prometheus, or both."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import Counter, Histogram, ObservableGauge
from opentelemetry.sdk.metrics.export import (
    CardinalityLimits,
    MetricReader,
    PeriodicExportingMetricReader,
)
from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app

from toolcell.telemetry import environment
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.telemetry.config import TelemetryConfig

# The SDK's 2,000 is too few for 500 tools, each with several outcomes.
_MAX_SERIES: CardinalityLimits = {Counter: 20_000, Histogram: 20_000, ObservableGauge: 20_000}


def open_readers(config: TelemetryConfig, names: set[str], stack: ExitStack) -> list[MetricReader]:
    readers: list[MetricReader] = []
    if "prometheus" in names:
        host = os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST") or config.prometheus_host
        port = os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT") or str(
            config.prometheus_port or 9464
        )
        readers.append(stack.enter_context(_prometheus(host, port)))
    if "otlp" in names:
        exporter = environment.otlp_exporter("metrics")
        readers.append(PeriodicExportingMetricReader(exporter, cardinality_limits=_MAX_SERIES))
    return readers


class _Scrape(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is not news."""


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    timeout = 0

    def __init__(self, host: str, port: str) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[
            0
        ]
        super().__init__(address, _Scrape)  # type: ignore[arg-type]


@contextmanager
def _prometheus(host: str, port: str) -> Iterator[MetricReader]:
    try:
        server = _Server(host, port)
    except OSError as error:
        raise SetupError(
            f"Cannot serve Prometheus metrics on {host}:{port}: {error.strerror}. "
            "Set another telemetry.prometheus_port or prometheus_host."
        ) from error
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    server.set_app(make_wsgi_app(registry))
    loop = asyncio.get_running_loop()
    # The library's own server wakes twice a second; the loop can watch the socket for nothing.
    loop.add_reader(server.fileno(), server.handle_request)
    try:
        yield PrometheusMetricReader(
            registry=registry, scope_info_enabled=False, cardinality_limits=_MAX_SERIES
        )
    finally:
        loop.remove_reader(server.fileno())
        server.server_close()
