"""Runs calls in one container, on any engine."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from toolcell.v1.call_pb2 import OUTCOME_OK, OUTCOME_UNKNOWN
from toolcell_images.guest import frames
from toolcell_images.guest.frames import BadFrame
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MAX_RESULT_BYTES, MIB
from toolcell_runtime.sandbox.engines.engine import Container, Engine, EngineError
from toolcell_runtime.sandbox.protocol import outcomes
from toolcell_runtime.sandbox.protocol.exchange import Exchange
from toolcell_runtime.sandbox.requests import call_request, marshalled, setup_settings
from toolcell_runtime.sandbox.spec import BrokenTool, ExecutionResult, Job, Spec, Tunnel

# The first warm-up call loads the handler. The second takes the path of a real call, which wakes
# a stopped worker and finds the handler loaded. It only saves time if no call is waiting.
_WARM_UP_CALLS = 2
_MAX_FRAME_BYTES = (
    frames.STREAM_HEADER.size + frames.SEAL_BYTES + frames.REPORT.size + MAX_RESULT_BYTES
)
_PING = frames.encode(frames.PING)
_PING_VALID_SECONDS = 0.1


class Sandbox:
    """One container, and the `Receiver` of its stream. The pool starts it and removes it.

    It runs one call and is then no longer `alive`, unless a WorkspaceSandbox takes it over.
    """

    container: Container

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.id = ""
        self.warm = False
        """Whether it was ready before it was asked for."""
        self.alive = True
        """Whether it can take a call."""
        self.on_death: Callable[[], None] | None = None
        """Called if it ends while no call runs."""
        self.on_frame: Callable[[int, bytes], None] | None = None
        """Takes every frame, once the sandbox is a workspace."""
        self._decoder = frames.Decoder(_MAX_FRAME_BYTES)
        self._protocol_error: ExecutionResult | None = None
        self._exchange: Exchange | None = None
        self._stream_abandoned = False
        self._pong: asyncio.Future[None] | None = None
        self._last_pong = 0.0

    async def start(self, engine: Engine) -> None:
        self.container = await engine.start(self.spec, self)
        self.id = self.container.id

    async def load(self, seconds: float, is_awaited: Callable[[], bool] = bool) -> int:
        """Returns the bytes that loading the tool took, or 0. Raises BrokenTool or EngineError."""
        setup = marshalled(**setup_settings(self.spec) | dict(self.container.settings))
        self.container.write(frames.encode(frames.SETUP, setup))
        if self.container.settings.get("preloaded") and is_awaited():
            await self._wait_until_up(seconds)
            return 0
        output = bytearray()
        job = unprivileged_job(b"{}", seconds, 4 * MIB, output)
        for _ in range(_WARM_UP_CALLS):
            result = await self.run(job, warm_up=True)
            if result.outcome == OUTCOME_UNKNOWN:
                raise EngineError("The engine lost a sandbox that was starting.")
            if result.outcome != OUTCOME_OK:
                tail = output[-2000:].decode(errors="replace")
                problem = f"{self.spec.tool} could not be loaded. {result.error}\n{tail}"
                raise BrokenTool(problem.strip())
            if is_awaited():
                self._last_pong = time.monotonic()  # Its answer is as good as a ping's.
                break
        if not self.alive:
            raise BrokenTool(f"{self.spec.tool} exited while loading.")
        return min(result.usage.peak_memory_bytes, self.spec.limits.memory_mib * MIB)

    async def _wait_until_up(self, seconds: float) -> None:
        if (pong := self.ping()) and not (await asyncio.wait((pong,), timeout=seconds))[0]:
            raise EngineError(f"A sandbox did not answer within {seconds:g} s of its start.")
        if not self.alive:
            cause = (await self.container.exit_status()).stderr_tail
            raise EngineError(f"A sandbox ended as it started. {cause}".strip())

    @property
    def recently_pinged(self) -> bool:
        """Whether it has just answered a ping, or is being asked."""
        return self._pong is not None or time.monotonic() - self._last_pong < _PING_VALID_SECONDS

    def ping(self) -> "asyncio.Future[None] | None":
        """None if it has just answered. Else a future, done when it answers or dies."""
        if self.alive and not self.recently_pinged:
            self.container.write(_PING)
            self._pong = asyncio.get_running_loop().create_future()
        return self._pong

    async def run(self, job: Job, *, warm_up: bool = False) -> ExecutionResult:
        """Never raises for what a tool or engine did. Once it returns, nothing of the call runs."""
        assert not self._exchange, "a sandbox runs one call at a time"
        exchange = self._exchange = Exchange(self.container, self.spec, job)
        was_alive, self.alive = self.alive, False
        try:
            await exchange.run(call_request(job, keep=warm_up, warm_up=warm_up), alive=was_alive)
        except asyncio.CancelledError:
            self.container.write(frames.encode(frames.STOP))
            self._stream_abandoned = True
            raise
        finally:
            self._exchange = None
            if exchange.tunnels:
                await exchange.tunnels.close()
        if end := exchange.end_frame:
            result = exchange.forced_result or outcomes.from_end_frame(end, self.spec.limits, job)
            if exchange.bad_path and result.outcome == OUTCOME_OK:
                result = outcomes.failed(exchange.bad_path)
            interrupted = exchange.forced_result or self._stream_abandoned
            self.alive = warm_up and end.reusable and not interrupted
        else:
            result = await self.abandon(exchange)
        result.usage.warm, result.usage.engine = self.warm, self.container.engine
        return exchange.complete(result)

    async def abandon(self, exchange: Exchange) -> ExecutionResult:
        """The result of a call that got no END frame. Once it returns, nothing runs here."""
        forced = exchange.forced_result or self._protocol_error
        self.stream_ended()
        try:
            if not forced:
                return outcomes.from_exit(await self.container.exit_status(), self.spec.limits)
            if exchange.started:
                await self.container.kill()
            return replace(forced)
        except EngineError as error:
            return outcomes.unknown(str(error))

    def data_received(self, data: bytes) -> None:
        if self._stream_abandoned:
            return
        try:
            for kind, payload in self._decoder.feed(data):
                if kind == frames.PONG and self._pong:
                    self._last_pong = time.monotonic()
                    self._release_pong()
                elif self._exchange:
                    self._exchange.receive(kind, payload)
                elif self.on_frame:
                    self.on_frame(kind, payload)
                else:
                    raise BadFrame("a frame outside a call")
        except BadFrame as error:
            self._protocol_error = outcomes.protocol_error(str(error))
            if self._exchange:
                self._exchange.end_frame = None
            self.stream_ended()

    def stream_ended(self) -> None:
        self.alive = False
        self._stream_abandoned = True
        self._release_pong()
        if self._exchange:
            self._exchange.finish()
        elif self.on_death:
            self.on_death()

    def _release_pong(self) -> None:
        if self._pong and not self._pong.done():
            self._pong.set_result(None)
        self._pong = None


def unprivileged_job(arguments: bytes, seconds: float, output_bytes: int, output: bytearray) -> Job:
    """A job with no secrets, files or egress. Its output is added to `output`."""

    async def hang_up(port: int, tunnel: Tunnel) -> None:
        tunnel.close()

    return Job(
        arguments=arguments,
        time_seconds=seconds,
        output_bytes=output_bytes,
        files_out=Files(0),
        on_output=lambda _, data: output.extend(data),
        on_connection=hang_up,
        cancelled=asyncio.get_running_loop().create_future(),
    )
