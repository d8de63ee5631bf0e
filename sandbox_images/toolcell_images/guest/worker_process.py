"""The supervisor's handle on the worker process."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from . import libc, worker
from .meter import process_ids

_NO_PRIORITY = os.sched_param(0)


class WorkerProcess:
    """Forks the worker, holds its pipes, and stops or kills it with all that it started."""

    def __init__(self, environment: dict[str, str], fresh_interpreter: bool) -> None:
        requests, self.requests = os.pipe()
        self.replies, replies = os.pipe()
        self.stdout, stdout = os.pipe()
        self.stderr, stderr = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                _become_worker(requests, replies, stdout, stderr, environment, fresh_interpreter)
            except BaseException:
                sys.__excepthook__(*sys.exc_info())
            finally:
                os._exit(1)
        for fd in (requests, replies, stdout, stderr):
            os.close(fd)
        for fd in (self.requests, self.replies, self.stdout, self.stderr):
            os.set_blocking(fd, False)
        self.exit_code: int | None = None
        self.paused = self._between_calls = self._killed_leftovers = False
        self._started_at_import: set[int] = set()

    def reap(self) -> None:
        """Reap orphaned processes, and record whether the worker has stopped or exited."""
        # Orphans wait for the next call: if one is reaped while the worker is stopped, gVisor can
        # treat the process group as orphaned and send it SIGHUP.
        target = self.pid if self._between_calls else -1
        while True:
            try:
                pid, status = os.waitpid(target, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid == self.pid:
                self.paused = os.WIFSTOPPED(status)
                if os.WIFEXITED(status):
                    self.exit_code = os.WEXITSTATUS(status)
                elif os.WIFSIGNALED(status):
                    self.exit_code = 128 + os.WTERMSIG(status)

    def kill(self) -> None:
        """Kill every other process. None runs again after this, so there is no need to wait."""
        try:  # noqa: SIM105
            # Freeing its memory takes longer than a whole call, and must not delay the answer.
            os.sched_setscheduler(self.pid, os.SCHED_IDLE, _NO_PRIORITY)
        except OSError:
            pass
        _signal_process(-1, _signal.SIGKILL)

    def pause(self) -> None:
        """Stop the worker and what its imports started, and kill all that the call started."""
        _signal_process(-1, _signal.SIGSTOP)
        self._between_calls = True
        self._started_at_import = self._started_at_import or process_ids()
        seen = set(self._started_at_import)
        while leftovers := process_ids() - seen:
            for pid in leftovers:
                _signal_process(pid, _signal.SIGKILL)
            seen |= leftovers
            self._killed_leftovers = True

    def resume(self) -> None:
        self.paused = self._between_calls = False
        _signal_process(-1, _signal.SIGCONT)
        if self._killed_leftovers:
            self._killed_leftovers = False
            self.reap()


def _signal_process(pid: int, number: int) -> None:
    """From PID 1, -1 is every other process of the sandbox at once: no fork can escape it."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return


def _become_worker(
    requests: int,
    replies: int,
    stdout: int,
    stderr: int,
    environment: dict[str, str],
    fresh_interpreter: bool,
) -> None:
    # The channel is on 0 and 1, and must be gone before the process can be inspected.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.dup2(requests, worker.REQUESTS)
    os.dup2(replies, worker.REPLIES)
    os.closerange(3, worker.REQUESTS)
    # Its own group, but not its own session: a stopped group with no parent there is sent SIGHUP.
    os.setpgid(0, 0)
    libc.set_dumpable(True)
    if os.access("/proc/self/oom_score_adj", os.W_OK):
        # Out of memory, the kernel then kills the tool and leaves the supervisor to report it.
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"1000")
    if fresh_interpreter:
        os.execve(sys.executable, [sys.executable, "-I", "-S", sys.argv[0], "worker"], environment)
    os.environ.clear()
    os.environ.update(environment)
    worker.main()
