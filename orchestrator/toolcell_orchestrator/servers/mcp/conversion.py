"""Converts the runtime's tools and calls to MCP's types."""

from contextlib import suppress
from typing import Any

import mcp_types as types
from pydantic import TypeAdapter, ValidationError

from toolcell import Call, Dialect, Outcome, Tool
from toolcell.mcp_results import without_binary
from toolcell.reports import report, runs_model_code
from toolcell_orchestrator.core.messages import to_json
from toolcell_orchestrator.observation.images import select_images

# In earlier revisions of the protocol, structured content must be an object.
_FIRST_WITH_ANY_JSON = "2026-07-28"
_FIRST_WITH_BLOCK = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)


def has_block(revision: str, kind: str) -> bool:
    """False for a kind of content block that came after this revision of the protocol."""
    return revision >= _FIRST_WITH_BLOCK.get(kind, "")


def to_mcp_tool(tool: Tool) -> types.Tool:
    definition = tool.definition(Dialect.MCP)
    # Some hosts show a model only the structured content, which would be just an exit code.
    if runs_model_code(tool):
        del definition["outputSchema"]
    elif tool.server:
        definition["outputSchema"] = _structured_schema(tool.output_schema)
    return types.Tool.model_validate(definition)


def to_mcp_result(call: Call, tool: Tool | None, revision: str) -> types.CallToolResult:
    from_server = tool and tool.server and call.outcome is Outcome.OK
    answer = _as_the_server_sent(call, revision) if from_server else _as_report(call, tool)
    if not isinstance(structured := answer.structured_content, dict | None):
        answer.content = answer.content or [types.TextContent(text=to_json(structured))]
        if revision < _FIRST_WITH_ANY_JSON:
            answer.structured_content = None
    answer.meta = {
        "toolcell/outcome": call.outcome.value,
        "toolcell/call_id": call.call_id,
        "toolcell/trace_id": call.trace_id,
    }
    return answer


def error_result(code: str, message: str) -> types.CallToolResult:
    text = to_json({"error": code, "message": message})
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _as_report(call: Call, tool: Tool | None) -> types.CallToolResult:
    succeeded = call.outcome is Outcome.OK
    images, not_shown = select_images(call)
    content: list[types.ContentBlock] = [types.TextContent(text=report(call, tool, not_shown))]
    content += (types.ImageContent(data=i.base64, mime_type=i.media_type) for i in images)
    answer = types.CallToolResult(content=content, is_error=not succeeded)
    if succeeded and not runs_model_code(tool):
        answer.structured_content = call.result
    return answer


def _as_the_server_sent(call: Call, revision: str) -> types.CallToolResult:
    return types.CallToolResult(
        content=[_block(block, revision) for block in call.result["content"]],
        structured_content=call.result.get("structuredContent"),
    )


def _block(block: dict[str, Any], revision: str) -> types.ContentBlock:
    """A block that the client does not know becomes text, or it would refuse the whole result."""
    if has_block(revision, block["type"]):
        with suppress(ValidationError):
            return _BLOCK.validate_python(block)
    return types.TextContent(text=to_json(without_binary(block)))


def _structured_schema(result: dict[str, Any]) -> dict[str, Any] | None:
    """An imported tool's own output schema, from the schema of its whole result.

    It is left out unless it is of an object, or an older client would be refused the whole list.
    """
    if "structuredContent" not in result.get("required", ()):
        return None
    schema: dict[str, Any] = result["properties"]["structuredContent"]
    if schema.get("type", "object" if "properties" in schema else None) != "object":
        return None
    return {"type": "object"} | schema | {key: result[key] for key in result.keys() & {"$defs"}}
