"""Sends and receives the frames of one call, from its input files to its END frame.

The runtime keeps the time and counts the bytes itself. When it ends a call it sends STOP, and a
supervisor that does not answer at once has its container killed from outside.
"""

import asyncio
import os
import time
from collections.abc import Callable

from toolcell_images.guest import frames
from toolcell_images.guest.frames import BadFrame
from toolcell_runtime.core.files import BadPath, Files, TooLarge, check_path
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.sandbox.protocol import outcomes
from toolcell_runtime.sandbox.protocol.outcomes import EndFrame
from toolcell_runtime.sandbox.protocol.tunnels import Tunnels, Writer
from toolcell_runtime.sandbox.spec import Changes, ExecutionResult, Job, Spec

_CHUNK_SECONDS = 10.0
_MAX_CATCH_UP_SECONDS = 1.0
# Time spent returning files does not count against the limit, if they come at least this fast.
_FILE_BYTES_A_SECOND = 4 * MIB
# A rate limit: above what a supervisor sends, and low enough to leave the loop to other calls.
_FRAME_BURST = 20_000
_FRAMES_A_SECOND = 100_000
_MAX_LINK_TARGET_BYTES = 4096

TUNNEL_KINDS = frozenset({frames.OPEN, frames.DATA, frames.EOF, frames.CREDIT, frames.RESET})


class FrameBudget:
    """Raises BadFrame if a sandbox sends frames faster than a supervisor would."""

    def __init__(self) -> None:
        self._left = _FRAME_BURST
        self._refilled = time.monotonic()

    def spend(self) -> None:
        self._left -= 1
        if self._left < 0:
            now = time.monotonic()
            if (now - self._refilled) * _FRAMES_A_SECOND < _FRAME_BURST:
                raise BadFrame("a flood of frames")
            self._left, self._refilled = _FRAME_BURST, now


class Exchange:
    """Made for each call. It trusts no frame: a wrong one raises BadFrame."""

    stop_seconds = 1.0
    """How long the supervisor has to answer STOP."""
    grace_seconds = 0.0
    """How long after the time limit STOP is sent."""

    def __init__(self, container: Writer, spec: Spec, job: Job) -> None:
        self._loop = asyncio.get_running_loop()
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self.end_frame: EndFrame | None = None
        self.forced_result: ExecutionResult | None = None
        """The runtime's own reason to end the call, which overrides the END frame."""
        self.bad_path = ""
        self.changes = Changes()
        self.tunnels: Tunnels | None = None
        self.started = self.ended = 0.0
        self._container = container
        self._spec = spec
        self._job = job
        self._seal = os.urandom(frames.SEAL_BYTES)
        self._output_left = job.output_bytes
        self._budget = FrameBudget()
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, request: bytes, *, alive: bool) -> None:
        """Send the call's files and its request, and wait until it ends or is given up."""
        cancelled = self._job.cancelled
        if cancelled.done():
            self._on_cancel(cancelled)
        elif not alive:
            self.finish()
        cancelled.add_done_callback(self._on_cancel)
        try:
            if self._job.files_in and not self.finished.done():
                await self._upload(self._job.files_in)
            if not self.finished.done():
                self._begin(request)
            del request  # It can be large, and the call long.
            await self.finished
        finally:
            cancelled.remove_done_callback(self._on_cancel)
            self.finish()

    def complete(self, result: ExecutionResult) -> ExecutionResult:
        """Adds what the call used and changed."""
        if end := self.end_frame:
            result.usage.cpu_seconds = end.cpu_microseconds / 1e6
            result.usage.peak_memory_bytes = end.peak_bytes
        result.usage.wall_seconds = self.started and self.ended - self.started
        result.changes = self.changes
        return result

    async def _upload(self, files: Files) -> None:
        batch: list[bytes] = []
        size, last = 0, ""
        for path, data in files.chunks(frames.CHUNK_BYTES):
            batch.append(frames.encode(frames.FILE, path.encode() + b"\0", data))
            if path != last and path in files.executable:
                batch.append(frames.encode(frames.EXECUTABLE, path.encode()))
            size, last = size + len(data), path
            if size >= frames.CHUNK_BYTES:
                self._write_together(batch)
                batch, size = [], 0
                await self._drain()
                if self.finished.done():
                    return
        if batch:
            self._write_together(batch)

    def _write_together(self, batch: list[bytes]) -> None:
        """One write for many frames, since each write wakes three processes."""
        self._container.write(b"".join(batch))

    async def _drain(self) -> None:
        drained = asyncio.ensure_future(self._container.drain())
        try:
            await asyncio.wait(
                (drained, self.finished), timeout=_CHUNK_SECONDS, return_when="FIRST_COMPLETED"
            )
            if not drained.done():
                self.stop(outcomes.unknown("The sandbox stopped taking the call's files."))
        finally:
            drained.cancel()

    def _begin(self, request: bytes) -> None:
        self._container.write(frames.encode(frames.CALL, self._seal, request))
        self.started = time.monotonic()
        self._set_timer(self._job.time_seconds, self._check_time)

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        """A runtime that was paused or busy first reads what the sandbox has sent meanwhile."""
        due = time.monotonic() + seconds

        def catch_up() -> None:
            lateness = max(time.monotonic() - due, 0.001)
            self._timer = self._loop.call_later(min(lateness, _MAX_CATCH_UP_SECONDS), action)

        self._timer = self._loop.call_later(seconds, catch_up)

    def stop(self, result: ExecutionResult) -> None:
        """End the call with this result, whatever the sandbox goes on to report."""
        if self.forced_result or self.finished.done():
            return
        self.forced_result = result
        if not self._timer:  # Nothing has run.
            self.finish()
            return
        self._container.write(frames.encode(frames.STOP))
        self.ended = self.ended or time.monotonic()
        self._timer.cancel()
        self._set_timer(self.stop_seconds, self.finish)

    def _on_cancel(self, reason: "asyncio.Future[str]") -> None:
        self.stop(outcomes.cancelled("Cancelled." if reason.cancelled() else reason.result()))

    def finish(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.ended = self.ended or time.monotonic()
        if not self.finished.done():
            self.finished.set_result(None)

    def receive(self, kind: int, payload: bytes) -> None:
        if not self.started or self.end_frame:
            raise BadFrame("a frame outside a call")
        self._budget.spend()
        if kind == frames.END:
            body = frames.SEAL_BYTES + frames.REPORT.size
            if len(payload) < body or not payload.startswith(self._seal):
                raise BadFrame("an END frame that is not its supervisor's")
            fields = frames.REPORT.unpack_from(payload, frames.SEAL_BYTES)
            self.end_frame = EndFrame._make((*fields, payload[body:]))
            self.finish()
        elif kind in (frames.STDOUT, frames.STDERR):
            self._on_output(kind, payload)
        elif kind == frames.FILE:
            self._on_file(payload)
        elif kind in (frames.EXECUTABLE, frames.LINK, frames.REMOVED):
            self._on_change(kind, payload)
        elif kind == frames.NOTE and len(self.changes.notes) < frames.MAX_NOTES:
            self.changes.notes.append(payload[: frames.MAX_NOTE_BYTES].decode(errors="replace"))
        else:
            self._on_other_frame(kind, payload)

    def _on_other_frame(self, kind: int, payload: bytes) -> None:
        if kind not in TUNNEL_KINDS:
            raise BadFrame(f"a frame of unknown kind {kind}")
        if not self.tunnels:
            self.tunnels = Tunnels(self._container, self._spec.ports, self._job.on_connection)
        if not self.forced_result:
            self.tunnels.receive(kind, payload)

    def _on_change(self, kind: int, payload: bytes) -> None:
        name, _, target = payload.partition(b"\0")
        path, changes, files = (
            name.decode(errors="surrogateescape"),
            self.changes,
            self._job.files_out,
        )
        try:
            check_path(path)
        except BadPath:  # The caller was never given this path, and could not ask for it.
            return
        if kind == frames.EXECUTABLE and len(files.executable) < len(files):
            files.executable.add(path)
        elif kind == frames.LINK and len(changes.links) < frames.MAX_LINKS:
            changes.links[path] = target[:_MAX_LINK_TARGET_BYTES].decode(errors="replace")
        elif kind == frames.REMOVED and len(changes.removed_paths) < frames.MAX_REMOVED:
            changes.removed_paths.append(path)

    def _on_output(self, kind: int, data: bytes) -> None:
        if kept := data[: self._output_left]:
            self._output_left -= len(kept)
            self._job.on_output("stdout" if kind == frames.STDOUT else "stderr", kept)
        if len(kept) < len(data):
            self.stop(outcomes.too_much_output(self._job))

    def _on_file(self, payload: bytes) -> None:
        if self.forced_result:
            return
        self.ended = self.ended or time.monotonic()
        name, _, data = payload.partition(b"\0")
        try:
            self._job.files_out.add(name.decode(errors="surrogateescape"), data)
        except BadPath as error:
            self.bad_path = self.bad_path or f"A file was not returned: {error}"
        except TooLarge:
            self.stop(outcomes.too_many_files(self._job))
        except OSError as error:
            self.stop(outcomes.unknown(f"The runtime could not hold the files: {error.strerror}."))

    def _check_time(self) -> None:
        job = self._job
        seconds = job.time_seconds + self.grace_seconds + job.files_out.size / _FILE_BYTES_A_SECOND
        deadline = self.started + seconds
        if (left := deadline - time.monotonic()) > 0:
            self._set_timer(left, self._check_time)
        else:
            self.stop(outcomes.timeout(job))
