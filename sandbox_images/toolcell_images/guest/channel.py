"""The supervisor's end of the channel, and the descriptors that it waits on."""

from __future__ import annotations

import os
import select

from . import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A pipe's capacity. A larger buffer would be mapped and unmapped for each read.
READ_BYTES = 65536


def read_some(fd: int) -> bytes | None:
    """None if a non-blocking pipe holds nothing yet, and no bytes at its end."""
    try:
        return os.read(fd, READ_BYTES)
    except BlockingIOError:
        return None


class Channel:
    """Reads frames from stdin, queues frames for stdout, and runs the supervisor's poll loop."""

    def __init__(self) -> None:
        self.while_blocked: Callable[[], None] = lambda: None
        self.pause: Callable[[int], None] = lambda fd: None
        """Called in the middle of a large transfer, when stdin is empty or stdout is full."""
        self._decoder = frames.Decoder()
        self._keeps_buffers = False
        self._queued: list[bytes] = []
        self._queued_bytes = 0
        self._poll = select.poll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        os.set_blocking(1, False)

    def receive(self) -> list[tuple[int, bytes]]:
        try:
            data = os.read(0, READ_BYTES)
        except BlockingIOError:
            return []
        if not data:
            # The runtime is gone or done, and the kernel ends every process with PID 1.
            os._exit(0)
        if len(data) == READ_BYTES and not self._keeps_buffers:
            # Once it has freed a block this large, glibc keeps smaller ones for the next frame.
            self._keeps_buffers = bool(bytes(2 * 1024 * 1024))
        received = self._decoder.feed(data)
        if len(data) < READ_BYTES < self._decoder.missing_bytes():
            self.pause(0)
        return received

    def send(self, kind: int, *parts: bytes) -> None:
        size = sum(map(len, parts))
        self._queued += (frames.HEADER.pack(kind, size), *parts)
        self._queued_bytes += size

    def is_worth_flushing(self) -> bool:
        return self._queued_bytes >= READ_BYTES

    def flush(self) -> None:
        """Write all queued frames at once, since each write wakes three processes."""
        data = memoryview(b"".join(self._queued))
        self._queued.clear()
        self._queued_bytes = 0
        while data:
            try:
                data = data[os.write(1, data) :]
            except BlockingIOError:
                self.pause(1)
                select.select([], [1], [], 1)
                self.while_blocked()

    def watch(self, fd: int, callback: Callable[[], None], events: int = select.POLLIN) -> None:
        self._callbacks[fd] = callback
        self._poll.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._poll.unregister(fd)

    def dispatch(self, seconds: float | None) -> None:
        for fd, _ in self._poll.poll(None if seconds is None else max(seconds, 0) * 1000):
            if callback := self._callbacks.get(fd):
                callback()
