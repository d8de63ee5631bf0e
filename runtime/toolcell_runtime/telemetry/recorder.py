"""Turns finished calls into stored spans, exported spans, metrics and log lines.

The work is done on the event loop, shortly after the reply, in short slices so that calls are not
delayed. A thread would hold the GIL for 5 ms at a time. An idle runtime does no work here.
"""

import asyncio
import contextvars
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from toolcell.telemetry import environment
from toolcell.v1 import traces_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.store import Store
from toolcell_runtime.telemetry import rows
from toolcell_runtime.telemetry.call_trace import CallTrace
from toolcell_runtime.telemetry.config import TelemetryConfig
from toolcell_runtime.telemetry.logs import log_call
from toolcell_runtime.telemetry.timeline import Content, Timeline

if TYPE_CHECKING:
    from toolcell_runtime.telemetry.export import SpanExport
    from toolcell_runtime.telemetry.metrics import Count, Metrics, Read, Readings

log = logging.getLogger(__name__)

GATHER_SECONDS = 0.25
SLICE_SECONDS = 0.0005
MAX_WAITING = 20_000
MAX_CONTENT_BYTES = 16 * 1024


class Telemetry:
    """Gives each call a Timeline, and processes finished ones in batches.

    A call never waits for this or fails because of it. What cannot be kept is dropped and counted.
    """

    def __init__(
        self,
        config: TelemetryConfig,
        store: Store,
        export: "SpanExport | None" = None,
        metrics: "Metrics | None" = None,
    ) -> None:
        self._config = config
        self._store = store
        self._export = export
        self._metrics = metrics
        self._capture = export is not None and environment.capture_content()
        self._waiting: deque[tuple[CallTrace, Sequence[bytes]]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._flushes = TaskSet()
        self._flushing = asyncio.Lock()
        self._store_failing = False
        description = "Calls and spans that could not be kept."
        self._count_dropped = self.counter("toolcell.telemetry.dropped", description, "{record}")
        self._count_dropped(0, {})

    def timeline(
        self, rpc_method: str, metadata: Mapping[str, str], protocol: str = "grpc"
    ) -> Timeline:
        return Timeline(rpc_method, metadata, self._accept, protocol)

    def gauge(self, name: str, description: str, unit: str, read: "Read") -> None:
        """`read` runs on the event loop whenever metrics are collected, and may be async."""
        if self._metrics:
            self._metrics.gauge(name, description, unit, read)

    def counter(self, name: str, description: str, unit: str) -> "Count":
        """Returns the function that adds to the counter."""
        if self._metrics:
            return self._metrics.counter(name, description, unit)
        return lambda amount, labels: None

    async def report(self, spans: Sequence[traces_pb2.Span], caller: Caller) -> None:
        """Stores a client's spans. The client exports them itself, so that is not done here."""
        await self._store.spans.add([rows.of_report(span, caller) for span in spans])
        if self._metrics:
            for span in spans:
                self._metrics.count_reported(span, caller.name)

    async def flush(self) -> None:
        """Returns once every call that has finished is in the store."""
        await asyncio.shield(self._start_flush())

    def _accept(self, trace: CallTrace, content: Content | None) -> None:
        if len(self._waiting) >= MAX_WAITING:
            self._count_dropped(1, {})
            return
        # Taken now, since a batch of whole arguments and results could fill the memory.
        parts = (
            [part[:MAX_CONTENT_BYTES] for part in content()] if self._capture and content else ()
        )
        self._waiting.append((trace, parts))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(GATHER_SECONDS, self._start_flush)

    def _start_flush(self) -> asyncio.Task[None]:
        return self._flushes.start(self._flush(), contextvars.Context())

    async def _flush(self) -> None:
        async with self._flushing:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            batch = []
            pause_at = time.monotonic() + SLICE_SECONDS
            for _ in range(len(self._waiting)):
                trace, content = self._waiting.popleft()
                try:
                    if self._metrics:
                        self._metrics.count_call(trace)
                    if not trace.count_only:
                        batch.append(rows.of_call(trace))
                        self._publish(trace, content)
                except Exception:
                    log.exception("The telemetry of call %s was lost.", trace.call_id)
                    self._count_dropped(1, {})
                if time.monotonic() > pause_at:
                    await asyncio.sleep(0)
                    pause_at = time.monotonic() + SLICE_SECONDS
            if not batch:
                return
            try:
                await self._store.spans.add(batch)
            except Exception as error:
                if not self._store_failing:
                    log.warning("Spans are being dropped, since they cannot be stored: %s", error)
                self._store_failing = True
                self._count_dropped(len(batch), {})
            else:
                self._store_failing = False

    def _publish(self, trace: CallTrace, content: Sequence[bytes]) -> None:
        if self._config.log_calls:
            log_call(trace)
        if self._export:
            self._export.send(trace, content)


@asynccontextmanager
async def open_telemetry(
    config: TelemetryConfig, store: Store, *, listen: bool = True
) -> AsyncIterator[Telemetry]:
    """A runtime that serves one command does not `listen`: several may run at once."""
    readers = environment.exporter_names("metrics")
    if config.prometheus_port:
        readers.add("prometheus")
    if not listen:
        readers.discard("prometheus")
    resource = partial(
        environment.resource, "toolcell-runtime", **{"service.instance.id": store.instance_id}
    )
    with ExitStack() as stack:
        # With nowhere to send them, the OpenTelemetry SDK is not even imported.
        metrics = export = None
        if readers:
            from toolcell_runtime.telemetry.metrics import Metrics
            from toolcell_runtime.telemetry.readers import open_readers

            metrics = Metrics(resource(), open_readers(config, readers, stack))
        if environment.exporter_names("traces"):
            from toolcell_runtime.telemetry.export import SpanExport

            export = SpanExport(resource(), environment.span_exporters())
        telemetry = Telemetry(config, store, export, metrics)
        _watch_store(telemetry, store)
        if export:
            store.checkpoints.send_to(export.send_checkpoint)
        try:
            yield telemetry
        finally:
            await telemetry.flush()
            if export:
                with suppress(RequestError):  # The store has logged why.
                    await store.checkpoints.publish()
            if shutdowns := [part.shutdown for part in (export, metrics) if part]:
                await asyncio.to_thread(environment.flush_briefly, *shutdowns)


def _watch_store(telemetry: Telemetry, store: Store) -> None:
    async def pending() -> "Readings":
        return [(await store.ledger.count_pending(), {})]

    def headroom() -> "Readings":
        free = store.headroom_bytes()
        return [] if free is None else [(free, {})]

    telemetry.gauge("toolcell.approvals.pending", "Calls that wait for approval.", "", pending)
    telemetry.gauge("toolcell.store.headroom", "Free space on the ledger's disk.", "By", headroom)
    telemetry.gauge(
        "toolcell.store.writable",
        "1 unless the latest write failed, or a restore is unconfirmed.",
        "",
        lambda: [(int(not store.problem), {})],
    )
