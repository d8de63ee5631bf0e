"""The bounds on one call."""

from pydantic import Field

from toolcell.v1 import tool_pb2
from toolcell_runtime.core.sections import Section

MIB = 1024 * 1024

MAX_REQUEST_BYTES = 32 * MIB
MAX_ARGUMENT_BYTES = 8 * MIB
MAX_RESULT_BYTES = 8 * MIB
MAX_FILES = 1000
MAX_PATH_BYTES = 1024
MAX_INLINE_FILE_BYTES = 16 * MIB
MAX_STREAMED_FILE_BYTES = 256 * MIB
CHUNK_BYTES = MIB
SCRIPT_PORT = 31_280
"""Where a script reaches the runtime, on its sandbox's loopback."""
SCRIPT_SECONDS = 300


def is_too_large(json_text: bytes, limit: int) -> bool:
    """Whether the JSON is surely over the limit as UTF-8. This is the quick check before parsing.

    Many JSON writers spell a character of two to four bytes as one or two six-byte escapes.
    """
    size = len(json_text)
    return size > limit and (size > 3 * limit or size - 4 * json_text.count(b"\\u") > limit)


class Limits(Section):
    """The `[limits]` section, and a grant's `limits`. Call.limit holds one of these names."""

    time_seconds: float = Field(30, gt=0, le=86_400)
    """How long a call may run. Past it, the outcome is `TIMEOUT`. If unset, a script has 300."""
    cpu_seconds: float = Field(30, gt=0, le=86_400 * 64)
    """The CPU time of all the call's processes together. Past it, the outcome is `TIMEOUT`."""
    cpus: float = Field(1, ge=0.01, le=1024)
    """How many cores the call may use. A tool that wants more is slowed down."""
    memory_mib: int = Field(512, ge=32, le=MIB)
    """Memory, including scratch files. There is no swap. Past it, the outcome is
    `OUT_OF_MEMORY`."""
    processes: int = Field(128, ge=8, le=32_768)
    """Processes and threads. Past it, starting another fails."""
    scratch_mib: int = Field(256, ge=1, le=MIB)
    """Space for files in `/tmp` and the work folder. Past it, writes fail."""
    output_bytes: int = Field(4 * MIB, ge=1, le=32 * MIB)
    """The size of stdout and stderr together. Past it, the outcome is `OUTPUT_LIMIT`."""

    def to_proto(self) -> tool_pb2.Limits:
        return tool_pb2.Limits(**self.model_dump())
