"""PID 1 of a sandbox. It alone holds the channel, and it never runs a tool's code.

It guarantees:
- Each CALL gets one END, and by then every other process is killed or, if it is kept, stopped.
- Between calls it sends nothing but PONG.
- It exits when the channel closes, or when a worker that should be waiting is not.

A WORKSPACE frame hands the sandbox over to workspace/supervisor.py, which has its own rules.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import marshal
import os
import resource
import select
import time

from . import dns, frames, libc, work_folder
from .channel import READ_BYTES, Channel, read_some
from .meter import Meter
from .tunnels import Tunnels
from .worker_process import WorkerProcess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NEVER = float("inf")
_SAMPLE_SECONDS = 0.1
# Output waits this long for more, so that it is sent in few writes.
_BATCH_SECONDS = 0.003
# The runtime enforces the time limit. This margin applies only if its STOP does not arrive.
_OVERTIME_SECONDS = 1
_PAUSE_SECONDS = 5
_SETUP_WAIT_SECONDS = 600
_SIGCHLD = (_signal.SIGCHLD,)


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("The supervisor signals every process it can see, so it must be PID 1.")
    libc.set_dumpable(False)
    # The kernel shields PID 1 from each signal that it has no handler for.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    channel = Channel()
    received: list[tuple[int, bytes]] = []
    while not received:
        # An engine that is killed as it starts a container forgets it, and never closes its stream.
        if not select.select([0], [], [], _SETUP_WAIT_SECONDS)[0]:
            raise SystemExit("No runtime spoke to this sandbox.")
        received = channel.receive()
    supervisor = Supervisor(channel, _install(marshal.loads(received.pop(0)[1])))
    supervisor.handle(received)
    supervisor.serve()


def _install(settings: dict[str, Any]) -> dict[str, Any]:
    work_folder.install(settings["code"], settings.pop("bundle"))
    if limit := settings.get("process_rlimit"):
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
    return settings


class Supervisor:
    """Serves one call at a time: passes it to the worker, meters it, and reports its end."""

    def __init__(self, channel: Channel, settings: dict[str, Any]) -> None:
        self._channel = channel
        self._folder = work_folder.WorkFolder()
        environment = settings.pop("environment")
        self._worker = worker = WorkerProcess(environment, bool(settings["handler"]))
        self._meter = Meter(settings["cpu_seconds"], settings["cpus"], settings["processes"])
        self._tunnels = Tunnels(channel, settings["ports"])
        self._result_bytes = settings["result_bytes"]
        self._note_files_outside = settings["note_files_outside"]
        # A reply is an exit status, then a body. One byte past the limit shows a result too large.
        self._replies = frames.Decoder(1 + self._result_bytes + 1)
        self._outputs = {worker.stdout: frames.STDOUT, worker.stderr: frames.STDERR}
        worker.queue(frames.SETUP, marshal.dumps(settings))
        self._call: dict[str, Any] | None = None
        self._finished = False  # Whether the sandbox can take no further call.
        self._seal = b""
        self._deadline = self._sample_at = self._batch_until = self._pause_deadline = _NEVER

        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        dns.serve(channel)
        channel.while_blocked = self._kill_if_overdue
        channel.watch(0, lambda: self.handle(channel.receive()))
        channel.watch(self._wakeups, self._on_sigchld)
        os.write(wake, b"\0")  # The worker may have died before there was a handler.

    def serve(self) -> None:
        while True:
            self._channel.flush()
            due = min(self._sample_at, self._batch_until, self._pause_deadline)
            self._channel.dispatch(None if due == _NEVER else due - time.monotonic())
            now = time.monotonic()
            if now >= self._batch_until:
                self._batch_until = _NEVER
                _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _SIGCHLD)
                for fd in self._outputs:
                    self._channel.watch(fd, self._on_output)
            if now >= self._sample_at:
                self._sample_at = now + _SAMPLE_SECONDS
                self._meter.note_exhaustion()
                if hits := self._sample() | frames.HIT_TIME * (now > self._deadline):
                    self._end(frames.STOPPED, hits=hits)
            if now >= self._pause_deadline:
                _exit_with_error("The tool did not stop after its last call.")

    def handle(self, received: list[tuple[int, bytes]]) -> None:
        for place, (kind, payload) in enumerate(received):
            if kind == frames.CALL:
                self._begin(payload)
            elif kind == frames.PING:
                self._channel.send(frames.PONG)
            elif kind == frames.FILE:
                self._folder.receive(payload)
            elif kind == frames.EXECUTABLE:
                self._folder.make_executable()
            elif kind == frames.WORKSPACE:
                self._become_workspace(marshal.loads(payload), received[place + 1 :])
            elif kind != frames.STOP:
                self._tunnels.receive(kind, payload)
            elif self._call:
                self._end(frames.STOPPED)

    def _become_workspace(self, settings: dict[str, Any], unread: list[tuple[int, bytes]]) -> None:
        from .workspace.supervisor import Workspace

        workspace = Workspace(settings, self._channel, self._meter, self._tunnels, self._folder)
        workspace.serve(self._worker, self._wakeups, unread)

    def _begin(self, payload: bytes) -> None:
        self._seal, request = payload[: frames.SEAL_BYTES], memoryview(payload)[frames.SEAL_BYTES :]
        self._call = call = marshal.loads(request)
        del call["arguments"]  # They can be large, and only the worker needs them.
        self._pause_deadline = _NEVER
        if problem := self._folder.finish_receiving():
            self._end(frames.FAILED, problem.encode())
            return
        self._worker.queue(frames.CALL, request)
        # The SIGCHLD from resuming the worker would slow a quick call, so block it for one batch.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGCHLD)
        self._worker.send_queued(self._channel)
        self._worker.resume()
        now = time.monotonic()
        self._deadline = now + call["seconds"] + _OVERTIME_SECONDS
        self._sample_at = now + _SAMPLE_SECONDS
        self._batch_until = now + _BATCH_SECONDS
        self._channel.watch(self._worker.replies, self._on_reply)
        if not call["warm_up"]:
            self._tunnels.begin()
        if self._worker.exit_code is not None:
            self._end(frames.EXITED, exit_code=self._worker.exit_code)

    def _on_reply(self) -> None:
        data = read_some(self._worker.replies)
        if data == b"":
            self._channel.unwatch(self._worker.replies)
        try:
            for verdict, reply in self._replies.feed(data or b"")[:1]:
                verdict, body, exit_code = frames.read_reply(verdict, reply, self._result_bytes)
                self._end(verdict, body, exit_code=exit_code)
        except frames.BadFrame:
            self._finished = True
            self._end(frames.FAILED, frames.GARBAGE)

    def _on_output(self) -> None:
        if self._forward_output() < READ_BYTES // 4:
            self._batch_until = time.monotonic() + _BATCH_SECONDS
            for fd in self._outputs:
                self._channel.unwatch(fd)

    def _forward_output(self) -> int:
        count = 0
        for fd, kind in list(self._outputs.items()):
            data = read_some(fd)
            if data:
                self._channel.send(kind, data)
                count += len(data)
            elif data is not None:
                self._channel.unwatch(fd)
                del self._outputs[fd]
        return count

    def _on_sigchld(self) -> None:
        read_some(self._wakeups)
        worker = self._worker
        was_paused = worker.paused
        worker.reap()
        if self._call:
            if worker.exit_code is not None:
                self._end(frames.EXITED, exit_code=worker.exit_code)
        elif not self._finished:
            if worker.exit_code is not None:
                _exit_with_error(
                    f"The tool exited with status {worker.exit_code} while it had no call."
                )
            if was_paused and not worker.paused:  # A timer that it set can send SIGCONT.
                _exit_with_error("The tool woke itself while it had no call.")
            if worker.paused:
                self._pause_deadline = _NEVER

    def _sample(self) -> int:
        hits = self._meter.sample()
        # Imports are bounded by the runtime's wait for a start, and are not the call's CPU time.
        return hits & ~frames.HIT_CPU if self._call and self._call["warm_up"] else hits

    def _kill_if_overdue(self) -> None:
        if time.monotonic() > self._deadline:
            self._worker.kill()

    def _end(self, verdict: int, body: bytes = b"", *, exit_code: int = -1, hits: int = 0) -> None:
        call, worker, channel = self._call, self._worker, self._channel
        assert call
        hits |= self._sample()
        failed = verdict != frames.RETURNED
        if failed:
            self._meter.note_exhaustion()
        self._finished = (
            self._finished
            or not call["keep"]
            or verdict == frames.STOPPED
            or worker.exit_code is not None
            or bool(hits & (frames.HIT_MEMORY | frames.HIT_CPU))
        )
        if self._finished:
            worker.kill()
        else:
            worker.pause()
            self._pause_deadline = _NEVER if worker.paused else time.monotonic() + _PAUSE_SECONDS
        self._call = None
        self._deadline = self._sample_at = self._batch_until = _NEVER
        self._tunnels.end()
        while self._forward_output() >= READ_BYTES:
            channel.flush()
        for fd in (worker.replies, *self._outputs):
            channel.unwatch(fd)

        more_hits, cpu, peak = self._meter.close(failed=failed)
        if verdict != frames.STOPPED:
            try:
                hits |= self._send_changes(call)
            except OSError as error:
                verdict = frames.FAILED
                body = f"The work folder could not be read: {error.strerror}.".encode()
        report = frames.REPORT.pack(
            verdict, hits | more_hits, not self._finished, exit_code, cpu, peak
        )
        channel.send(frames.END, self._seal, report, body)
        channel.flush()
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _SIGCHLD)

    def _send_changes(self, call: dict[str, Any]) -> int:
        """Returns HIT_FILES if any file did not fit."""
        limits = call["max_files"], call["max_file_bytes"]
        for kind, payload in self._folder.changes(*limits, keep=not self._finished):
            self._channel.send(kind, payload)
            if self._channel.is_worth_flushing():
                self._channel.flush()
        if self._note_files_outside and (note := self._folder.note_on_files_outside()):
            self._channel.send(frames.NOTE, note.encode())
        # Files that a tool makes as it loads stay where they are, and belong to no call.
        return frames.HIT_FILES if self._folder.left_behind and not call["warm_up"] else 0


def _exit_with_error(why: str) -> None:
    os.write(2, why.encode())
    os._exit(1)
