"""One call of a tool in a workspace, from its worker's start to its END frame."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import marshal
import os
import time

from .. import frames
from ..work_folder import listed
from ..worker_process import signal_process
from .output import CallOutput
from .processes import kill_started_by, running
from .workers import NEVER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ..meter import Usage
    from .stream import Stream
    from .supervisor import Workspace
    from .workers import Worker

# How long interrupted code has to return before its worker is killed.
_INTERRUPT_SECONDS = 1
_IDLE_WORKERS = 2
_LOAD_OUTPUT_BYTES = 2000


class ToolCall:
    """Runs one call on a worker. A worker that is new loads the tool first, outside the limits."""

    def __init__(
        self, workspace: Workspace, stream: Stream, request: dict[str, Any], worker: Worker
    ) -> None:
        self.deadline = NEVER
        """When `on_deadline` is due."""
        self._workspace = workspace
        self._stream = stream
        self._request = request
        self._worker = worker
        self._output = CallOutput(stream, request["output_bytes"], workspace.output_file_bytes)
        self._load_output: bytes | None = None
        """The end of what the tool has printed while loading. None once it has loaded."""
        self._earlier_processes: set[int] = set()
        self._start = workspace.usage()
        self._hits = self._exhausted = 0
        self._interrupted = self._cancelled = False

    def begin(self, *, load: bool) -> None:
        worker = self._worker
        worker.drain_output()
        worker.call = self
        self._earlier_processes = running()
        if load:
            self._load_output = b""
            self.deadline = time.monotonic() + frames.LOAD_SECONDS
            worker.request(marshal.dumps({**self._request, "warm_up": True, "secrets": {}}))
            return
        self._load_output = None
        self.deadline = time.monotonic() + self._request["seconds"]
        worker.has_state = not worker.program.side_by_side
        worker.request(marshal.dumps(self._request))

    def on_output(self, kind: int, data: bytes) -> None:
        if self._load_output is None:
            self._output.write(kind, data)
        else:
            self._load_output = (self._load_output + data)[-_LOAD_OUTPUT_BYTES:]

    def on_reply(self, verdict: int, body: bytes, exit_code: int) -> None:
        if self._load_output is None:
            self.finish(verdict, body, exit_code)
        elif verdict == frames.RETURNED:
            self._start = self._workspace.usage()
            self.begin(load=False)
        else:
            self._worker.dismiss()
            self._worker.drain_output()
            self.finish(
                frames.FAILED, b"The tool could not be loaded. %s\n%s" % (body, self._load_output)
            )

    def on_sample(self, usage: Usage, exhausted: int) -> None:
        self._exhausted |= exhausted
        limit = self._worker.program.settings["cpu_seconds"] * 1e6
        if self._load_output is None and usage.cpu - self._start.cpu > limit:
            self.interrupt(frames.HIT_CPU)
        # If no other process is missing, the one that was killed was this call's own, and the call
        # might wait for it for ever, as a multiprocessing pool does.
        is_alone = len(self._workspace.calls) == 1
        if usage.kills > self._start.kills and is_alone and self._earlier_processes <= running():
            self.interrupt(frames.HIT_MEMORY)

    def on_deadline(self) -> None:
        if self._interrupted:
            self.deadline = NEVER
            self._worker.dismiss()  # Its exit finishes the call.
        else:
            self.interrupt(frames.HIT_TIME)

    def cancel(self) -> None:
        self._cancelled = True
        self.interrupt(0)

    def interrupt(self, hits: int) -> None:
        """Kill what the call started. A worker with state gets SIGINT, and a moment to return."""
        if self._interrupted:
            return
        self._interrupted, self._hits = True, hits
        worker = self._worker
        if worker.has_state:
            signal_process(worker.process.pid, _signal.SIGINT)
        kill_started_by(worker.process.pid, self._earlier_processes)
        self.deadline = time.monotonic() + _INTERRUPT_SECONDS * worker.has_state

    def finish(self, verdict: int, body: bytes = b"", exit_code: int = -1) -> None:
        workspace, worker = self._workspace, self._worker
        if self._interrupted:
            kill_started_by(worker.process.pid, self._earlier_processes)
            verdict, body, exit_code = frames.STOPPED, b"", -1
        worker.drain_output()
        self._output.close()
        self._release_worker()
        end = workspace.usage()
        workspace.report_cpu()
        hits = self._hits | frames.HIT_PROCESSES * (end.refusals > self._start.refusals)
        if verdict != frames.RETURNED:
            hits |= self._exhausted | workspace.meter.exhausted()
            if end.kills > self._start.kills and not self._interrupted:
                hits |= frames.HIT_MEMORY
        if end.kills > workspace.reported_kills and not hits & frames.HIT_MEMORY:
            self._stream.note("The workspace ran out of memory, and a process in it was killed.")
        workspace.reported_kills = end.kills
        if worker.program.state_lost:
            worker.program.state_lost = False
            self._stream.send(frames.STATE_RESET)

        def report() -> Iterator[None]:
            # The runtime takes no files from a cancelled call, so they wait for the next.
            if not self._cancelled:
                yield from self._send_changes()
            cpu = end.cpu - self._start.cpu
            self._stream.end(verdict, body, hits=hits, exit_code=exit_code, cpu=cpu, peak=end.peak)

        del workspace.calls[self._stream.id]
        workspace.reports.append(report())

    def _release_worker(self) -> None:
        worker, program = self._worker, self._worker.program
        worker.call = None
        # A process that a command leaves holds its worker's pipes, and must not print in the next.
        if program.side_by_side and (
            self._interrupted
            or len(program.idle) >= _IDLE_WORKERS
            or running() - self._earlier_processes
        ):
            worker.dismiss()
        if not worker.dismissed:
            program.idle.append(worker)

    def _send_changes(self) -> Iterator[None]:
        folder, request = self._workspace.folder, self._request
        files, size = request["max_files"], request["max_file_bytes"]
        try:
            for kind, payload in folder.changes(files, size, keep=True):
                self._stream.send(kind, payload)
                yield
        except OSError as error:
            self._stream.note(f"The work folder could not be read: {error.strerror}.")
        if left := folder.left_behind:
            names = listed([os.fsdecode(name) for name in left])
            self._stream.note(
                f"A call returns at most {files:,} readable files and {size >> 20:,} MiB. These "
                f"were not returned, and are still in the workspace: {names}."
            )
        settings = self._worker.program.settings
        if settings["note_files_outside"] and (note := folder.note_on_files_outside()):
            self._stream.note(note)
