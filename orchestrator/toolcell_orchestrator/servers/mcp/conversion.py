"""Converts the runtime's tools and calls to MCP's types."""

import mcp_types as types

from toolcell import Call, Dialect, Outcome, Tool
from toolcell.reports import report, runs_model_code
from toolcell_orchestrator.observation.images import select_images


def to_mcp_tool(tool: Tool) -> types.Tool:
    definition = tool.definition(Dialect.MCP)
    # Some hosts show a model only the structured content, which would be just an exit code.
    if runs_model_code(tool):
        del definition["outputSchema"]
    return types.Tool.model_validate(definition)


def to_mcp_result(call: Call, tool: Tool | None) -> types.CallToolResult:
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
    if succeeded and not runs_model_code(tool):
        answer.structured_content = call.result
    return answer
