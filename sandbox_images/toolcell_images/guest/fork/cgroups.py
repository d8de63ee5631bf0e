"""Gives each sandbox cgroups of its own, below the helper container's, on cgroup v1 or v2."""

from __future__ import annotations

import errno
import os
import time

from . import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ROOT = b"/sys/fs/cgroup"
_V1_CONTROLLERS = (b"cpu", b"cpuacct", b"memory", b"pids")
# Any folder that exists and is not in use.
_SPARE_MOUNT_POINT = b"/tmp"
_REMOVAL_TRIES = 1000


def limit_files(jail: dict[str, Any], v2: bool) -> list[tuple[bytes, bytes]]:
    """Each file that holds a limit, and its value, in the order in which they must be written."""
    memory, tasks = b"%d" % jail["memory_bytes"], b"%d" % jail["tasks"]
    quota, period = b"%d" % jail["cpu_quota"], b"%d" % jail["cpu_period"]
    if v2:
        return [
            (b"memory.max", memory),
            (b"memory.swap.max", b"0"),
            (b"cpu.max", quota + b" " + period),
            (b"pids.max", tasks),
        ]
    return [
        (b"memory.limit_in_bytes", memory),
        (b"memory.memsw.limit_in_bytes", memory),
        (b"cpu.cfs_period_us", period),
        (b"cpu.cfs_quota_us", quota),
        (b"pids.max", tasks),
    ]


def write(path: bytes, value: bytes, folder: int | None = None) -> None:
    """Never creates the file, so a limit that the kernel does not have is an error."""
    fd = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(fd, value)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


def _read_words(path: bytes, folder: int) -> list[bytes]:
    with open(os.open(path, os.O_RDONLY, dir_fd=folder), "rb", buffering=0) as file:
        return file.readall().split()


def _open_writable(mount_point: bytes) -> int:
    """A descriptor through which this container's cgroup can be changed. No path leads to it."""
    kernel.mount(mount_point, _SPARE_MOUNT_POINT, None, kernel.BIND)
    kernel.mount(None, _SPARE_MOUNT_POINT, None, kernel.REMOUNT | kernel.BIND | kernel.INERT)
    folder = os.open(_SPARE_MOUNT_POINT, os.O_RDONLY | os.O_DIRECTORY)
    kernel.unmount(_SPARE_MOUNT_POINT)
    if b"%d" % os.getpid() not in _read_words(b"cgroup.procs", folder):
        raise OSError(f"{mount_point.decode()} is not this container's own cgroup")
    return folder


class Cgroups:
    """The helper container's cgroup in each hierarchy. A sandbox's is named by its number."""

    def __init__(self) -> None:
        self._v2 = os.path.exists(ROOT + b"/cgroup.controllers")
        # On v1, some hosts mount cpu and cpuacct together, and link both names to that folder.
        places = {
            name: ROOT if self._v2 else os.path.realpath(ROOT + b"/" + name)
            for name in _V1_CONTROLLERS
        }
        self.hierarchies = {place: _open_writable(place) for place in set(places.values())}
        """By its mount point, which is read-only, a writable descriptor of each."""
        self._folders = {name: self.hierarchies[place] for name, place in places.items()}
        if self._v2:
            self._enable_controllers(self.hierarchies[ROOT])

    def _enable_controllers(self, folder: int) -> None:
        """On v2, a cgroup that gives controllers to its children can hold no process itself."""
        os.mkdir(b"helper", dir_fd=folder)
        for pid in _read_words(b"cgroup.procs", folder):
            write(b"helper/cgroup.procs", pid, folder)
        write(b"cgroup.subtree_control", b"+cpu +memory +pids", folder)

    def create(self, name: bytes, jail: dict[str, Any]) -> None:
        for folder in self.hierarchies.values():
            os.mkdir(name, dir_fd=folder)
        for file, value in limit_files(jail, self._v2):
            write(name + b"/" + file, value, self._folders[file.partition(b".")[0]])

    def join(self, name: bytes) -> None:
        """Moves the caller, which has one thread. Moving a thread on v1 takes no global lock."""
        members = name + (b"/cgroup.procs" if self._v2 else b"/tasks")
        for folder in self.hierarchies.values():
            write(members, b"0", folder)

    def ran_out_of_memory(self, name: bytes) -> bool:
        file = b"/memory.events" if self._v2 else b"/memory.oom_control"
        words = _read_words(name + file, self._folders[b"memory"])
        return words[words.index(b"oom_kill") + 1] != b"0"

    def remove(self, name: bytes) -> None:
        """One that stays busy is left for Docker to remove with the helper's own."""
        for folder in self.hierarchies.values():
            for _ in range(_REMOVAL_TRIES):
                try:
                    os.rmdir(name, dir_fd=folder)
                except OSError as error:
                    # Some kernels count a process for a moment after it has been reaped.
                    if error.errno == errno.EBUSY:
                        time.sleep(0.001)
                        continue
                    if error.errno != errno.ENOENT:  # Its creation failed part-way.
                        raise
                break
