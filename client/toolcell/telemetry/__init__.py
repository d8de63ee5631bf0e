"""Tracing for Toolcell's own processes.

Library code only uses `opentelemetry.trace`, so inside an application its spans go to that
application's provider. `reporting` also sends them to the runtime, for `toolcell trace`.
"""

from toolcell.telemetry.environment import capture_content
from toolcell.telemetry.reporter import on_behalf_of, reporting

__all__ = ["capture_content", "on_behalf_of", "reporting"]
