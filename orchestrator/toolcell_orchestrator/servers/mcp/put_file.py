"""The tool `put_file`, by which an MCP client gives a file to its workspace."""

from typing import Any

import mcp_types as types
import msgspec

from toolcell.local_files import LocalFiles
from toolcell.requests import Executable

TOOL = types.Tool(
    name="put_file",
    description="Store a file in /tmp/work, where code runs. Give either text or base64. A file "
    "with the same path is replaced.",
    input_schema={
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "Relative to /tmp/work."},
            "text": {"type": "string", "description": "The content of a text file."},
            "base64": {"type": "string", "description": "The content of any file, in base64."},
            "executable": {"type": "boolean", "description": "Whether it may be run."},
        },
        "required": ["path"],
        "additionalProperties": False,
    },
)


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    text: str | None = None
    base64: bytes | None = None
    executable: bool | None = None


def parse(arguments: dict[str, Any] | None) -> LocalFiles:
    """Raises ValueError for bad arguments."""
    values = dict(arguments or {})
    if isinstance(values.get("base64"), str):  # The base64 command breaks its output into lines.
        values["base64"] = "".join(values["base64"].split())
    given = msgspec.convert(values, _Arguments)
    if (given.text is None) == (given.base64 is None):
        raise ValueError("Give either text or base64.")
    data = given.base64 or (given.text or "").encode()
    path = given.path.removeprefix("/tmp/work/").removeprefix("./")
    return LocalFiles.find({path: Executable(data) if given.executable else data})
