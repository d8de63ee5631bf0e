"""Traces, metrics and logs. A call notes timestamps; everything else happens after its reply."""

from toolcell_runtime.telemetry.config import TelemetryConfig
from toolcell_runtime.telemetry.logs import set_up_logging
from toolcell_runtime.telemetry.recorder import Telemetry, open_telemetry
from toolcell_runtime.telemetry.timeline import Timeline

__all__ = ["Telemetry", "TelemetryConfig", "Timeline", "open_telemetry", "set_up_logging"]
