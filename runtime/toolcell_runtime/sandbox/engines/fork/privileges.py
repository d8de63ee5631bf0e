"""How a helper container differs from a sandbox's container. All else is the same. Pure."""

from typing import Any

from toolcell_images.guest import layout
from toolcell_runtime.sandbox.engines.docker import seccomp
from toolcell_runtime.sandbox.engines.docker.hardening import Host
from toolcell_runtime.sandbox.engines.engine import TOOL_LABEL

HELPER_LABEL = "toolcell.helper"

CAPABILITIES = (
    "SYS_ADMIN",  # Namespaces and mounts.
    "NET_ADMIN",  # Raising a sandbox's loopback interface.
    "SETUID",
    "SETGID",
    "SETPCAP",  # Emptying the bounding set.
    "KILL",  # A sandbox is another user's process.
)
SYSTEM_CALLS = ("mount", "umount2", "unshare", "setns")
"""What a helper may call beyond the allowlist. Each sandbox loads a filter that denies them."""

# The carrier holds two for each sandbox.
_OPEN_FILES = 16384
_LIMITS_OF_ONE_SANDBOX = ("Memory", "MemorySwap", "CpuPeriod", "CpuQuota", "PidsLimit")


def helper_container(sandbox: dict[str, Any], host: Host) -> dict[str, Any]:
    """Turns the request for a sandbox's container into that for a helper with the same mounts."""
    settings = {k: v for k, v in sandbox["HostConfig"].items() if k not in _LIMITS_OF_ONE_SANDBOX}
    rules = seccomp.profile(
        host.architecture, unix_sockets=not settings["Mounts"], gvisor=False, more=SYSTEM_CALLS
    )
    labels = {name: value for name, value in sandbox["Labels"].items() if name != TOOL_LABEL}
    files = {"Name": "nofile", "Soft": _OPEN_FILES, "Hard": _OPEN_FILES}
    settings |= {
        "CapAdd": list(CAPABILITIES),
        # Docker's AppArmor and SELinux profiles forbid mounting.
        "SecurityOpt": [
            "no-new-privileges",
            f"seccomp={rules}",
            "apparmor=unconfined",
            "label=disable",
        ],
        # So that it sees, and can change, only the cgroups below its own.
        "CgroupnsMode": "private",
        "Tmpfs": {k: v for k, v in settings["Tmpfs"].items() if k != layout.SCRATCH},
        "Ulimits": [files if each["Name"] == "nofile" else each for each in settings["Ulimits"]],
    }
    labels[HELPER_LABEL] = "fork"
    return sandbox | {"Cmd": ["template"], "User": "0:0", "Labels": labels, "HostConfig": settings}
