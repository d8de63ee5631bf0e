"""The supervisor's handle on the worker process."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import select
import sys

from . import frames, libc, worker
from .meter import process_ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Channel

_NO_PRIORITY = os.sched_param(0)
_OOM_SCORE = "/proc/self/oom_score_adj"


class WorkerProcess:
    """Forks the worker, holds its pipes, and stops or kills it with all that it started."""

    exit_policy = os.SCHED_IDLE
    """How a killed worker is scheduled while the kernel frees its memory."""

    def __init__(self, environment: dict[str, str], runs_python: bool) -> None:
        # The dynamic loader reads its variables only as a process starts.
        fresh_interpreter = runs_python and any(name[:3] == "LD_" for name in environment)
        requests, self.requests = os.pipe()
        self.replies, replies = os.pipe()
        self.stdout, stdout = os.pipe()
        self.stderr, stderr = os.pipe()
        ours = self.requests, self.replies, self.stdout, self.stderr
        try:
            self.pid = os.fork()
        except OSError:
            for fd in (*ours, requests, replies, stdout, stderr):
                os.close(fd)
            raise
        if not self.pid:
            try:
                _become_worker(requests, replies, stdout, stderr, environment, fresh_interpreter)
            except BaseException:
                sys.__excepthook__(*sys.exc_info())
            finally:
                os._exit(1)
        for fd in (requests, replies, stdout, stderr):
            os.close(fd)
        for fd in ours:
            os.set_blocking(fd, False)
        self.exit_code: int | None = None
        self.paused = self._between_calls = self._killed_leftovers = False
        self._started_at_import: set[int] = set()
        self._unsent = memoryview(b"")

    def queue(self, kind: int, payload: bytes | memoryview) -> None:
        frame = frames.encode(kind, payload)
        self._unsent = memoryview(bytes(self._unsent) + frame if self._unsent else frame)

    def send_queued(self, channel: Channel) -> None:
        """Write what the pipe takes now, and the rest as the worker reads."""
        try:
            self._unsent = self._unsent[os.write(self.requests, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # Its exit ends the call.
            self._unsent = memoryview(b"")
        if self._unsent:
            channel.watch(self.requests, lambda: self.send_queued(channel), select.POLLOUT)
        else:
            channel.unwatch(self.requests)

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
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    self.exit_code = exit_code_of(status)

    def kill(self) -> None:
        """Kill every other process. None runs again after this, so there is no need to wait."""
        try:  # noqa: SIM105
            # Freeing its memory takes longer than a whole call, and must not delay the answer.
            os.sched_setscheduler(self.pid, self.exit_policy, _NO_PRIORITY)
        except OSError:
            pass
        signal_process(-1, _signal.SIGKILL)

    def pause(self) -> None:
        """Stop the worker and what its imports started, and kill all that the call started."""
        signal_process(-1, _signal.SIGSTOP)
        self._between_calls = True
        self._started_at_import = self._started_at_import or process_ids()
        seen = set(self._started_at_import)
        while leftovers := process_ids() - seen:
            for pid in leftovers:
                signal_process(pid, _signal.SIGKILL)
            seen |= leftovers
            self._killed_leftovers = True

    def resume(self) -> None:
        self.paused = self._between_calls = False
        signal_process(-1, _signal.SIGCONT)
        if self._killed_leftovers:
            self._killed_leftovers = False
            self.reap()


def exit_code_of(status: int) -> int:
    """As a shell gives it: 128 plus the signal, for a process that was killed."""
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)


def signal_process(pid: int, number: int) -> None:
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
    if _signal.set_wakeup_fd(-1) != -1:  # It joins a workspace, whose supervisor has more to hide.
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        os.closerange(worker.REPLIES + 1, os.sysconf("SC_OPEN_MAX"))
    # Its own group, but not its own session: a stopped group with no parent there is sent SIGHUP.
    os.setpgid(0, 0)
    libc.set_dumpable(True)
    if os.access(_OOM_SCORE, os.W_OK):
        # Out of memory, the kernel then kills the tool and leaves the supervisor to report it.
        os.write(score := os.open(_OOM_SCORE, os.O_WRONLY), b"1000")
        os.close(score)
    if fresh_interpreter:
        os.execve(sys.executable, [sys.executable, "-I", "-S", sys.argv[0], "worker"], environment)
    os.environ.clear()
    os.environ.update(environment)
    worker.main()
