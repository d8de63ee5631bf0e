"""What a call used, and which limits it hit: from the cgroup (v2 or v1), else from /proc.

Only the kernel is asked. Nothing that a tool prints, raises or exits with counts as evidence.
"""

from __future__ import annotations

import errno
import os
import resource
import time

from . import frames, layout

_TICK_MICROSECONDS = 1_000_000 // os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = resource.getpagesize()
_WRITABLE = (layout.SCRATCH, "/dev/shm")


def process_ids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def process_statistics() -> dict[int, list[bytes]]:
    """By process id, the fields of /proc/PID/stat that follow its name."""
    found = {}
    for pid in process_ids():
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                fields = file.read(1024).rpartition(b")")[2].split()
        except OSError:  # The process has exited.
            continue
        if fields:
            found[pid] = fields
    return found


def count_tasks() -> int:
    """Processes and threads, as the process limit counts them."""
    return sum(max(int(fields[17]), 1) for fields in process_statistics().values())


def _is_full(path: str) -> bool:
    """Whether the file system refuses one more byte. gVisor's statvfs does not say."""
    probe = f"{path}/.toolcell-{os.urandom(8).hex()}"
    try:
        fd = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            os.unlink(probe)
            os.write(fd, b"\0")
        finally:
            os.close(fd)
    except OSError as error:
        return error.errno == errno.ENOSPC
    return False


class _Counter:
    """A number in the first of some cgroup files that exists, kept open."""

    def __init__(self, *sources: tuple[str, bytes, int]) -> None:
        self._fd = -1
        for path, self._key, self._divisor in sources:
            try:
                self._fd = os.open(f"/sys/fs/cgroup/{path}", os.O_RDONLY)
                self.read()
                return
            except (OSError, ValueError):
                self._fd = -1

    def __bool__(self) -> bool:
        return self._fd >= 0

    def read(self) -> int:
        if self._fd < 0:
            return 0
        words = os.pread(self._fd, 400, 0).split()
        return int(words[words.index(self._key) + 1 if self._key else 0]) // self._divisor


class Usage:
    """The sandbox's counters since it started."""

    def __init__(self, cpu: int, kills: int, refusals: int, peak: int) -> None:
        self.cpu = cpu
        """In microseconds."""
        self.kills = kills
        """Processes that were killed for want of memory."""
        self.refusals = refusals
        """Processes and threads that could not be started."""
        self.peak = peak


class Meter:
    """Measures one call at a time, as the change in the sandbox's counters since the last."""

    def __init__(self, cpu_seconds: float, cpus: float, processes: int) -> None:
        self._cpus = cpus
        self._scanned = time.monotonic()
        self._ticks = 0
        self._cpu_limit = cpu_seconds * 1e6
        self._cpu = _Counter(("cpu.stat", b"usage_usec", 1), ("cpuacct/cpuacct.usage", b"", 1000))
        self._peak = _Counter(("memory.peak", b"", 1), ("memory/memory.max_usage_in_bytes", b"", 1))
        self._kills = _Counter(
            ("memory.events", b"oom_kill", 1), ("memory/memory.oom_control", b"oom_kill", 1)
        )
        self._refusals = _Counter(("pids.events", b"max", 1), ("pids/pids.events", b"max", 1))
        # Under gVisor and in a pod the process limit is an rlimit, whose refusals nothing counts.
        rlimit = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        self._task_rlimit = rlimit if 0 < rlimit <= 2 * processes + 16 else 0
        self._exhausted = 0
        self._kills_before = self._refusals_before = 0
        self._cpu_now = self._kills_now = self._resident = 0
        self._cpu_before = self._cpu.read()  # Starting the sandbox is not part of a call.

    def sample(self) -> int:
        """The HIT bits of the limits that must end the call."""
        if not (self._cpu and self._peak):
            self._scan()
        self._cpu_now = self._cpu.read() or self._cpu_now
        self._kills_now = self._kills.read()
        hits = frames.HIT_MEMORY if self._kills_now > self._kills_before else 0
        if self._cpu_now - self._cpu_before > self._cpu_limit:
            hits |= frames.HIT_CPU
        return hits

    def totals(self) -> Usage:
        """For a workspace, whose calls overlap and so each take their own difference."""
        self.sample()
        peak = self._peak.read() or self._resident
        return Usage(self._cpu_now, self._kills_now, self._refusals.read(), peak)

    def cpu_of_others(self) -> int:
        """CPU microseconds as of the last sample, without those of the supervisor itself."""
        return self._cpu_now - (time.process_time_ns() // 1000 if self._cpu else 0)

    def exhausted(self) -> int:
        """The HIT bits of the limits that the kernel keeps no counter for, and that are reached."""
        hits = frames.HIT_SCRATCH if any(map(_is_full, _WRITABLE)) else 0
        if self._task_rlimit and count_tasks() >= self._task_rlimit:
            hits |= frames.HIT_PROCESSES
        return hits

    def note_exhaustion(self) -> None:
        self._exhausted |= self.exhausted()

    def close(self, *, failed: bool) -> tuple[int, int, int]:
        """The call's other HIT bits, CPU microseconds and peak bytes, as of the last sample."""
        refusals = self._refusals.read()
        hits = frames.HIT_PROCESSES if refusals > self._refusals_before else 0
        if failed:
            hits |= self._exhausted
        self._exhausted = 0
        used = max(self._cpu_now - self._cpu_before, 0)
        self._cpu_before, self._kills_before = self._cpu_now, self._kills_now
        self._refusals_before = refusals
        return hits, used, self._peak.read() or self._resident

    def _scan(self) -> None:
        ticks = pages = 0
        for pid, fields in process_statistics().items():
            # The supervisor counts only for its dead children, since its own polling reads high.
            ticks += sum(map(int, fields[13 if pid == 1 else 11 : 15]))
            pages += int(fields[21])
        # gVisor counts time spent waiting for a core, so its figure is held to what is possible.
        now = time.monotonic()
        possible = int((now - self._scanned) * self._cpus * 1e6)
        self._cpu_now += min(max(ticks - self._ticks, 0) * _TICK_MICROSECONDS, possible)
        self._ticks, self._scanned = ticks, now
        self._resident = max(self._resident, pages * _PAGE_BYTES)
