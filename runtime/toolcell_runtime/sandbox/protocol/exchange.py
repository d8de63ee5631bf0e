"""One call's frames, from its files going in to its END. No frame is trusted.

The runtime keeps the time and counts the bytes itself. When it ends a call it sends STOP, and a
supervisor that does not answer at once has its container killed from outside.
"""

import asyncio
import os
import time

from toolcell_images.guest import frames
from toolcell_images.guest.frames import BadFrame
from toolcell_runtime.core.files import BadPath, TooLarge
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.sandbox.engines.engine import Container
from toolcell_runtime.sandbox.protocol import outcomes
from toolcell_runtime.sandbox.protocol.outcomes import EndFrame
from toolcell_runtime.sandbox.protocol.tunnels import Tunnels
from toolcell_runtime.sandbox.spec import ExecutionResult, Job, Spec

_STOP_SECONDS = 1.0
_CHUNK_SECONDS = 10.0
# Returning files is not the tool's running time, so long as they come at least this fast.
_FILE_BYTES_A_SECOND = 4 * MIB
# Several times what a supervisor can send, and few enough to leave the loop to other calls.
_FRAMES_AT_ONCE = 20_000
_FRAMES_A_SECOND = 100_000

_TUNNEL_KINDS = frozenset({frames.OPEN, frames.DATA, frames.EOF, frames.CREDIT, frames.RESET})


class Exchange:
    def __init__(self, container: Container, spec: Spec, job: Job) -> None:
        self._loop = asyncio.get_running_loop()
        self.settled: asyncio.Future[None] = self._loop.create_future()
        self.report: EndFrame | None = None
        self.imposed: ExecutionResult | None = None
        """The runtime's own reason to end the call, which outranks the report."""
        self.bad_path = ""
        self.tunnels: Tunnels | None = None
        self.started = self.ended = 0.0
        self._container = container
        self._spec = spec
        self._job = job
        self._seal = os.urandom(frames.SEAL_BYTES)
        self._room = job.output_bytes
        self._frames_left = _FRAMES_AT_ONCE
        self._refilled = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def upload(self) -> None:
        assert self._job.files_in
        for path, data in self._job.files_in.chunks():
            self._container.write(frames.encode(frames.FILE, path.encode() + b"\0" + data))
            drained = asyncio.ensure_future(self._container.drain())
            try:
                await asyncio.wait(
                    (drained, self.settled), timeout=_CHUNK_SECONDS, return_when="FIRST_COMPLETED"
                )
                if not drained.done():
                    self.impose(outcomes.unknown("The sandbox stopped taking the call's files."))
            finally:
                drained.cancel()
            if self.settled.done():
                return

    def begin(self, request: bytes) -> None:
        self._container.write(frames.encode(frames.CALL, self._seal + request))
        self.started = self._refilled = time.monotonic()
        self._timer = self._loop.call_later(self._job.time_seconds, self._check_time)

    def impose(self, ending: ExecutionResult) -> None:
        if self.imposed or self.settled.done():
            return
        self.imposed = ending
        if not self._timer:  # Nothing has run.
            self.settle()
            return
        self._container.write(frames.encode(frames.STOP))
        self.ended = self.ended or time.monotonic()
        self._timer.cancel()
        self._timer = self._loop.call_later(_STOP_SECONDS, self.settle)

    def on_cancel(self, reason: "asyncio.Future[str]") -> None:
        self.impose(outcomes.cancelled("Cancelled." if reason.cancelled() else reason.result()))

    def settle(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.ended = self.ended or time.monotonic()
        if not self.settled.done():
            self.settled.set_result(None)

    def receive(self, kind: int, payload: bytes) -> None:
        if not self.started or self.report:
            raise BadFrame("a frame outside a call")
        self._frames_left -= 1
        if self._frames_left < 0:
            self._refill()
        if kind == frames.END:
            body = frames.SEAL_BYTES + frames.REPORT.size
            if len(payload) < body or not payload.startswith(self._seal):
                raise BadFrame("a report that is not its supervisor's")
            fields = frames.REPORT.unpack_from(payload, frames.SEAL_BYTES)
            self.report = EndFrame._make((*fields, payload[body:]))
            self.settle()
        elif kind in (frames.STDOUT, frames.STDERR):
            self._on_output(kind, payload)
        elif kind == frames.FILE:
            self._on_file(payload)
        elif kind in _TUNNEL_KINDS:
            if not self.tunnels:
                self.tunnels = Tunnels(self._container, self._spec.ports, self._job.on_connection)
            if not self.imposed:
                self.tunnels.receive(kind, payload)
        else:
            raise BadFrame(f"a frame of unknown kind {kind}")

    def _refill(self) -> None:
        now = time.monotonic()
        earned = int((now - self._refilled) * _FRAMES_A_SECOND)
        if earned < _FRAMES_AT_ONCE:
            raise BadFrame("a flood of frames")
        self._frames_left, self._refilled = _FRAMES_AT_ONCE, now

    def _on_output(self, kind: int, data: bytes) -> None:
        if kept := data[: self._room]:
            self._room -= len(kept)
            self._job.on_output("stdout" if kind == frames.STDOUT else "stderr", kept)
        if len(kept) < len(data):
            self.impose(outcomes.too_much_output(self._job))

    def _on_file(self, payload: bytes) -> None:
        if self.imposed:
            return
        self.ended = self.ended or time.monotonic()
        name, _, data = payload.partition(b"\0")
        try:
            self._job.files_out.add(name.decode(errors="surrogateescape"), data)
        except BadPath as error:
            self.bad_path = self.bad_path or f"A file was not returned: {error}"
        except TooLarge:
            self.impose(outcomes.too_many_files(self._job))
        except OSError as error:
            self.impose(
                outcomes.unknown(f"The runtime could not hold the files: {error.strerror}.")
            )

    def _check_time(self) -> None:
        job = self._job
        deadline = self.started + job.time_seconds + job.files_out.size / _FILE_BYTES_A_SECOND
        if (left := deadline - time.monotonic()) > 0:
            self._timer = self._loop.call_later(max(left, 0.001), self._check_time)
        else:
            self.impose(outcomes.timeout(job))
