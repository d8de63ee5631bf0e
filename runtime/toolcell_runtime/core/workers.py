"""Subprocesses for work that would hold up this one. Each is started when it is first needed."""

import atexit
import resource
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path


def peak_memory_bytes() -> int:
    """The most that this process has had resident."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts at the peak of the process that started this one.
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"VmHWM:")[2].split(maxsplit=1)[0]) * 1024


class Worker:
    """A Python process that answers messages on its stdin, and exits when that is closed."""

    def __init__(self, arguments: tuple[str, ...]) -> None:
        self.known: set[object] = set()
        """What it has been sent and has kept."""
        self._connection, theirs = Pipe()
        with theirs:
            # Its output may quote a value, so is dropped.
            self.process = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def ask(self, request: bytes) -> bytes | None:
        """None if it ended without an answer."""
        try:
            self._connection.send_bytes(request)
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            return None

    def close(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()


class WorkerPool:
    """At most `size` workers, each run as `python ARGUMENTS`. Threads can share it."""

    def __init__(self, *arguments: str, size: int) -> None:
        self.idle: list[Worker] = []
        self._arguments = arguments
        self._slots = threading.Semaphore(size)
        atexit.register(self._close_idle)

    @contextmanager
    def borrowed(self) -> Iterator[Worker]:
        """Blocks until one is free. It is used again afterwards, unless it was closed."""
        with self._slots:
            worker = self._take()
            try:
                yield worker
            except BaseException:
                worker.close()
                raise
            if worker.process.returncode is None:
                self.idle.append(worker)

    def _take(self) -> Worker:
        while True:
            try:
                worker = self.idle.pop()
            except IndexError:
                return Worker(self._arguments)
            if worker.process.poll() is None:
                return worker
            worker.close()

    def _close_idle(self) -> None:
        while self.idle:
            self.idle.pop().close()
