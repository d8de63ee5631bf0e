"""Turns an MCP server's definition of a tool into a tool to import."""

import hashlib
import re
from typing import Any

from toolcell.v1 import tool_pb2
from toolcell_runtime.contracts.importing import ImportedTool

_MAX_NAME = 64
_STRING = {"type": "string"}
_BASE64 = {"type": "string", "description": "Base64."}
_CONTENT = {
    "title": "Content",
    "description": "One block of an MCP tool's result.",
    "type": "object",
    "properties": {
        "type": _STRING | {"description": "text, image, audio, resource or resource_link."},
        "text": _STRING,
        "data": _BASE64,
        "mimeType": _STRING,
        "uri": _STRING,
        "name": _STRING,
        "resource": {
            "type": "object",
            "properties": {"uri": _STRING, "mimeType": _STRING, "text": _STRING, "blob": _BASE64},
        },
    },
    "required": ["type"],
}


def tool_name(server: str, tool: str) -> str:
    """MCP allows dots and 128 characters in a name, and the model APIs do not."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{server}_{tool}")
    if len(name) <= _MAX_NAME:
        return name
    return f"{name[: _MAX_NAME - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def imported_tool(
    name: str, definition: dict[str, Any], shared: tool_pb2.ToolOptions
) -> ImportedTool:
    """Raises ValueError if the definition is not one that MCP allows."""
    arguments, annotations = definition.get("inputSchema", {}), definition.get("annotations", {})
    output = definition.get("outputSchema")
    if not all(isinstance(part, dict) for part in (arguments, annotations, output or {})):
        raise ValueError("its schemas and annotations are not all JSON objects")
    options = tool_pb2.ToolOptions(read_only=annotations.get("readOnlyHint") is True)
    options.MergeFrom(shared)
    description = definition.get("description") or definition.get("title") or definition["name"]
    return ImportedTool(name, str(description), arguments, _result_schema(output), options)


def _result_schema(output: dict[str, Any] | None) -> dict[str, Any]:
    """`structuredContent` is required exactly if the tool has an output schema."""
    return {
        "type": "object",
        "properties": {
            "content": {"type": "array", "items": _CONTENT},
            "structuredContent": _moved(output or {}, "#/properties/structuredContent"),
        },
        "required": ["content", "structuredContent"] if output else ["content"],
        "additionalProperties": False,
    }


def _moved(schema: Any, place: str) -> Any:
    """The schema with its references changed to work at this place inside another."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = place + reference[1:]
    return moved
