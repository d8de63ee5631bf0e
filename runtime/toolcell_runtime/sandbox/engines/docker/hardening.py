"""A sandbox's jail as a container's settings, and the check that Docker can enforce them. Pure."""

import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toolcell_images.guest import layout
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.engines.docker import seccomp
from toolcell_runtime.sandbox.engines.jail import jail_of
from toolcell_runtime.sandbox.spec import Spec

_WRITABLE = "rw,nosuid,nodev,mode=1777"
# gVisor's own threads and stubs count against the host's limit, so its kernel keeps the tool's.
_GVISOR_TASKS = 256

_CONTROLLERS = {
    "MemoryLimit": "memory limits",
    "SwapLimit": "swap limits, without which a tool can swap past its memory limit",
    "CpuCfsQuota": "CPU limits",
    "PidsLimit": "process limits",
}


@dataclass(frozen=True)
class Host:
    architecture: str
    memory_bytes: int
    runtime: str
    gvisor: bool


def examine(info: Mapping[str, Any], runtime: str) -> Host:
    """Read the engine's /info. Docker drops a limit that it cannot enforce, with only a warning."""
    if "BuildahVersion" in info:
        raise SetupError(
            "This engine is Podman, which Toolcell does not use, because Podman can accept a limit "
            "and not enforce it. Point DOCKER_HOST or the Docker context at Docker Engine."
        )
    if info.get("OSType") != "linux":
        raise SetupError("Toolcell needs Linux containers. Switch Docker to them.")
    if missing := [what for key, what in _CONTROLLERS.items() if not info.get(key)]:
        raise SetupError(
            f"The Docker engine reports no support for {'; '.join(missing)}. Toolcell does not run "
            "tools without them. Enable the cgroup controllers (kernel options `cgroup_enable="
            "memory swapaccount=1`); for rootless Docker, delegate cpu, memory and pids."
        )
    if not any("name=seccomp" in option for option in info.get("SecurityOptions") or ()):
        raise SetupError("The Docker engine reports no support for seccomp. Use a kernel with it.")
    if (architecture := info.get("Architecture")) not in seccomp.ARCHITECTURES:
        raise SetupError(f"Toolcell has seccomp rules for x86-64 and arm64, not {architecture}.")
    runtimes = info.get("Runtimes") or {}
    runtime = runtime or info.get("DefaultRuntime", "")
    if runtime not in runtimes:
        raise SetupError(
            f"The Docker engine has no runtime {runtime!r}, only {', '.join(sorted(runtimes))}. "
            "Register it in /etc/docker/daemon.json, or change `runtime` under [sandbox]."
        )
    gvisor = "runsc" in f"{runtime} {runtimes[runtime]}"
    # A wrapper script or a containerd shim keeps its flags elsewhere. `toolcell doctor` tests it.
    is_runsc = posixpath.basename(runtimes[runtime].get("path") or "") == "runsc"
    flags = {flag.lstrip("-") for flag in runtimes[runtime].get("runtimeArgs") or ()}
    if is_runsc and not flags & {"oci-seccomp", "oci-seccomp=true"}:
        raise SetupError(
            f"The Docker runtime {runtime!r} would ignore the system call allowlist. Add "
            '"--oci-seccomp" to its "runtimeArgs" in /etc/docker/daemon.json, and restart Docker.'
        )
    return Host(architecture, info["MemTotal"], runtime, gvisor)


def dropped_limits(warnings: Iterable[str]) -> list[str]:
    """Those of Docker's warnings about a new container that say that a limit will not hold."""
    return [text for text in warnings if "discarded" in text or "does not support" in text]


def supervisor_settings(spec: Spec, host: Host) -> dict[str, object]:
    # On a shared kernel this limit would count every sandbox's processes together.
    return {"process_rlimit": spec.limits.processes + 1} if host.gvisor else {}


def container(
    spec: Spec,
    host: Host,
    image: Mapping[str, Any],
    folders: Mapping[str, str],
    labels: Mapping[str, str],
) -> dict[str, Any]:
    """The body of the request to create a container. `image` is the image's own Config."""
    jail = jail_of(spec)
    # A socket that appears in a granted folder after the check would be a way out.
    rules = seccomp.profile(host.architecture, unix_sockets=not folders, gvisor=host.gvisor)
    mounts = {f"{layout.DATA}/{name}": source for name, source in folders.items()}
    volumes = {posixpath.normpath(path) for path in image.get("Volumes") or ()} - mounts.keys()
    if odd := [path for path in volumes if not path.startswith("/") or path.startswith("//")]:
        raise SetupError(f"{spec.tool}'s image has the VOLUME {odd[0]!r}. Give it a plain path.")
    return {
        "Image": spec.program.image,
        "Labels": labels,
        # Nothing that the image asks for takes effect. A bare name removes a variable.
        "Entrypoint": spec.program.entrypoint,
        "Cmd": [],
        "Env": [variable.partition("=")[0] for variable in image.get("Env") or ()],
        "User": f"{jail.user}:{jail.user}",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGKILL",
        "Hostname": "sandbox",
        # The one channel. With StdinOnce, the supervisor reads end of file when the runtime goes.
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "AttachStdout": True,
        "AttachStderr": True,
        "NetworkDisabled": True,
        "HostConfig": {
            "Runtime": host.runtime,
            "AutoRemove": True,
            "Init": False,
            "LogConfig": {"Type": "none"},
            "NetworkMode": "none",
            "IpcMode": "private",
            "Sysctls": jail.sysctls,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges", f"seccomp={rules}"],
            "ReadonlyRootfs": True,
            "Tmpfs": {
                # An image's VOLUME would be unlimited, writable space on the host's disk.
                **dict.fromkeys(volumes, "ro,size=4096"),
                **{
                    folder: f"{_WRITABLE},{'exec' if executable else 'noexec'},size={size}"
                    for folder, size, executable in jail.writable
                },
            },
            "Mounts": [
                {
                    "Type": "bind",
                    "Source": source,
                    "Target": target,
                    "ReadOnly": True,
                    # A mount below it would stay writable.
                    "BindOptions": {"NonRecursive": True},
                }
                for target, source in mounts.items()
            ],
            "Memory": jail.memory_bytes,
            "MemorySwap": jail.memory_bytes,
            "CpuPeriod": jail.cpu_period,
            "CpuQuota": jail.cpu_quota,
            "PidsLimit": 4 * jail.tasks + _GVISOR_TASKS if host.gvisor else jail.tasks,
            # If the host itself runs out of memory, a sandbox goes before the runtime does.
            "OomScoreAdj": 500,
            "Ulimits": [
                {"Name": name, "Soft": value, "Hard": value} for name, value in jail.rlimits.items()
            ],
        },
    }
