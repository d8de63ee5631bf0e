"""The runtime's metrics. This is imported only when something reads them."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from opentelemetry.metrics import CallbackOptions, Histogram, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import Resource

from toolcell.v1 import traces_pb2
from toolcell_runtime.telemetry.call_trace import CallTrace

Readings = Iterable[tuple[float, Mapping[str, str]]]
Read = Callable[[], Readings | Awaitable[Readings]]
Count = Callable[[int, Mapping[str, str]], None]

MAX_MODELS = 100
MAX_MODELS_PER_CALLER = 20

_TOOL = "toolcell.tool.name"
_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 300, 3600),
)
_TOKENS = {
    "input_tokens": "Tokens sent to models, cached ones included.",
    "output_tokens": "Tokens that models wrote.",
    "cache_read.input_tokens": "Input tokens read from a provider's cache.",
    "cache_write.input_tokens": "Input tokens written to a provider's cache.",
}


class Metrics:
    """The instruments, owned by Telemetry. Labels that callers choose are limited in number."""

    def __init__(self, resource: Resource, readers: Sequence[MetricReader]) -> None:
        self._loop = asyncio.get_running_loop()
        self._provider = MeterProvider(
            readers, resource, exemplar_filter=AlwaysOffExemplarFilter(), shutdown_on_exit=False
        )
        self._meter = self._provider.get_meter("toolcell.runtime")
        counter = self._meter.create_counter
        self._calls = counter("toolcell.calls", "{call}", "Calls, by tool and outcome.")
        self._takes = counter(
            "toolcell.pool.takes", "{sandbox}", "Sandboxes taken: a hit was already running."
        )
        self._connections = counter(
            "toolcell.connections", "{connection}", "Tools' attempts to reach the outside."
        )
        self._tokens = {
            f"gen_ai.usage.{name}": counter(
                f"gen_ai.client.inference.usage.{name}", "{token}", description
            )
            for name, description in _TOKENS.items()
        }
        self._rpc_time = self._histogram("rpc.server.call.duration", "Time to answer a call.")
        self._tool_time = self._histogram("toolcell.tool.duration", "A tool's running time.")
        self._phase_time = self._histogram("toolcell.phase.duration", "Time in a call's phases.")
        self._model_time = self._histogram("gen_ai.client.inference.duration", "A model's turn.")
        self._models: dict[tuple[str, str], str] = {}

    def count_call(self, trace: CallTrace) -> None:
        # A caller can name any tool, and must not be able to make a series of each.
        tool = trace.tool if trace.tool_version else "(unknown)"
        self._calls.add(1, {_TOOL: tool, "toolcell.outcome": trace.outcome or trace.status})
        if trace.rpc_method:
            self._rpc_time.record(max(0, trace.end - trace.start) / 1e9, trace.rpc_attributes)
        for phase, start, end in trace.phases:
            seconds = max(0, end - start) / 1e9
            self._phase_time.record(seconds, {"toolcell.phase": phase})
            if phase == "run":
                self._tool_time.record(seconds, {_TOOL: tool})
        if trace.sandbox_id and not trace.workspace_id:
            self._takes.add(1, {_TOOL: tool, "result": "hit" if trace.warm else "miss"})
        for connection in trace.connections:
            result = "allowed" if connection.allowed else "refused"
            self._connections.add(1, {_TOOL: tool, "result": result})

    def count_reported(self, span: traces_pb2.Span, caller: str) -> None:
        """Model turns are counted here, since an orchestrator may not live to be scraped."""
        reported = span.attributes
        if reported.get("gen_ai.operation.name") != "chat":
            return
        provider, model = self._model(reported, caller)
        labels = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
        }
        for key, counter in self._tokens.items():
            count = reported.get(key, "")
            if count.isdecimal() and len(count) < 10:
                counter.add(int(count), labels)
        if span.error:
            labels = {**labels, "error.type": "_OTHER"}
        self._model_time.record((span.end_unix_nano - span.start_unix_nano) / 1e9, labels)

    def counter(self, name: str, description: str, unit: str) -> Count:
        return self._meter.create_counter(name, unit, description).add

    def gauge(self, name: str, description: str, unit: str, read: Read) -> None:
        async def on_loop() -> list[Observation]:
            readings = read()
            if inspect.isawaitable(readings):
                readings = await readings
            return [Observation(value, labels) for value, labels in readings]

        def observe(_: CallbackOptions) -> list[Observation]:
            # Readers collect in their own threads, and what a gauge reads belongs to the loop.
            return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result(timeout=2)

        self._meter.create_observable_gauge(name, [observe], unit, description)

    def shutdown(self) -> None:
        self._provider.shutdown()

    def _histogram(self, name: str, description: str) -> Histogram:
        return self._meter.create_histogram(
            name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
        )

    def _model(self, reported: Mapping[str, str], caller: str) -> tuple[str, str]:
        """Callers choose these labels, so each caller may add only a few."""
        model = (
            reported.get("gen_ai.provider.name", "")[:64],
            reported.get("gen_ai.request.model", "")[:128],
        )
        if model not in self._models:
            added = sum(name == caller for name in self._models.values())
            if len(self._models) >= MAX_MODELS or added >= MAX_MODELS_PER_CALLER:
                return "_OTHER", "_OTHER"
            self._models[model] = caller
        return model
