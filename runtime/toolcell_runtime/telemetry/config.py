"""The [telemetry] section. Export is set by the standard OTEL_* variables instead."""

from pydantic import Field

from toolcell_runtime.core.sections import Section


class TelemetryConfig(Section):
    log_calls: bool = True
    """Whether each call gets a line in the log."""

    prometheus_port: int | None = Field(default=None, ge=1, le=65535)
    """Serves `/metrics` on this port. If unset, it is not served."""

    prometheus_host: str = "127.0.0.1"
    """The address on which `/metrics` is served. The endpoint has no authentication."""

    reported_spans_per_minute: int = Field(default=30_000, ge=0)
    """How many spans each caller may report to each runtime, so that one cannot quickly push the
    others' spans out of the store."""
