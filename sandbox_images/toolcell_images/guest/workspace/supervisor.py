"""PID 1 of a sandbox that has become a workspace. It still never runs a tool's code.

It guarantees:
- Calls run side by side, each on a stream of its own, and each CALL gets one END.
- A call that fails, runs too long or is stopped costs no file and no earlier call's process.
- Processes go on between calls, until the workspace has used up its CPU time.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import marshal
import os
import select
import time

from .. import frames, work_folder, worker
from ..channel import read_some
from ..meter import count_tasks
from ..worker_process import exit_code_of, signal_process
from .file_tools import FileTools, Upload, fail
from .pipes import Pipes
from .processes import MemoryGuard
from .stream import Stream
from .tool_call import ToolCall
from .workers import NEVER, Program, Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterator
    from typing import Any

    from ..channel import Channel
    from ..meter import Meter, Usage
    from ..tunnels import Tunnels
    from ..work_folder import WorkFolder
    from ..worker_process import WorkerProcess

_SAMPLE_SECONDS = 0.1
_IDLE_SAMPLE_SECONDS = 1.0
_GUARD_SECONDS = 0.01
_CPU_WORTH_REPORTING_MICROSECONDS = 100_000
_IDLE_GUARD_SECONDS = 0.04
# A new worker, a shell and one command.
_PROCESSES_FOR_A_CALL = 3


class Workspace:
    """Serves the channel in place of the `Supervisor` that warmed the sandbox, with its parts."""

    def __init__(
        self,
        settings: dict[str, Any],
        channel: Channel,
        meter: Meter,
        tunnels: Tunnels,
        folder: WorkFolder,
    ) -> None:
        self.meter = meter
        self.folder = folder
        self.output_file_bytes: int = settings["output_file_bytes"]
        self.calls: dict[int, ToolCall] = {}
        self.reports: list[Iterator[None]] = []
        """The ends of calls, which take turns to send what has changed in the work folder."""
        self._channel = channel
        self._pipes = Pipes()
        self._tunnels = tunnels
        self._files = FileTools(folder, settings["confined"])
        self._guard = MemoryGuard(settings["memory_bytes"])
        self._programs: dict[int, Program] = {}
        self._workers: list[Worker] = []
        self._inbox: list[tuple[int, bytes]] = []
        self._uploads: dict[int, Upload] = {}
        self._file_calls: dict[int, tuple[Stream, Iterator[None]]] = {}
        self._exports: dict[int, Generator[bytes, None, None]] = {}
        self._max_processes: int = settings["processes"]
        start = self.usage()
        self.reported_kills = start.kills
        self._cpu_limit = start.cpu + settings["cpu_seconds"] * 1e6
        self._out_of_cpu = False
        self._reported_cpu = meter.cpu_of_others()
        self._sample_at = 0.0
        self._guard_at = 0.0 if self._guard.needed else NEVER
        self._programs[0] = Program(settings["program"])

    def serve(self, process: WorkerProcess, wakeups: int, unread: list[tuple[int, bytes]]) -> None:
        """Adopts the warm worker as the first program's, and never returns."""
        channel, first = self._channel, self._programs[0]
        for fd in (worker.REQUESTS, worker.REPLIES):  # So that no pipe is given a worker's numbers.
            os.dup2(2, fd, inheritable=False)
        self._workers.append(Worker(channel, first, process))
        first.idle += self._workers
        process.resume()
        self._tunnels.begin()
        self._inbox += unread
        channel.while_blocked, channel.pause = self._enforce_limits, self._pipes.pause
        channel.watch(0, lambda: self._inbox.extend(channel.receive()))
        channel.watch(wakeups, lambda: self._reap(wakeups))
        while True:
            while self._inbox:
                self._handle(*self._inbox.pop(0))
            self._enforce_limits()
            self.report_cpu(_CPU_WORTH_REPORTING_MICROSECONDS)
            self._advance()
            channel.flush()
            channel.dispatch(self._next_due() - time.monotonic())

    def usage(self) -> Usage:
        usage = self.meter.totals()
        usage.kills += self._guard.kills
        return usage

    def report_cpu(self, least: int = 1) -> None:
        """Calls overlap and processes outlive them, so their own reports do not add up to this."""
        used = min(self.meter.cpu_of_others() - self._reported_cpu, 2**32 - 1)
        if used >= least:
            self._reported_cpu += used
            self._channel.send(frames.CPU_USED, frames.ID.pack(used))

    def _next_due(self) -> float:
        if self.reports or self._file_calls:
            return 0
        deadlines = [call.deadline for call in self.calls.values()]
        reads = [each.read_at for each in self._workers]
        return min(self._sample_at, self._guard_at, *deadlines, *reads)

    def _advance(self) -> None:
        """Take steps of the oldest report and of each file call, until there is enough to write."""
        while (self.reports or self._file_calls) and not self._channel.is_worth_flushing():
            if self.reports and next(self.reports[0], True):  # type: ignore[arg-type]
                del self.reports[0]
            for stream, steps in list(self._file_calls.values()):
                if next(steps, True):
                    del self._file_calls[stream.id]

    def _handle(self, kind: int, payload: bytes) -> None:
        if kind == frames.STREAM:
            id, kind, _ = frames.STREAM_HEADER.unpack_from(payload)
            self._on_stream(Stream(self._channel, id), kind, payload[frames.STREAM_HEADER.size :])
        elif kind == frames.PROGRAM:
            self._programs[len(self._programs)] = Program(marshal.loads(payload))
        elif kind == frames.STOP_PROCESSES:
            self._stop_processes()
        elif kind == frames.WAKE:  # What a call begins with. No worker runs.
            self.usage()
            count_tasks()
        else:
            self._tunnels.receive(kind, payload)

    def _on_stream(self, stream: Stream, kind: int, payload: bytes) -> None:
        if kind == frames.FILE:
            if stream.id not in self._uploads:
                self._uploads[stream.id] = Upload(stream.id)
            self._uploads[stream.id].receive(payload)
        elif kind == frames.EXECUTABLE:
            self._uploads[stream.id].executable.add(payload.decode())
        elif kind == frames.CALL:
            stream.seal = payload[: frames.SEAL_BYTES]
            self._begin(stream, marshal.loads(payload[frames.SEAL_BYTES :]))
        elif kind == frames.EXPORT:
            self._export(stream, packages=bool(payload))
        elif kind == frames.ARCHIVE:
            self._import(stream, payload)
        elif kind == frames.STOP:
            self._stop(stream.id)

    def _begin(self, stream: Stream, request: dict[str, Any]) -> None:
        upload = self._uploads.pop(stream.id, None) or Upload(stream.id)
        if request.get("file_tool"):
            self._file_calls[stream.id] = stream, self._files.run(stream, request, upload)
            return
        program = self._programs[request["program"]]
        try:
            if self._out_of_cpu:
                stream.end(frames.STOPPED, hits=frames.HIT_WORKSPACE_CPU)
                return
            work_folder.repair()
            self._files.store(upload, "", follow=False)
            if program.side_by_side or not program.idle:
                self._make_room(stream)
            is_new = not program.idle
            chosen = self._start_worker(program) if is_new else program.idle.pop()
        except OSError as error:
            fail(stream, error)
            return
        finally:
            upload.discard()
        call = self.calls[stream.id] = ToolCall(self, stream, request, chosen)
        call.begin(load=is_new)
        self._sample_at = min(self._sample_at, time.monotonic() + _SAMPLE_SECONDS)

    def _start_worker(self, program: Program) -> Worker:
        self._workers.append(Worker(self._channel, program, program.start_process()))
        return self._workers[-1]

    def _make_room(self, stream: Stream) -> None:
        """Leftover processes must not keep out the very command that could kill them."""
        if self.calls or count_tasks() + _PROCESSES_FOR_A_CALL <= self._max_processes:
            return
        self._stop_processes()
        while self._collect_child(wait=True):
            pass
        stream.note(
            f"The workspace had reached its limit of {self._max_processes:,} processes, so all of "
            "them were killed before this call."
        )

    def _stop(self, id: int) -> None:
        if call := self.calls.get(id):
            call.cancel()
        elif upload := self._uploads.pop(id, None):
            upload.discard()
        elif export := self._exports.pop(id, None):
            export.close()

    def _stop_processes(self) -> None:
        signal_process(-1, _signal.SIGKILL)
        for each in self._workers:
            each.dismiss()

    def _reap(self, wakeups: int) -> None:
        read_some(wakeups)
        while self._collect_child(wait=False):
            pass

    def _collect_child(self, *, wait: bool) -> bool:
        try:
            pid, status = os.waitpid(-1, 0 if wait else os.WNOHANG)
        except ChildProcessError:
            return False
        for each in self._workers:
            if each.process.pid == pid and each.process.exit_code is None:
                each.process.exit_code = exit_code_of(status)
                each.dismiss()
                if each.call:
                    each.call.finish(frames.EXITED, exit_code=each.process.exit_code)
        return bool(pid)

    def _enforce_limits(self) -> None:
        now = time.monotonic()
        for each in self._workers:
            if now >= each.read_at:
                each.watch_output()
        if now >= self._guard_at:
            is_busy = self._guard.check() or self.calls
            self._guard_at = now + (_GUARD_SECONDS if is_busy else _IDLE_GUARD_SECONDS)
        if now >= self._sample_at:
            self._sample_at = now + (_SAMPLE_SECONDS if self.calls else _IDLE_SAMPLE_SECONDS)
            self._sample()
        for call in self.calls.values():
            if now >= call.deadline:
                call.on_deadline()

    def _sample(self) -> None:
        self._workers = [w for w in self._workers if w.outputs or w.process.exit_code is None]
        self._pipes.shrink()
        usage = self.usage()
        if usage.cpu > self._cpu_limit and not self._out_of_cpu:
            self._out_of_cpu = True
            for call in self.calls.values():
                call.interrupt(frames.HIT_WORKSPACE_CPU)
            self._stop_processes()
        exhausted = self.meter.exhausted() if self.calls else 0
        for call in self.calls.values():
            call.on_sample(usage, exhausted)

    def _export(self, stream: Stream, packages: bool) -> None:
        from .archive import pack

        try:
            if chunk := next(self._exports.setdefault(stream.id, pack(packages)), b""):
                stream.send(frames.ARCHIVE, chunk)
                return
            stream.send(frames.TRANSFER_END)
        except OSError as error:
            stream.send(frames.TRANSFER_END, ascii(error).encode())
        del self._exports[stream.id]

    def _import(self, stream: Stream, first: bytes) -> None:
        """Nothing else is served meanwhile, since only a new workspace is given an archive."""
        from .archive import unpack

        chunks = self._archive_chunks(stream, first)
        problem = b""
        try:
            unpack(lambda: next(chunks, b""))
        except Exception as error:  # A damaged archive can fail in many ways.
            problem = ascii(error).encode()
        for _ in chunks:
            pass
        self.folder.acknowledge_all()
        stream.send(frames.TRANSFER_END, problem)

    def _archive_chunks(self, stream: Stream, chunk: bytes) -> Iterator[bytes]:
        """Reads the stream to its end. Other frames stay in the inbox."""
        tag, inbox, place = frames.ID.pack(stream.id), self._inbox, 0
        while chunk:
            yield chunk
            while place == len(inbox) or (inbox[place][0], inbox[place][1][:4]) != (
                frames.STREAM,
                tag,
            ):
                if place < len(inbox):
                    place += 1
                else:
                    select.select([0], [], [])
                    inbox += self._channel.receive()
            chunk = inbox.pop(place)[1][frames.STREAM_HEADER.size :]
