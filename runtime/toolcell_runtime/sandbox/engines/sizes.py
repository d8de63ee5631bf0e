"""The sizes of a sandbox's writable folders and its limit on open files, on any engine."""

from toolcell_runtime.core.limits import MIB
from toolcell_runtime.sandbox.spec import Spec, unpack_bundle

OPEN_FILES = 4096
_SHARED_MEMORY_MIB = 64
# The largest page size in use: each file of a tool's code takes whole pages.
_PAGE_BYTES = 65536


def scratch_bytes(spec: Spec) -> int:
    code = unpack_bundle(spec.program.bundle)
    return spec.limits.scratch_mib * MIB + sum(len(content) + _PAGE_BYTES for *_, content in code)


def shared_memory_bytes(spec: Spec) -> int:
    return min(spec.limits.scratch_mib, _SHARED_MEMORY_MIB) * MIB
