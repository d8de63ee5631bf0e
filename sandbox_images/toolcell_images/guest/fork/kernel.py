"""The privileged system calls that Python does not wrap, and the filter that takes them away."""

from __future__ import annotations

import ctypes
import errno
import os
from _struct import pack

NEW_MOUNTS, NEW_CGROUP, NEW_UTS, NEW_IPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
NEW_PIDS, NEW_NETWORK = 0x20000000, 0x40000000
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
REMOUNT, BIND, RECURSIVE, PRIVATE = 0x20, 0x1000, 0x4000, 0x40000
INERT = NO_SUID | NO_DEVICES | NO_EXEC

_DETACH = 2
_PR_SET_SECCOMP, _PR_CAPBSET_READ, _PR_CAPBSET_DROP = 22, 23, 24
_SECCOMP_MODE_FILTER = 2
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_INSTRUCTION_BYTES = 8

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: object) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces), "unshare")


def enter_namespace(fd: int) -> None:
    _check(_libc.setns(fd, 0), "setns")


def mount(
    source: bytes | None, target: bytes, kind: bytes | None, flags: int, options: bytes = b""
) -> None:
    _check(_libc.mount(source, target, kind, flags, options), target)


def unmount(target: bytes) -> None:
    """Also takes the mounts below it. Descriptors that are open in them keep working."""
    _check(_libc.umount2(target, _DETACH), target)


def empty_bounding_set() -> None:
    """This process keeps its capabilities, but no program that it or a fork runs can gain one."""
    capability = 0
    while _libc.prctl(_PR_CAPBSET_READ, capability, 0, 0, 0) >= 0:
        _check(_libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0), "dropping a capability")
        capability += 1


class Filter:
    """A seccomp filter that fails some system calls with ENOSYS. libseccomp compiles it once."""

    def __init__(self, denied: list[str]) -> None:
        library = ctypes.CDLL("libseccomp.so.2")
        library.seccomp_init.restype = ctypes.c_void_p
        rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
        for name in denied:
            number = library.seccomp_syscall_resolve_name(name.encode())
            if library.seccomp_rule_add_array(rules, _FAIL_WITH | errno.ENOSYS, number, 0, None):
                raise OSError(f"libseccomp cannot deny {name}")
        with open(os.memfd_create("filter"), "rb", buffering=0) as file:
            if library.seccomp_export_bpf(rules, file.fileno()):
                raise OSError("libseccomp cannot compile the filter")
            file.seek(0)
            code = file.readall()
        library.seccomp_release(rules)
        self._code = ctypes.create_string_buffer(code)
        self._program = pack("HP", len(code) // _INSTRUCTION_BYTES, ctypes.addressof(self._code))

    def load(self) -> None:
        _check(_libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, self._program, 0, 0), "seccomp")
