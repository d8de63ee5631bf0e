"""The [telemetry] section. Export is set by the standard OTEL_* variables instead."""

from pydantic import Field

from toolcell_runtime.core.sections import Section


class TelemetryConfig(Section):
    log_calls: bool = True
    """Whether each call gets a line in the log."""

    prometheus_port: int | None = Field(default=None, ge=1, le=65535)
    """Serves /metrics on this port."""

    prometheus_host: str = "127.0.0.1"
    """The endpoint has no authentication, so it is on loopback unless this says otherwise."""

    reported_spans_per_minute: int = Field(default=30_000, ge=0)
    """For each caller, so that one cannot quickly push the others' spans out of the store."""
