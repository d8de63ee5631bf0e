"""PID 1 of a sandbox. It alone holds the channel, and it never runs a tool's code.

The rules it keeps:
- Each CALL gets one END, and by then every other process is killed or, if it is kept, stopped.
- Between calls it sends nothing but PONG.
- It exits when the channel closes, or when a worker that should be waiting is not.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import marshal
import os
import resource
import select
import time

from . import folder, frames, layout, libc, names
from .child import Child
from .link import READ_BYTES, Link
from .meter import Meter
from .tunnels import Tunnels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NEVER = float("inf")
_SAMPLE_SECONDS = 0.1
# Output waits this long for more, so that a quick call is one write and a chatty one is few.
_GATHER_SECONDS = 0.003
# The runtime keeps the time. This is for when its STOP cannot get through.
_OVERTIME_SECONDS = 1
_PAUSE_SECONDS = 5
_FIRST_WORD_SECONDS = 600
_CHILD_NEWS = (_signal.SIGCHLD,)


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("The supervisor signals every process it can see, so it must be PID 1.")
    libc.set_dumpable(False)
    # The kernel shields PID 1 from each signal that it has no handler for.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    link = Link()
    received: list[tuple[int, bytes]] = []
    while not received:
        # An engine that is killed as it starts a container forgets it, and never closes its stream.
        if not select.select([0], [], [], _FIRST_WORD_SECONDS)[0]:
            raise SystemExit("No runtime spoke to this sandbox.")
        received = link.receive()
    supervisor = Supervisor(link, _install(marshal.loads(received.pop(0)[1])))
    supervisor.handle(received)
    supervisor.serve()


def _install(settings: dict[str, Any]) -> dict[str, Any]:
    os.makedirs(layout.CODE)
    for name, mode, content in settings.pop("bundle"):
        fd = folder.create(os.fsencode(f"{layout.CODE}/{name}"), mode)
        folder.write_all(fd, content)
        os.close(fd)
    if limit := settings.get("process_rlimit"):
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
    return settings


class Supervisor:
    def __init__(self, link: Link, settings: dict[str, Any]) -> None:
        self._link = link
        self._folder = folder.Folder()
        environment = settings.pop("environment")
        # The dynamic loader reads its variables only as a process starts.
        reload = bool(settings["handler"]) and any(name[:3] == "LD_" for name in environment)
        self._child = child = Child(environment, fresh_interpreter=reload)
        self._meter = Meter(settings["cpu_seconds"], settings["cpus"], settings["processes"])
        self._tunnels = Tunnels(link, settings["ports"])
        self._result_bytes = settings["result_bytes"]
        # A reply is an exit status, then a body. One byte past the limit shows a result too large.
        self._replies = frames.Decoder(1 + self._result_bytes + 1)
        self._outputs = {child.stdout: frames.STDOUT, child.stderr: frames.STDERR}
        self._unsent = memoryview(frames.encode(frames.SETUP, marshal.dumps(settings)))
        self._call: dict[str, Any] | None = None
        self._spent = False
        self._seal = b""
        self._deadline = self._sample_at = self._gather_until = self._paused_by = _NEVER

        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        names.serve(link)
        link.while_blocked = self._kill_if_overdue
        link.watch(0, lambda: self.handle(link.receive()))
        link.watch(self._wakeups, self._on_child)
        os.write(wake, b"\0")  # The worker may have died before there was a handler.

    def serve(self) -> None:
        while True:
            self._link.flush()
            due = min(self._sample_at, self._gather_until, self._paused_by)
            self._link.dispatch(None if due == _NEVER else due - time.monotonic())
            now = time.monotonic()
            if now >= self._gather_until:
                self._gather_until = _NEVER
                _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _CHILD_NEWS)
                for fd in self._outputs:
                    self._link.watch(fd, self._on_output)
            if now >= self._sample_at:
                self._sample_at = now + _SAMPLE_SECONDS
                self._meter.note_exhaustion()
                if hits := self._sample() | frames.HIT_TIME * (now > self._deadline):
                    self._end(frames.STOPPED, hits=hits)
            if now >= self._paused_by:
                _give_up("The tool did not stop after its last call.")

    def handle(self, received: list[tuple[int, bytes]]) -> None:
        for kind, payload in received:
            if kind == frames.CALL:
                self._begin(payload)
            elif kind == frames.PING:
                self._link.send(frames.PONG)
            elif kind == frames.FILE:
                self._folder.receive(payload)
            elif kind != frames.STOP:
                self._tunnels.receive(kind, payload)
            elif self._call:
                self._end(frames.STOPPED)

    def _begin(self, payload: bytes) -> None:
        self._seal, payload = payload[: frames.SEAL_BYTES], payload[frames.SEAL_BYTES :]
        self._call = call = marshal.loads(payload)
        self._paused_by = _NEVER
        if problem := self._folder.finish_receiving():
            self._end(frames.FAILED, problem.encode())
            return
        self._unsent = memoryview(bytes(self._unsent) + frames.encode(frames.CALL, payload))
        # News of the worker waking would interrupt a quick call, so it waits with the output.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _CHILD_NEWS)
        self._send_request()
        self._child.resume()
        now = time.monotonic()
        self._deadline = now + call["seconds"] + _OVERTIME_SECONDS
        self._sample_at = now + _SAMPLE_SECONDS
        self._gather_until = now + _GATHER_SECONDS
        self._link.watch(self._child.replies, self._on_reply)
        if not call["rehearsal"]:
            self._tunnels.begin()
        if self._child.exit_code is not None:
            self._end(frames.EXITED, exit_code=self._child.exit_code)

    def _send_request(self) -> None:
        fd = self._child.requests
        try:
            self._unsent = self._unsent[os.write(fd, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # Its exit ends the call.
            self._unsent = memoryview(b"")
        if self._unsent:
            self._link.watch(fd, self._send_request, select.POLLOUT)
        else:
            self._link.unwatch(fd)

    def _on_reply(self) -> None:
        data = _read(self._child.replies)
        if data == b"":
            self._link.unwatch(self._child.replies)
        try:
            for verdict, reply in self._replies.feed(data or b"")[:1]:
                if verdict >= frames.LARGE_RESULT or not reply:
                    raise frames.BadFrame
                status, body = reply[0], reply[1:]
                if len(body) > self._result_bytes:
                    self._end(frames.LARGE_RESULT)
                elif verdict == frames.RETURNED:
                    self._end(verdict, body)
                else:
                    has_exited = status or verdict == frames.EXITED
                    self._end(verdict, body, exit_code=status if has_exited else -1)
        except frames.BadFrame:
            self._spent = True
            self._end(frames.FAILED, b"The tool wrote garbage to its supervisor's descriptor.")

    def _on_output(self) -> None:
        if self._forward_output() < READ_BYTES // 4:
            self._gather_until = time.monotonic() + _GATHER_SECONDS
            for fd in self._outputs:
                self._link.unwatch(fd)

    def _forward_output(self) -> int:
        count = 0
        for fd, kind in list(self._outputs.items()):
            data = _read(fd)
            if data:
                self._link.send(kind, data)
                count += len(data)
            elif data is not None:
                self._link.unwatch(fd)
                del self._outputs[fd]
        return count

    def _on_child(self) -> None:
        _read(self._wakeups)
        child = self._child
        was_paused = child.paused
        child.reap()
        if self._call:
            if child.exit_code is not None:
                self._end(frames.EXITED, exit_code=child.exit_code)
        elif not self._spent:
            if child.exit_code is not None:
                _give_up(f"The tool exited with status {child.exit_code} while it had no call.")
            if was_paused and not child.paused:  # A timer that it set can send SIGCONT.
                _give_up("The tool woke itself while it had no call.")
            if child.paused:
                self._paused_by = _NEVER

    def _sample(self) -> int:
        hits = self._meter.sample()
        # Imports are bounded by the runtime's wait for a start, and are not the call's CPU time.
        return hits & ~frames.HIT_CPU if self._call and self._call["rehearsal"] else hits

    def _kill_if_overdue(self) -> None:
        if time.monotonic() > self._deadline:
            self._child.kill()

    def _end(self, verdict: int, body: bytes = b"", *, exit_code: int = -1, hits: int = 0) -> None:
        call, child, link = self._call, self._child, self._link
        assert call
        hits |= self._sample()
        failed = verdict != frames.RETURNED
        if failed:
            self._meter.note_exhaustion()
        self._spent = (
            self._spent
            or not call["keep"]
            or verdict == frames.STOPPED
            or child.exit_code is not None
            or bool(hits & (frames.HIT_MEMORY | frames.HIT_CPU))
        )
        if self._spent:
            child.kill()
        else:
            child.pause()
            self._paused_by = _NEVER if child.paused else time.monotonic() + _PAUSE_SECONDS
        self._call = None
        self._deadline = self._sample_at = self._gather_until = _NEVER
        self._tunnels.end()
        while self._forward_output() >= READ_BYTES:
            link.flush()
        for fd in (child.replies, *self._outputs):
            link.unwatch(fd)

        more_hits, cpu, peak = self._meter.close(failed=failed)
        if verdict != frames.STOPPED:
            try:
                hits |= self._folder.send_changes(
                    link, call["max_files"], call["max_file_bytes"], not self._spent
                )
            except OSError as error:
                verdict = frames.FAILED
                body = f"The work folder could not be read: {error.strerror}.".encode()
        report = frames.REPORT.pack(
            verdict, hits | more_hits, not self._spent, exit_code, cpu, peak
        )
        link.send(frames.END, self._seal + report + body)
        link.flush()
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _CHILD_NEWS)


def _give_up(why: str) -> None:
    os.write(2, why.encode())
    os._exit(1)


def _read(fd: int) -> bytes | None:
    try:
        return os.read(fd, READ_BYTES)
    except BlockingIOError:
        return None
