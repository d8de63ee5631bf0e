"""Chooses which of a workspace's processes to kill: a call's own, or the one that fills memory."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]

from ..meter import process_statistics
from ..worker_process import signal_process

_STATE, _PARENT, _GROUP, _RESIDENT_PAGES = 0, 1, 2, 21
_MIB = 1024 * 1024
# What the supervisor cannot see of the limit, such as gVisor's own memory, and time to react.
_RESERVE_BYTES = 48 * _MIB
_RESERVE_SHARE = 0.06


def running() -> set[int]:
    return {pid for pid, row in process_statistics().items() if row[_STATE] != b"Z"}


def kill_started_by(worker: int, earlier: set[int]) -> None:
    """Kill what the worker has started, apart from the `earlier` processes and their children."""
    killed: set[int] = set()
    while victims := _started_by(worker, earlier) - killed:
        for pid in victims:
            signal_process(pid, _signal.SIGKILL)
        killed |= victims


def _started_by(worker: int, earlier: set[int]) -> set[int]:
    table = process_statistics()
    found = set()
    for pid in table.keys() - earlier - {worker}:
        ancestor, is_in_group = pid, False
        for _ in table:  # Bounded, since a table that is read over time can hold a cycle.
            if ancestor in earlier or ancestor == worker or ancestor not in table:
                break
            is_in_group |= int(table[ancestor][_GROUP]) == worker
            ancestor = int(table[ancestor][_PARENT])
        if ancestor == worker or (is_in_group and (ancestor == 1 or ancestor not in table)):
            found.add(pid)
    return found


class MemoryGuard:
    """Kills the largest process shortly before memory runs out.

    It is `needed` where the kernel would kill the whole sandbox, and the files with it: under
    gVisor, and in a cgroup with memory.oom.group, as Kubernetes sets on cgroup v2.
    """

    def __init__(self, limit_bytes: int) -> None:
        reserve = min(_RESERVE_BYTES + limit_bytes * _RESERVE_SHARE, limit_bytes / 3)
        self._threshold = limit_bytes - reserve
        self._in_cgroup = _read("/sys/fs/cgroup/memory.oom.group") == [b"1"]
        # Only gVisor shows the sandbox's own memory as the machine's.
        is_gvisor = 0 < _numbers("/proc/meminfo", b"MemTotal:") * 1024 <= limit_bytes
        self.needed = self._in_cgroup or is_gvisor
        self.kills = 0
        self._victim = self._used = 0

    def check(self) -> bool:
        """Returns whether the memory in use is growing."""
        before, self._used = self._used, self._bytes_in_use()
        if self._used > self._threshold:
            pages = {pid: int(row[_RESIDENT_PAGES]) for pid, row in process_statistics().items()}
            del pages[1]
            # The last victim's memory may not have been freed yet.
            if pages and not pages.get(self._victim):
                self._victim = max(pages, key=pages.__getitem__)
                signal_process(self._victim, _signal.SIGKILL)
                self.kills += 1
        return self._used > before + _MIB

    def _bytes_in_use(self) -> int:
        if self._in_cgroup:
            return _numbers("/sys/fs/cgroup/memory.stat", b"anon", b"shmem")
        return _numbers("/proc/meminfo", b"AnonPages:", b"Shmem:") * 1024


def _numbers(path: str, *keys: bytes) -> int:
    """The sum of the numbers that follow these keys."""
    words = _read(path)
    return sum(int(words[words.index(key) + 1]) for key in keys if key in words)


def _read(path: str) -> list[bytes]:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(8192).split()
    except OSError:
        return []
