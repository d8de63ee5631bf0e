"""`toolcell doctor`: checks that this host enforces each limit, by exceeding it in a sandbox."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import toolcell_images
from toolcell import Outcome
from toolcell_runtime import contracts, images
from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.core.limits import MIB, Limits
from toolcell_runtime.sandbox import BrokenTool, Pool, SandboxConfig, Spec, open_separate_pool
from toolcell_runtime.sandbox.protocol.sandbox import unprivileged_job

_PROBE_SECONDS = 30

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Probe:
    name: str
    attempt: str
    code: str
    expected: str
    """The outcome and the limit; or, for a call that ends OK, what it prints."""
    limits: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    check: str
    attempt: str
    expected: str
    seen: str
    holds: bool


def _attempt(statement: str) -> str:
    return f"try:\n    {statement}\n    print('allowed')\nexcept OSError:\n    print('refused')"


_CPU_SHARE = """
import time
start = last = time.monotonic()
held = 0
while (now := time.monotonic()) < start + 1:
    held += now - last if now - last > 0.001 else 0
    last = now
print("throttled" if held > 0.3 else "not throttled")
"""
# Harmless, and allowed by Docker's own profile and by gVisor with none.
_SYSTEM_CALL = """
import ctypes
print("refused" if ctypes.CDLL(None).semget(0, 1, 0o600) == -1 else "allowed")
"""
_UNSHARE = """
import ctypes
print("refused" if ctypes.CDLL(None).unshare(0x10000000) == -1 else "allowed")
"""
_CAPABILITIES = """
import os
held = [line for line in open("/proc/self/status") if line[:3] == "Cap" and int(line[7:], 16)]
print("privileged" if held or not os.getuid() else "none")
"""

PROBES = (
    Probe("A plain call", "print(6 * 7)", "print(6 * 7)", "42"),
    Probe(
        "Time",
        "sleep 30 s in 0.5 s",
        "import time; time.sleep(30)",
        "TIMEOUT time_seconds",
        {"time_seconds": 0.5},
    ),
    Probe(
        "CPU time",
        "spin past 0.3 s",
        "while True: pass",
        "TIMEOUT cpu_seconds",
        {"cpu_seconds": 0.3},
    ),
    Probe("CPU share", "spin on 0.3 cores", _CPU_SHARE, "throttled", {"cpus": 0.3}),
    Probe(
        "Memory",
        "fill 256 MiB in 128 MiB",
        "x = b'x' * 2**28",
        "OUT_OF_MEMORY memory_mib",
        {"memory_mib": 128},
    ),
    Probe(
        "Processes",
        "start 32 in 8",
        "import subprocess\nfor _ in range(32): subprocess.Popen(['sleep', '30'])",
        "TOOL_ERROR processes",
        {"processes": 8},
    ),
    Probe(
        "Scratch space",
        "write 8 MiB in 2 MiB",
        "open('/tmp/file', 'wb').write(bytes(2**23))",
        "TOOL_ERROR scratch_mib",
        {"scratch_mib": 2},
    ),
    Probe(
        "Output",
        "print 2 MiB in 1 MiB",
        "print('x' * 2**21)",
        "OUTPUT_LIMIT output_bytes",
        {"output_bytes": MIB},
    ),
    Probe("Privileges", "list root and capabilities", _CAPABILITIES, "none"),
    Probe(
        "Root filesystem",
        "write /run/lock",
        _attempt("open('/run/lock/file', 'w')"),
        "refused",
    ),
    Probe("Supervisor", "open its memory", _attempt("open('/proc/1/mem')"), "refused"),
    Probe("User namespaces", "make one", _UNSHARE, "refused"),
)
# A pod has a network that is cut off elsewhere, and the cluster's own seccomp profile.
OWN_JAIL_PROBES = (
    Probe("System calls", "make one off the allowlist", _SYSTEM_CALL, "refused"),
    Probe(
        "Network",
        "list interfaces",
        "import socket; print(*(name for _, name in socket.if_nameindex()))",
        "lo",
    ),
)


async def examine_host(
    config: SandboxConfig, image_config: images.ImagesConfig, home: Path, progress: Progress
) -> list[Finding]:
    """Raises SetupError if the engine is missing, or reports that it cannot enforce a limit."""
    folder = Path(toolcell_images.__file__).parent / "tools" / "run_python"
    loaded = await asyncio.to_thread(contracts.load, [folder], home / "cache")
    program = (await images.resolve(loaded.contracts, image_config, home, progress))["run_python"]
    if isinstance(program, SetupError):
        raise program
    async with open_separate_pool(config, home, "doctor") as pool:
        findings = []
        for probe in PROBES + OWN_JAIL_PROBES * config.capabilities.own_jail:
            progress(probe.name)
            limits = Limits.model_validate({"time_seconds": _PROBE_SECONDS} | probe.limits)
            spec = Spec("run_python", "doctor", program, limits)
            try:
                seen = await _run_probe(pool, spec, probe.code)
            except (BrokenTool, RequestError) as error:
                seen = str(error)
            holds = seen == probe.expected
            findings.append(Finding(probe.name, probe.attempt, probe.expected, seen, holds))
        return findings


async def _run_probe(pool: Pool, spec: Spec, code: str) -> str:
    output = bytearray()
    arguments = json.dumps({"code": code}).encode()
    job = unprivileged_job(arguments, spec.limits.time_seconds, spec.limits.output_bytes, output)
    sandbox = await pool.take(spec)
    try:
        result = await sandbox.run(job)
    finally:
        pool.retire(sandbox)
    if (outcome := Outcome.from_proto(result.outcome)) == Outcome.OK:
        return output[-200:].decode(errors="replace").strip() or "OK"
    return f"{outcome} {result.limit or result.error}"
