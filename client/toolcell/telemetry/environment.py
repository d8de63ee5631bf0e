"""What the standard OTEL_* variables ask for. Exporters are imported only when one is wanted."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

Signal = Literal["traces", "metrics"]

EXIT_MILLISECONDS = 2000
"""How long a process that is ending waits for a collector, unless OTEL_BSP_EXPORT_TIMEOUT says."""

_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}
_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}
_SUPPORTED = {"traces": {"otlp", "console"}, "metrics": {"otlp", "prometheus"}}


def capture_content() -> bool:
    """Whether prompts, arguments and results may go into exported spans."""
    asked = _setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").lower()
    return asked in {"true", "span_only", "span_and_event"}


def resource(service_name: str, **attributes: str) -> "Resource":
    """Describes this process. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES win."""
    from opentelemetry.sdk.resources import Resource

    detected = Resource.create()
    if str(detected.attributes["service.name"]).startswith("unknown_service"):
        return detected.merge(Resource({"service.name": service_name, **attributes}))
    return detected.merge(Resource(attributes))


def exporter_names(signal: Signal) -> set[str]:
    """The exporters to use. Unlike the standard, there is none until an endpoint is set."""
    if _setting("OTEL_SDK_DISABLED").lower() == "true":
        return set()
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    listed = _setting(variable) or ("otlp" if _otlp_setting(signal, "ENDPOINT") else "none")
    names = {name.strip() for name in listed.lower().split(",")} - {"none", ""}
    supported = _SUPPORTED[signal]
    for name in names - supported:
        log.warning("%s: ignoring %r. Use %s.", variable, name, " or ".join(sorted(supported)))
    return names & supported


def otlp_exporter(signal: Signal) -> Any:
    """The exporter itself reads the endpoint, headers, certificates and timeout."""
    usual_grpc_port = _otlp_setting(signal, "ENDPOINT").rstrip("/").endswith(":4317")
    default = "grpc" if usual_grpc_port else "http/protobuf"
    protocol = _otlp_setting(signal, "PROTOCOL").lower() or default
    if protocol not in _PACKAGES:
        log.warning("The OTLP protocol %r is not supported. Using %s.", protocol, default)
        protocol = default
    module, name = _EXPORTERS[signal]
    package = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}"
    return getattr(import_module(f"{package}.{module}"), name)()


def span_exporters() -> list["SpanExporter"]:
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    # Standard output carries results, and the protocol of `toolcell mcp`.
    return [
        otlp_exporter("traces") if name == "otlp" else ConsoleSpanExporter(out=sys.stderr)
        for name in exporter_names("traces")
    ]


def flush_briefly(*flushes: Callable[[], object]) -> None:
    """Runs the flushes with a time limit. The SDK ignores its own if a collector is down."""
    threads = [threading.Thread(target=flush, daemon=True) for flush in flushes]
    for thread in threads:
        thread.start()
    asked = _setting("OTEL_BSP_EXPORT_TIMEOUT")
    deadline = time.monotonic() + (int(asked) if asked.isdecimal() else EXIT_MILLISECONDS) / 1000
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_setting(signal: Signal, name: str) -> str:
    prefix = "OTEL_EXPORTER_OTLP"
    return _setting(f"{prefix}_{signal.upper()}_{name}") or _setting(f"{prefix}_{name}")
