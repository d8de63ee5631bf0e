"""What the runtime tells a supervisor: its SETUP frame, and each CALL."""

import io
import marshal
import math
import tarfile
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from toolcell_images.guest import layout
from toolcell_runtime.core.limits import MAX_FILES, MAX_RESULT_BYTES
from toolcell_runtime.sandbox.spec import Job, Spec

# Every Python 3 that an image may hold reads this version.
_MARSHAL_VERSION = 4

_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "USER": "nobody",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
# An image's own values of these name places that are read-only here.
_PLACES = {"HOME": layout.SCRATCH, "TMPDIR": layout.SCRATCH, "TOOLCELL_TOOL_FOLDER": layout.CODE}


def setup_request(spec: Spec, engine_settings: Mapping[str, object]) -> bytes:
    program, limits = spec.program, spec.limits
    # Numerical libraries start a thread for each of the host's cores, past the process limit.
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(math.ceil(limits.cpus))
    )
    environment = _ENVIRONMENT | threads | dict(program.environment) | _PLACES
    return _marshal(
        bundle=unpack(program.bundle),
        handler=program.handler,
        interface=dict(spec.interface),
        command=list(program.command),
        environment=environment | dict(spec.environment),
        folders=[name for name, _ in spec.folders],
        ports=list(spec.ports),
        cpu_seconds=limits.cpu_seconds,
        cpus=limits.cpus,
        processes=limits.processes,
        result_bytes=MAX_RESULT_BYTES,
        **engine_settings,
    )


def call_request(job: Job, *, keep: bool, rehearsal: bool) -> bytes:
    return _marshal(
        arguments=job.arguments,
        context=dict(job.context),
        secrets=dict(job.secrets),
        seconds=job.time_seconds,
        max_files=0 if rehearsal else MAX_FILES,
        max_file_bytes=job.files_out.max_bytes,
        keep=keep or rehearsal,
        rehearsal=rehearsal,
    )


@lru_cache(maxsize=32)
def unpack(bundle: bytes) -> list[tuple[str, int, bytes]]:
    """Each file's name, mode and content. Done here to spare each sandbox importing tarfile."""
    if not bundle:
        return []
    with tarfile.open(fileobj=io.BytesIO(bundle), mode="r:") as archive:
        return [
            (member.name, member.mode, file.read())
            for member in archive
            if (file := archive.extractfile(member))
        ]


def _marshal(**values: Any) -> bytes:
    return marshal.dumps(values, _MARSHAL_VERSION)
