"""The tools of a workspace, and the worker processes that run them."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import marshal
import os
import time

from .. import frames, work_folder
from ..channel import READ_BYTES, read_some
from ..worker_process import WorkerProcess, signal_process
from .output import log_background

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..channel import Channel
    from .tool_call import ToolCall

NEVER = float("inf")
# Output waits this long for more, so that it is sent in few frames.
_BATCH_SECONDS = 0.003


class Program:
    """One tool's code and settings, and its workers that wait for a call.

    A program that keeps state has one worker. One that runs `side_by_side` has one for each call.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.side_by_side: bool = settings.pop("side_by_side")
        self._bundle = settings.pop("bundle")
        self._environment = settings.pop("environment")
        self.settings = settings
        self.idle: list[Worker] = []
        self.state_lost = False
        """Whether its worker has died, and no call has been told."""

    def start_process(self) -> WorkerProcess:
        """Raises OSError. The code is installed anew if a call has removed it."""
        if not os.path.isdir(folder := self.settings["code"]):
            work_folder.install(folder, self._bundle)
        process = WorkerProcess(self._environment, bool(self.settings["handler"]))
        process.queue(frames.SETUP, marshal.dumps(self.settings))
        return process


class Worker:
    """A worker process and its pipes. Its output pipes can outlive it, in processes it started."""

    def __init__(self, channel: Channel, program: Program, process: WorkerProcess) -> None:
        self.program = program
        self.process = process
        self.call: ToolCall | None = None
        self.has_state = False
        self.dismissed = False
        self.read_at = NEVER
        """When to `watch_output` again."""
        self.outputs = {process.stdout: frames.STDOUT, process.stderr: frames.STDERR}
        self._channel = channel
        self._replies = frames.Decoder(1 + program.settings["result_bytes"] + 1)
        channel.watch(process.replies, self._on_reply)
        self.watch_output()

    def request(self, payload: bytes) -> None:
        self.process.queue(frames.CALL, payload)
        self.process.send_queued(self._channel)
        self._wait_for_more_output()

    def watch_output(self) -> None:
        self.read_at = NEVER
        for fd in self.outputs:
            self._channel.watch(fd, self._on_output)

    def drain_output(self) -> None:
        """Read what the pipes hold. It is bounded, since a background process may go on writing."""
        for _ in range(16):
            if self._read_output() < READ_BYTES:
                break

    def dismiss(self) -> None:
        """Kill the worker, if it still runs, and give it no more calls."""
        if self.dismissed:
            return
        self.dismissed = True
        program, process = self.program, self.process
        program.state_lost |= self.has_state
        if self in program.idle:
            program.idle.remove(self)
        if process.exit_code is None:
            signal_process(process.pid, _signal.SIGKILL)
        for fd in (process.requests, process.replies):
            self._channel.unwatch(fd)
            os.close(fd)

    def _on_reply(self) -> None:
        data = read_some(self.process.replies)
        if data == b"":
            self._channel.unwatch(self.process.replies)
        try:
            for verdict, reply in self._replies.feed(data or b"")[:1]:
                if not self.call:
                    raise frames.BadFrame
                result_bytes = self.program.settings["result_bytes"]
                self.call.on_reply(*frames.read_reply(verdict, reply, result_bytes))
        except frames.BadFrame:
            self.dismiss()
            if self.call:
                self.call.finish(frames.FAILED, frames.GARBAGE)

    def _on_output(self) -> None:
        if self._read_output() < READ_BYTES // 4:
            self._wait_for_more_output()

    def _wait_for_more_output(self) -> None:
        self.read_at = time.monotonic() + _BATCH_SECONDS
        for fd in self.outputs:
            self._channel.unwatch(fd)

    def _read_output(self) -> int:
        count = 0
        for fd, kind in list(self.outputs.items()):
            if data := read_some(fd):
                count += len(data)
                if self.call:
                    self.call.on_output(kind, data)
                else:
                    log_background(data)
            elif data is not None:
                self._channel.unwatch(fd)
                os.close(fd)
                del self.outputs[fd]
        return count
