"""What confines a sandbox on a Docker host, described once. Pure.

Docker applies it to a container (docker/hardening.py), and the fork engine's template to a forked
process (the guest's fork/jail.py). The system calls that both allow are in docker/seccomp.py.
"""

from collections.abc import Mapping
from typing import NamedTuple

from toolcell_images.guest import layout
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.sandbox.engines import sizes
from toolcell_runtime.sandbox.spec import Spec

_NOBODY = 65534
_CPU_PERIOD_MICROSECONDS = 100_000
# Of all values of `core`, only 1 also stops a dump from being piped to the host's handler.
_RLIMITS = {"nofile": sizes.OPEN_FILES, "core": 1}
# Lets the supervisor answer for `localhost` on port 53.
_SYSCTLS = {"net.ipv4.ip_unprivileged_port_start": "0"}


class Jail(NamedTuple):
    """A sandbox's user and limits. It also has no capability, and no network but its loopback."""

    memory_bytes: int
    """Swap included."""
    cpu_quota: int
    """Microseconds of CPU time in each `cpu_period`."""
    tasks: int
    """Processes and threads, the supervisor included."""
    writable: tuple[tuple[str, int, bool], ...]
    """Each folder that can be written, its size in bytes, and whether programs in it may run."""
    user: int = _NOBODY
    """Also the group."""
    cpu_period: int = _CPU_PERIOD_MICROSECONDS
    rlimits: Mapping[str, int] = _RLIMITS
    sysctls: Mapping[str, str] = _SYSCTLS


def jail_of(spec: Spec) -> Jail:
    limits = spec.limits
    return Jail(
        memory_bytes=limits.memory_mib * MIB,
        cpu_quota=round(limits.cpus * _CPU_PERIOD_MICROSECONDS),
        tasks=limits.processes + 1,
        writable=(
            (layout.SCRATCH, sizes.scratch_bytes(spec), True),
            ("/dev/shm", sizes.shared_memory_bytes(spec), False),
        ),
    )
