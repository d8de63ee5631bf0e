"""Tracing for Toolcell's own processes.

Library code only uses `opentelemetry.trace`, so inside an application its spans go to that
application's provider. `reporting` also sends them to the runtime, for `toolcell trace`. The
OpenTelemetry SDK is slow to import, so nothing here imports it until it is needed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from toolcell.telemetry.environment import capture_content

__all__ = ["capture_content", "on_behalf_of", "reporting"]

_served: ContextVar[tuple[str | None, str | None]] = ContextVar("served", default=(None, None))


@contextmanager
def on_behalf_of(token: str | None, end_user: str | None = None) -> Iterator[None]:
    """Spans started inside belong to the caller with this token, whom this process serves.

    They are erased with `end_user`.
    """
    previous = _served.get()
    _served.set((token, end_user or None))
    try:
        yield
    finally:
        # Not `reset`, which raises if an async generator is closed from another task.
        _served.set(previous)


@contextmanager
def reporting(
    address: str | None = None,
    service_name: str = "toolcell",
    token: str | None = None,
    **connection: Any,
) -> Iterator[None]:
    """Reports spans to the runtime until the block ends. `connection` is as for `Client`.

    An application's own provider is kept. Otherwise one is installed that exports by OTEL_*.
    """
    from toolcell.telemetry.reporter import attached

    with attached(service_name, {"address": address, "token": token, **connection}, _served.get):
        yield
