"""Reads the result of an imported MCP server's tool: `content` blocks and `structuredContent`."""

import base64
import json
from contextlib import suppress
from typing import Any

Json = dict[str, Any]


def readable_result(result: Json) -> Json:
    """The result for a model: with no base64, and without text that repeats the structured part."""
    structured = result.get("structuredContent")
    blocks = [
        b.get("text", "") if b["type"] == "text" else without_binary(b) for b in result["content"]
    ]
    if len(blocks) == 1 and structured == {"result": blocks[0]}:  # How SDKs wrap a plain string.
        structured = None
    if structured is not None:
        blocks = [block for block in blocks if not _is_json_of(block, structured)]
    parts = {"content": blocks[0] if len(blocks) == 1 else blocks, "structured": structured}
    return {key: value for key, value in parts.items() if value is not None and value != []}


def attachments(result: Json) -> dict[str, bytes]:
    """The bytes of each image, sound and binary resource, by a name such as `content[1]`."""
    found = {}
    for index, block in enumerate(result["content"]):
        if encoded := block.get("data") or block.get("resource", {}).get("blob"):
            with suppress(ValueError):
                found[f"content[{index}]"] = base64.b64decode(encoded)
    return found


def without_binary(block: Json) -> Json:
    fields = block | block.get("resource", {})
    hidden = ("data", "blob", "resource", "annotations", "_meta")
    return {key: value for key, value in fields.items() if key not in hidden}


def _is_json_of(block: object, value: object) -> bool:
    try:
        return isinstance(block, str) and bool(json.loads(block) == value)
    except (ValueError, RecursionError):
        return False
