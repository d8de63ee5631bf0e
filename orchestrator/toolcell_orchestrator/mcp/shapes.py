"""Tools and calls, as MCP describes them."""

import mcp_types as types

from toolcell import Call, Dialect, Outcome, Tool
from toolcell_orchestrator.images import select_images
from toolcell_orchestrator.observation import report


def described(tool: Tool) -> types.Tool:
    definition = tool.definition(Dialect.MCP)
    if _prints_its_answer(tool):
        del definition["outputSchema"]
    return types.Tool.model_validate(definition)


def result(call: Call, tool: Tool | None) -> types.CallToolResult:
    succeeded = call.outcome is Outcome.OK
    images, not_shown = select_images(call)
    content: list[types.ContentBlock] = [types.TextContent(text=report(call, tool, not_shown))]
    content += (types.ImageContent(data=i.base64, mime_type=i.media_type) for i in images)
    answer = types.CallToolResult(content=content, is_error=not succeeded)
    answer.meta = {
        "toolcell/outcome": call.outcome.value,
        "toolcell/call_id": call.call_id,
        "toolcell/trace_id": call.trace_id,
    }
    if succeeded and not (tool and _prints_its_answer(tool)):
        answer.structured_content = call.result
    return answer


def failure(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _prints_its_answer(tool: Tool) -> bool:
    """Some hosts show a model only the structured content, which here is just an exit code."""
    return "exit_code" in tool.output_schema.get("properties", ())
