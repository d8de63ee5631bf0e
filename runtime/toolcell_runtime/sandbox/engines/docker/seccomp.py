"""The system calls that a sandbox may make. Any other fails with ENOSYS.

Absent on purpose: ptrace and the other ways into a process, keyrings, io_uring, bpf, perf events,
userfaultfd, mounts, namespaces, modules, clocks, System V IPC, and all sockets but local TCP,
UDP and Unix ones.
"""

import json
from functools import cache
from typing import Any

_ENOSYS = 38
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_SOCK_STREAM, _SOCK_DGRAM, _SOCK_TYPE_MASK = 1, 2, 0xF
# TCP and UDP, by default or by number. Asking for any other can make the host load a module.
_TRANSPORTS = ((_SOCK_STREAM, 0), (_SOCK_STREAM, 6), (_SOCK_DGRAM, 0), (_SOCK_DGRAM, 17))
_NEW_NAMESPACES = 0x7E020000
# For engines too old to know defaultErrnoRet.
_NO_CLONE3 = {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": _ENOSYS}

_COMMON = """
accept accept4 bind brk capget chdir clock_getres clock_gettime clock_nanosleep close close_range
connect copy_file_range dup dup3 epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 eventfd2 execve
execveat exit exit_group faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2
fchown fchownat fcntl fdatasync fgetxattr flistxattr flock fremovexattr fsetxattr fstat fstatfs
fsync ftruncate futex get_mempolicy getcpu getcwd getdents64 getegid geteuid getgid getgroups
getitimer getpeername getpgid getpid getppid getpriority getrandom getresgid getresuid getrlimit
getrusage getsid getsockname getsockopt gettid gettimeofday getuid getxattr inotify_add_watch
inotify_init1 inotify_rm_watch ioctl kill lgetxattr linkat listen listxattr llistxattr lremovexattr
lseek lsetxattr madvise membarrier memfd_create mincore mkdirat mknodat mlock mmap mprotect mremap
msync munlock munmap nanosleep newfstatat openat openat2 pidfd_open pidfd_send_signal pipe2 ppoll
prctl pread64 preadv preadv2 prlimit64 pselect6 pwrite64 pwritev pwritev2 read readahead readlinkat
readv recvfrom recvmmsg recvmsg removexattr renameat renameat2 restart_syscall rseq rt_sigaction
rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait
rt_tgsigqueueinfo sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr
sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setparam
sched_setscheduler sched_yield sendfile sendmmsg sendmsg sendto set_robust_list set_tid_address
setgid setgroups setitimer setpgid setpriority setregid setresgid setresuid setreuid setrlimit
setsid setsockopt setuid setxattr shutdown sigaltstack signalfd4 splice statfs statx symlinkat
sync_file_range sysinfo tee tgkill timer_create timer_delete timer_getoverrun timer_gettime
timer_settime timerfd_create timerfd_gettime timerfd_settime times tkill truncate umask uname
unlinkat utimensat wait4 waitid write writev
"""
# Older forms of the same calls, which arm64 never had.
_X86_64 = """
access alarm arch_prctl chmod chown creat dup2 epoll_create epoll_wait eventfd fork getdents getpgrp
inotify_init lchown link lstat mkdir mknod open pause pipe poll readlink rename rmdir select stat
symlink time unlink utime utimes vfork
"""
# What older releases of gVisor call pselect6 and newfstatat.
_GVISOR_NAMES = ("pselect", "fstatat")

ARCHITECTURES = {"x86_64": ("SCMP_ARCH_X86_64", _X86_64), "aarch64": ("SCMP_ARCH_AARCH64", "")}


@cache
def profile(
    architecture: str, *, unix_sockets: bool, gvisor: bool, more: tuple[str, ...] = ()
) -> str:
    """For the native ABI alone, which is less to attack, and quicker to load at each start."""
    name, extra = ARCHITECTURES[architecture]
    # clone3's flags are out of a filter's sight. ENOSYS makes libc fall back to clone, but gVisor
    # answers each refusal with EPERM, and has a kernel of its own to make namespaces in.
    allowed = (_COMMON + extra).split() + (["clone3", *_GVISOR_NAMES] if gvisor else [])
    # A datagram pair can still send to any path, while a stream pair stays a pair.
    pairs = [] if unix_sockets else [_masked(1, _SOCK_TYPE_MASK, _SOCK_STREAM)]
    rules = [
        _allow([*allowed, *more]),
        _allow(["clone"], _masked(0, _NEW_NAMESPACES, 0)),
        *(
            _allow(
                ["socket"], _equal(0, family), _masked(1, _SOCK_TYPE_MASK, kind), _equal(2, number)
            )
            for family in (_AF_INET, _AF_INET6)
            for kind, number in _TRANSPORTS
        ),
        *([_allow(["socket"], _equal(0, _AF_UNIX))] if unix_sockets else []),
        # Routing only: libc asks it which addresses the host has.
        _allow(["socket"], _equal(0, _AF_NETLINK), _equal(2, 0)),
        _allow(["socketpair"], _equal(0, _AF_UNIX), *pairs),
        *([] if gvisor else [_NO_CLONE3]),
    ]
    return json.dumps(
        {
            "defaultAction": "SCMP_ACT_ERRNO",
            "defaultErrnoRet": _ENOSYS,
            "architectures": [name],
            "syscalls": rules,
        },
        separators=(",", ":"),
    )


def _allow(names: list[str], *conditions: dict[str, Any]) -> dict[str, Any]:
    return {"names": names, "action": "SCMP_ACT_ALLOW", "args": conditions}


def _equal(index: int, value: int) -> dict[str, Any]:
    return {"index": index, "value": value, "op": "SCMP_CMP_EQ"}


def _masked(index: int, mask: int, value: int) -> dict[str, Any]:
    return {"index": index, "value": mask, "valueTwo": value, "op": "SCMP_CMP_MASKED_EQ"}
