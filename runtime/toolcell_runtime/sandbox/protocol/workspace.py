"""Runs many calls side by side in one container, each on its own stream of the one channel.

The supervisor keeps a call's time and output limits here, so that passing one costs only that call.
The runtime still counts both, and destroys the container if the supervisor fails to.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from toolcell_images.guest import frames, layout
from toolcell_images.guest.frames import BadFrame
from toolcell_runtime.core.limits import MAX_RESULT_BYTES, MIB
from toolcell_runtime.sandbox.engines.engine import Container
from toolcell_runtime.sandbox.protocol import outcomes
from toolcell_runtime.sandbox.protocol.exchange import TUNNEL_KINDS, Exchange, FrameBudget
from toolcell_runtime.sandbox.protocol.sandbox import Sandbox
from toolcell_runtime.sandbox.protocol.tunnels import Tunnels
from toolcell_runtime.sandbox.requests import call_request, marshalled, setup_settings
from toolcell_runtime.sandbox.spec import ExecutionResult, Job, Spec, Stream, Tunnel

_MAX_OUTPUT_FILE_BYTES = 64 * MIB
_COLD_SECONDS = 0.05  # After this long without a call, waking the supervisor saves time.
_TRANSFER_SECONDS = 60

_T = TypeVar("_T")


class TransferFailed(Exception):
    """A workspace's files could not be exported or imported."""


class WorkspaceSandbox:
    """Turns a warm sandbox that has served no call into a workspace. The pool still removes it.

    `cpu_seconds` is for its whole life. If it is `confined`, the file tools reach only the work
    folder. `side_by_side` is as in `run`, for the sandbox's own tool.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        on_connection: Callable[[int, Tunnel], Awaitable[None]],
        *,
        cpu_seconds: float,
        confined: bool,
        side_by_side: bool,
    ) -> None:
        self.taken = sandbox
        self.id = sandbox.id
        self._tunnels: Tunnels | None = Tunnels(
            sandbox.container, sandbox.spec.ports, on_connection
        )
        self.on_cpu_used: Callable[[int], None] = lambda microseconds: None
        """Told what its processes use, in calls and between them: before each call's end, and
        otherwise within a second of every tenth of a second."""
        self._cpu_seconds = cpu_seconds
        self._cpu_counted, self._opened = 0, time.monotonic()
        self._container = sandbox.container
        self._last_call = 0.0
        self._programs = {sandbox.spec: 0}
        self._stream_ids = itertools.count(1)
        self._streams: dict[int, _Stream] = {}
        self._budget = FrameBudget()
        limits = sandbox.spec.limits
        settings = marshalled(
            program=setup_settings(sandbox.spec) | {"side_by_side": side_by_side},
            cpu_seconds=cpu_seconds,
            memory_bytes=limits.memory_mib * MIB,
            processes=limits.processes,
            output_file_bytes=min(limits.scratch_mib * MIB // 4, _MAX_OUTPUT_FILE_BYTES),
            confined=confined,
        )
        sandbox.on_frame, sandbox.on_death = self._receive, self._on_death
        self._container.write(frames.encode(frames.WORKSPACE, settings))

    @property
    def alive(self) -> bool:
        return self.taken.alive

    def expect(self) -> None:
        """A call is about to come. Waking the supervisor now overlaps the work in between."""
        previous, self._last_call = self._last_call, time.monotonic()
        if self._last_call - previous > _COLD_SECONDS:
            self._container.write(frames.encode(frames.WAKE))

    async def run(self, spec: Spec, job: Job, *, side_by_side: bool) -> ExecutionResult:
        """Runs a tool, which is loaded into the workspace's image if this is its first call there.

        A tool that runs `side_by_side` gets a process for each call. Any other keeps its state in
        one process, and its calls must take turns. Never raises for what a tool or engine did.
        """
        program = self._program(spec, side_by_side)
        request = call_request(job, keep=True, program=program, output_bytes=job.output_bytes)
        return await self._call(spec, job, request)

    async def run_file_tool(self, spec: Spec, job: Job) -> ExecutionResult:
        request = call_request(job, keep=True, file_tool=spec.tool, result_bytes=MAX_RESULT_BYTES)
        return await self._call(spec, job, request)

    def stop_processes(self) -> None:
        """Kill every process, and so lose every variable. The files stay."""
        self._container.write(frames.encode(frames.STOP_PROCESSES))

    async def close_tunnels(self) -> None:
        """End its outbound connections, and accept no more."""
        tunnels, self._tunnels = self._tunnels, None
        if tunnels:
            await tunnels.close()

    async def export_files(self, *, packages: bool = False) -> AsyncGenerator[bytes]:
        """The work folder, and pip's `packages`, as a tar file that the sandbox makes."""
        with self._open_stream() as stream:
            while True:
                stream.write(frames.encode(frames.EXPORT, bytes(packages)))
                if not (chunk := await stream.transfer_reply()):
                    return
                yield chunk

    async def import_files(self, archive: AsyncIterable[bytes]) -> None:
        """Unpack what `export_files` gave, before any call has run."""
        with self._open_stream() as stream:
            async for chunk in archive:
                if chunk:
                    stream.write(frames.encode(frames.ARCHIVE, chunk))
                    await _in_time(stream.drain())
            stream.write(frames.encode(frames.ARCHIVE))
            await stream.transfer_reply()

    async def _call(self, spec: Spec, job: Job, request: bytes) -> ExecutionResult:
        with self._open_stream() as stream:
            exchange = stream.exchange = _WorkspaceExchange(stream, spec, job)
            await exchange.run(request, alive=self.alive)
        if not (end := exchange.end_frame):
            if exchange.forced_result and not exchange.started:
                return exchange.complete(exchange.forced_result)
            return exchange.complete(await self.taken.abandon(exchange))
        if end.hits & frames.HIT_WORKSPACE_CPU:
            return exchange.complete(outcomes.out_of_workspace_cpu(self._cpu_seconds))
        own = {"cpu_seconds": spec.limits.cpu_seconds}
        limits = self.taken.spec.limits.model_copy(update=own)
        return exchange.complete(
            exchange.forced_result or outcomes.from_end_frame(end, limits, job)
        )

    def _program(self, spec: Spec, side_by_side: bool) -> int:
        if spec not in self._programs:
            number = self._programs[spec] = len(self._programs)
            image_variables = self.taken.spec.program.environment
            here = replace(spec, program=replace(spec.program, environment=image_variables))
            settings = setup_settings(here, f"{layout.CODE}-{number}")
            payload = marshalled(**settings, side_by_side=side_by_side)
            self._container.write(frames.encode(frames.PROGRAM, payload))
        return self._programs[spec]

    @contextmanager
    def _open_stream(self) -> Iterator["_Stream"]:
        stream = _Stream(self._container, next(self._stream_ids))
        self._streams[stream.id] = stream
        if not self.alive:
            stream.on_death()
        try:
            yield stream
        finally:
            del self._streams[stream.id]
            if not (stream.exchange and stream.exchange.end_frame):
                stream.write(frames.encode(frames.STOP))

    def _receive(self, kind: int, payload: bytes) -> None:
        if kind == frames.STREAM and len(payload) >= frames.STREAM_HEADER.size:
            number, kind, _ = frames.STREAM_HEADER.unpack_from(payload)
            if stream := self._streams.get(number):  # Otherwise we have just given up on it.
                stream.receive(kind, payload[frames.STREAM_HEADER.size :])
                return
        elif kind == frames.CPU_USED and len(payload) == frames.ID.size:
            self._count_cpu(*frames.ID.unpack(payload))
        elif kind in TUNNEL_KINDS:
            if self._tunnels:
                self._tunnels.receive(kind, payload)
        else:
            raise BadFrame(f"a frame of unknown kind {kind}")
        self._budget.spend()

    def _count_cpu(self, microseconds: int) -> None:
        """No more than it can have used, so that a false report cannot spend a shared quota."""
        possible = (time.monotonic() - self._opened + 1) * self.taken.spec.limits.cpus * 1e6
        used = min(microseconds, int(possible) - self._cpu_counted)
        self._cpu_counted += used
        self.on_cpu_used(used)

    def _on_death(self) -> None:
        for stream in self._streams.values():
            stream.on_death()


class _Stream:
    """One call's or one transfer's share of the channel."""

    def __init__(self, container: Container, id: int) -> None:
        self.id = id
        self.exchange: Exchange | None = None
        self._container = container
        self._replies: asyncio.Queue[bytes | TransferFailed] = asyncio.Queue()

    def write(self, *whole_frames: bytes) -> None:
        parts, tag = [], frames.ID.pack(self.id)
        for frame in whole_frames:
            parts += [frames.HEADER.pack(frames.STREAM, len(tag) + len(frame)), tag, frame]
        self._container.write(b"".join(parts))

    async def drain(self) -> None:
        await self._container.drain()

    def receive(self, kind: int, payload: bytes) -> None:
        if self.exchange:
            self.exchange.receive(kind, payload)
        elif kind not in (frames.ARCHIVE, frames.TRANSFER_END) or self._replies.qsize():
            raise BadFrame("a frame that no transfer asked for")
        elif kind == frames.TRANSFER_END and payload:
            self._replies.put_nowait(TransferFailed(_text(payload)))
        else:
            self._replies.put_nowait(payload)

    async def transfer_reply(self) -> bytes:
        """More of an archive, or nothing once the transfer has succeeded."""
        if isinstance(reply := await _in_time(self._replies.get()), TransferFailed):
            raise reply
        return reply

    def on_death(self) -> None:
        self._replies.put_nowait(TransferFailed("The workspace's sandbox ended."))
        if self.exchange:
            self.exchange.finish()


class _WorkspaceExchange(Exchange):
    """An exchange that also takes what only a workspace's supervisor reports."""

    stop_seconds = 10.0
    grace_seconds = frames.LOAD_SECONDS + stop_seconds

    def __init__(self, stream: _Stream, spec: Spec, job: Job) -> None:
        super().__init__(stream, spec, job)
        self._uncut: dict[int, Stream] = {frames.STDOUT: "stdout", frames.STDERR: "stderr"}
        self._stream = stream

    def _write_together(self, batch: list[bytes]) -> None:
        self._stream.write(*batch)

    def _on_other_frame(self, kind: int, payload: bytes) -> None:
        if kind == frames.STATE_RESET:
            self.changes.state_reset = True
        elif kind == frames.OUTPUT_CUT and payload and payload[0] in self._uncut:
            self._job.on_output_cut(self._uncut.pop(payload[0]), payload[1 : frames.MAX_NOTE_BYTES])
        else:
            raise BadFrame(f"a frame of kind {kind} that does not belong in a call")

    def complete(self, result: ExecutionResult) -> ExecutionResult:
        if self.bad_path:  # The file is still in the workspace, so the call need not fail.
            self.changes.notes.append(self.bad_path)
        return super().complete(result)


async def _in_time(step: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout(_TRANSFER_SECONDS):
            return await step
    except TimeoutError:
        raise TransferFailed(f"The sandbox did not answer for {_TRANSFER_SECONDS} s.") from None


def _text(payload: bytes) -> str:
    return payload[: frames.MAX_NOTE_BYTES].decode(errors="replace")
