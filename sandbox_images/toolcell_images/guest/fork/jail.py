"""Turns a fork of a template into a sandbox.

A fork inherits what Docker applied to the helper container: the read-only image, the granted
folders, the masks in /sys, the device rules, no_new_privs and the system call allowlist. This
module adds what each sandbox must have to itself, and takes the helper's privileges away. The
values come from the runtime's sandbox/engines/jail.py, as those of a Docker container do.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import resource
from _struct import pack

from . import cgroups, kernel
from .kernel import BIND, INERT, NO_DEVICES, NO_EXEC, NO_SUID, READ_ONLY, REMOUNT, mount

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The fork is already in a new PID namespace.
_NAMESPACES = (
    kernel.NEW_MOUNTS | kernel.NEW_NETWORK | kernel.NEW_IPC | kernel.NEW_UTS | kernel.NEW_CGROUP
)
_SET_INTERFACE_FLAGS = 0x8914
_LOOPBACK_UP = pack("16sH22x", b"lo", 1)
_TERMINALS = b"newinstance,ptmxmode=0666,mode=0620,gid=5"
# All sandboxes have one user, so through any of these they could reach each other.
_NEVER_SHARED = (b"/proc", b"/dev/pts", b"/dev/shm", b"/dev/mqueue")


def become_user(user: int) -> None:
    """Leaving root clears every capability."""
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)


class Jailer:
    """Prepares the helper container once, and then closes a jail around each fork."""

    def __init__(self, denied_calls: list[str]) -> None:
        self._filter = kernel.Filter(denied_calls)
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        self._most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        mount(None, b"/", None, kernel.RECURSIVE | kernel.PRIVATE)
        self.cgroups = cgroups.Cgroups()
        with open("/proc/self/mounts", "rb") as table:
            kinds = {words[1]: words[2] for words in map(bytes.split, table)}
        # Each sandbox's /proc hides and protects the same paths as the one that Docker made.
        in_proc = {path: kind for path, kind in kinds.items() if path.startswith(b"/proc/")}
        self._read_only = [path for path, kind in in_proc.items() if kind == b"proc"]
        self._masks = [(path, os.path.isdir(path)) for path in in_proc if kinds[path] != b"proc"]
        for path in kinds:
            is_cgroup = path.startswith(cgroups.ROOT + b"/")
            if path in _NEVER_SHARED or (is_cgroup and path not in self.cgroups.hierarchies):
                kernel.unmount(path)
        kernel.empty_bounding_set()

    def fork(self) -> int:
        """As os.fork, but the child is PID 1 of a new namespace."""
        kernel.unshare(kernel.NEW_PIDS)
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid:
                kernel.enter_namespace(self._own_pids)
        return pid

    def enter(self, name: bytes, jail: dict[str, Any]) -> None:
        """Leaves the calling fork with no privilege, and no descriptor but 0, 1 and 2."""
        self.cgroups.join(name)
        # A signal to a process group would cross PID namespaces.
        os.setsid()
        kernel.unshare(_NAMESPACES)
        self._mount_file_systems(name, jail)
        probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, _LOOPBACK_UP)
        probe.close()
        os.closerange(3, self._most_descriptors)
        for limit, value in jail["rlimits"].items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{limit.upper()}"), (value, value))
        become_user(jail["user"])
        self._filter.load()

    def _mount_file_systems(self, name: bytes, jail: dict[str, Any]) -> None:
        for place in self.cgroups.hierarchies:
            mount(place + b"/" + name, place, None, BIND)  # Read-only, as its source is.
        mount(b"proc", b"/proc", b"proc", INERT)
        for key, value in jail["sysctls"].items():
            cgroups.write(b"/proc/sys/" + key.replace(".", "/").encode(), value.encode())
        for path in self._read_only:
            mount(path, path, None, BIND)
            mount(None, path, None, REMOUNT | BIND | READ_ONLY | INERT)
        for path, is_folder in self._masks:
            if is_folder:
                mount(b"tmpfs", path, b"tmpfs", READ_ONLY | INERT)
            else:
                mount(b"/dev/null", path, None, BIND)
        mount(b"devpts", b"/dev/pts", b"devpts", NO_SUID | NO_EXEC, _TERMINALS)
        for folder, size, executable in jail["writable"]:
            flags = NO_SUID | NO_DEVICES | (0 if executable else NO_EXEC)
            mount(b"tmpfs", folder.encode(), b"tmpfs", flags, b"mode=1777,size=%d" % size)
