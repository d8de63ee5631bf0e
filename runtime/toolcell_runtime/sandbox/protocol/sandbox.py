"""One container and its channel, on any engine."""

import asyncio
import time
from collections.abc import Callable

from toolcell.v1.call_pb2 import OUTCOME_OK, OUTCOME_UNKNOWN
from toolcell_images.guest import frames
from toolcell_images.guest.frames import BadFrame
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MAX_RESULT_BYTES, MIB
from toolcell_runtime.sandbox.engines.engine import Container, Engine, EngineError
from toolcell_runtime.sandbox.protocol import outcomes
from toolcell_runtime.sandbox.protocol.exchange import Exchange
from toolcell_runtime.sandbox.protocol.requests import call_request, setup_request
from toolcell_runtime.sandbox.spec import BrokenTool, ExecutionResult, Job, Spec, Tunnel

# The first loads the handler. The second takes the path of a real call, which wakes a stopped
# worker and finds the handler loaded.
_REHEARSALS = 2
_PING = frames.encode(frames.PING)
_PROOF_SECONDS = 0.1


class Sandbox:
    container: Container

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.id = ""
        self.warm = False
        """Whether it was ready before it was asked for."""
        self.keep = False
        self.alive = True
        """Whether it can take a call."""
        self.on_death: Callable[[Sandbox], None] | None = None
        """Called if it ends while no call runs."""
        self._decoder = frames.Decoder(frames.SEAL_BYTES + frames.REPORT.size + MAX_RESULT_BYTES)
        self._exchange: Exchange | None = None
        self._deaf = self._has_served = False
        self._pong: asyncio.Future[None] | None = None
        self._ponged = 0.0

    async def start(self, engine: Engine) -> None:
        self.container = await engine.start(self.spec, self)
        self.id = self.container.id

    async def prepare(self, seconds: float) -> int:
        """Load the tool, and return the bytes that took. Raises BrokenTool or EngineError."""
        setup = setup_request(self.spec, self.container.settings)
        self.container.write(frames.encode(frames.SETUP, setup))
        said = bytearray()
        job = unprivileged_job(b"{}", seconds, 4 * MIB, said)
        for _ in range(_REHEARSALS):
            ending = await self._run(job, rehearsal=True)
            if ending.outcome == OUTCOME_UNKNOWN:
                raise EngineError("The engine lost a sandbox that was starting.")
            if ending.outcome != OUTCOME_OK:
                output = said[-2000:].decode(errors="replace")
                problem = f"{self.spec.tool} could not be loaded. {ending.error}\n{output}"
                raise BrokenTool(problem.strip())
        return min(ending.usage.peak_memory_bytes, self.spec.limits.memory_mib * MIB)

    @property
    def proven(self) -> bool:
        """Whether it has just answered a ping, or is being asked."""
        return self._pong is not None or time.monotonic() - self._ponged < _PROOF_SECONDS

    def ping(self) -> "asyncio.Future[None] | None":
        """None if it has just answered. Else a future, done when it answers or dies."""
        if self.alive and not self.proven:
            self.container.write(_PING)
            self._pong = asyncio.get_running_loop().create_future()
        return self._pong

    async def run(self, job: Job) -> ExecutionResult:
        """Never raises for what a tool or engine did. Once it returns, nothing of the call runs."""
        return await self._run(job, rehearsal=False)

    async def _run(self, job: Job, *, rehearsal: bool) -> ExecutionResult:
        assert not self._exchange, "a sandbox runs one call at a time"
        exchange = self._exchange = Exchange(self.container, self.spec, job)
        if job.cancelled.done():
            exchange.on_cancel(job.cancelled)
        elif not self.alive:
            exchange.settle()
        self.alive = False
        job.cancelled.add_done_callback(exchange.on_cancel)
        try:
            if job.files_in and not exchange.settled.done():
                await exchange.upload()
            if not exchange.settled.done():
                exchange.begin(call_request(job, keep=self.keep, rehearsal=rehearsal))
            await exchange.settled
        except asyncio.CancelledError:
            self.container.write(frames.encode(frames.STOP))
            self._deaf = True
            raise
        finally:
            job.cancelled.remove_done_callback(exchange.on_cancel)
            exchange.settle()
            self._exchange = None
            if exchange.tunnels:
                await exchange.tunnels.close()
        ending = await self._conclude(exchange, job)
        if report := exchange.report:
            ending.usage.cpu_seconds = report.cpu_microseconds / 1e6
            ending.usage.peak_memory_bytes = report.peak_bytes
            kept = self.keep or rehearsal
            self.alive = kept and report.reusable and not (exchange.imposed or self._deaf)
        ending.usage.wall_seconds = exchange.started and exchange.ended - exchange.started
        ending.usage.warm = self.warm or self._has_served
        self._has_served = not rehearsal
        return ending

    async def _conclude(self, exchange: Exchange, job: Job) -> ExecutionResult:
        if exchange.report:
            ending = exchange.imposed or outcomes.of_report(exchange.report, self.spec.limits, job)
            if exchange.bad_path and ending.outcome == OUTCOME_OK:
                return outcomes.failed(exchange.bad_path)
            return ending
        self._deaf = True
        try:
            if not exchange.imposed:
                return outcomes.of_death(await self.container.post_mortem(), self.spec.limits)
            if exchange.started:
                await self.container.kill()
            return exchange.imposed
        except EngineError as error:
            return outcomes.unknown(str(error))

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        try:
            for kind, payload in self._decoder.feed(data):
                if kind == frames.PONG and self._pong:
                    self._ponged = time.monotonic()
                    self._release_pong()
                elif self._exchange:
                    self._exchange.receive(kind, payload)
                else:
                    raise BadFrame("a frame outside a call")
        except BadFrame as error:
            if exchange := self._exchange:
                exchange.report = None
                exchange.imposed = exchange.imposed or outcomes.garbled(str(error))
            self.stream_ended()

    def stream_ended(self) -> None:
        self.alive = False
        self._deaf = True
        self._release_pong()
        if self._exchange:
            self._exchange.settle()
        elif self.on_death:
            self.on_death(self)

    def _release_pong(self) -> None:
        if self._pong and not self._pong.done():
            self._pong.set_result(None)
        self._pong = None


def unprivileged_job(arguments: bytes, seconds: float, output_bytes: int, said: bytearray) -> Job:
    """A job with no caller: no secrets, files or egress. Both streams are added to `said`."""

    async def hang_up(port: int, tunnel: Tunnel) -> None:
        tunnel.close()

    return Job(
        arguments=arguments,
        time_seconds=seconds,
        output_bytes=output_bytes,
        files_out=Files(0),
        on_output=lambda _, data: said.extend(data),
        on_connection=hang_up,
        cancelled=asyncio.get_running_loop().create_future(),
    )
