"""What a call used, and which limits it hit: from the cgroup (v2 or v1), else from /proc."""

from __future__ import annotations

import os
import resource
import time

from . import frames, layout

_TICK_MICROSECONDS = 1_000_000 // os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = resource.getpagesize()
_NO_MORE_PROCESSES = (b"Resource temporarily unavailable", b"start new thread", b"annot fork")


def process_ids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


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


class Meter:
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
        self._by_rlimit = 0 < resource.getrlimit(resource.RLIMIT_NPROC)[1] <= 2 * processes + 16
        self._cpu_before = self._kills_before = self._refusals_before = 0
        self._cpu_now = self._kills_now = self._resident = 0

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

    def close(self, failure: bytes | None) -> tuple[int, int, int]:
        """The call's other HIT bits, CPU microseconds and peak bytes, as of the last sample.

        `failure` is the last that a failed call said. It is the only trace of a limit that has no
        counter, such as a full disk that the tool has since cleaned up.
        """
        refusals = self._refusals.read()
        hits = frames.HIT_PROCESSES if refusals > self._refusals_before else 0
        if failure is not None:
            if b"No space left on device" in failure or not os.statvfs(layout.SCRATCH).f_bavail:
                hits |= frames.HIT_SCRATCH
            if self._by_rlimit and any(words in failure for words in _NO_MORE_PROCESSES):
                hits |= frames.HIT_PROCESSES
            if failure.rstrip().rpartition(b"\n")[2].partition(b":")[0].endswith(b"MemoryError"):
                hits |= frames.HIT_MEMORY
        used = max(self._cpu_now - self._cpu_before, 0)
        self._cpu_before, self._kills_before = self._cpu_now, self._kills_now
        self._refusals_before = refusals
        return hits, used, self._peak.read() or self._resident

    def _scan(self) -> None:
        ticks = pages = 0
        for pid in process_ids():
            try:
                with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                    fields = file.read(1024).rpartition(b")")[2].split()
                ticks += sum(map(int, fields[11:15]))
                pages += int(fields[21])
            except (OSError, IndexError):  # It has just gone.
                continue
        # gVisor counts time spent waiting for a core, so its figure is held to what is possible.
        now = time.monotonic()
        possible = int((now - self._scanned) * self._cpus * 1e6)
        self._cpu_now += min(max(ticks - self._ticks, 0) * _TICK_MICROSECONDS, possible)
        self._ticks, self._scanned = ticks, now
        self._resident = max(self._resident, pages * _PAGE_BYTES)
