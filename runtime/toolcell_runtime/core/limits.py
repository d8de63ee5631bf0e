"""The bounds on one call."""

from pydantic import Field

from toolcell.v1 import tool_pb2
from toolcell_runtime.core.sections import Section

MIB = 1024 * 1024

MAX_ARGUMENT_BYTES = 8 * MIB
MAX_RESULT_BYTES = 8 * MIB
MAX_FILES = 1000
MAX_PATH_BYTES = 1024
MAX_INLINE_FILE_BYTES = 16 * MIB
MAX_STREAMED_FILE_BYTES = 256 * MIB
CHUNK_BYTES = MIB


def is_too_large(json_text: bytes, limit: int) -> bool:
    """Whether the JSON is surely over the limit as UTF-8. This is the quick check before parsing.

    Many JSON writers spell a character of two to four bytes as one or two six-byte escapes.
    """
    size = len(json_text)
    return size > limit and (size > 3 * limit or size - 4 * json_text.count(b"\\u") > limit)


class Limits(Section):
    """The `[limits]` section, and a grant's `limits`. Call.limit holds one of these names."""

    time_seconds: float = Field(30, gt=0, le=86_400)
    cpu_seconds: float = Field(30, gt=0, le=86_400 * 64)
    cpus: float = Field(1, ge=0.01, le=1024)
    memory_mib: int = Field(512, ge=32, le=MIB)
    processes: int = Field(128, ge=8, le=32_768)
    scratch_mib: int = Field(256, ge=1, le=MIB)
    output_bytes: int = Field(4 * MIB, ge=1, le=32 * MIB)

    def to_proto(self) -> tool_pb2.Limits:
        return tool_pb2.Limits(**self.model_dump())
