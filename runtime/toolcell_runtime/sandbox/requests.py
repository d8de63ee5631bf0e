"""Builds the payloads of the SETUP and CALL frames."""

import marshal
import math
from typing import Any

from toolcell_images.guest import layout
from toolcell_runtime.core.caller import runs_any_code
from toolcell_runtime.core.limits import MAX_FILES, MAX_RESULT_BYTES
from toolcell_runtime.sandbox.spec import Job, Spec, unpack_bundle

# Every Python 3 that an image may hold reads this version.
_MARSHAL_VERSION = 4

_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "USER": "nobody",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
# These override the image's own values, which would name folders that are read-only here.
_PATHS = {"HOME": layout.SCRATCH, "TMPDIR": layout.SCRATCH}


def setup_settings(spec: Spec, code: str = layout.CODE) -> dict[str, Any]:
    """`code` is the folder for the tool's code."""
    program, limits = spec.program, spec.limits
    # Numerical libraries start a thread for each of the host's cores, past the process limit.
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(math.ceil(limits.cpus))
    )
    environment = _ENVIRONMENT | threads | dict(program.environment) | _PATHS
    environment["TOOLCELL_TOOL_FOLDER"] = code
    return {
        "code": code,
        "bundle": unpack_bundle(program.bundle),
        "handler": program.handler,
        "interface": dict(spec.interface),
        "command": list(program.command),
        "environment": environment | dict(spec.environment),
        "folders": [name for name, _ in spec.folders],
        "ports": list(spec.ports),
        "cpu_seconds": limits.cpu_seconds,
        "cpus": limits.cpus,
        "processes": limits.processes,
        "result_bytes": MAX_RESULT_BYTES,
        "note_files_outside": runs_any_code(spec.tool),
    }


def call_request(job: Job, *, keep: bool, warm_up: bool = False, **more: object) -> bytes:
    return marshalled(
        arguments=job.arguments.encode() if isinstance(job.arguments, str) else job.arguments,
        context=dict(job.context),
        secrets=dict(job.secrets),
        seconds=job.time_seconds,
        max_files=0 if warm_up else MAX_FILES,
        max_file_bytes=job.files_out.max_bytes,
        keep=keep,
        warm_up=warm_up,
        **more,
    )


def marshalled(**values: Any) -> bytes:
    return marshal.dumps(values, _MARSHAL_VERSION)
