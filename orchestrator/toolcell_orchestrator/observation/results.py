"""Turns a call that the runtime answered into a result of bounded size, with its images."""

import json

from toolcell import Call, Tool, report
from toolcell_orchestrator.core.messages import ToolResult, to_json
from toolcell_orchestrator.core.truncation import truncate_json
from toolcell_orchestrator.observation.images import select_images


def to_tool_result(
    result_id: str, call: Call, tool: Tool | None, limit: int, read_tool: str
) -> ToolResult:
    """The call's report and images. A report over `limit` is truncated and names `read_tool`."""
    images, not_shown = select_images(call, tool)
    text = report(call, tool, not_shown)
    if truncated := len(text) > limit:
        text = _excerpt(result_id, json.loads(text), len(text), limit, read_tool)
    return ToolResult(result_id, text, call.outcome.value, images, call.call_id, truncated)


def truncate_result(result: ToolResult, limit: int, read_tool: str) -> ToolResult:
    """Truncates a result that did not come from the runtime, such as a delegate's answer."""
    if len(result.text) <= limit:
        return result
    text = _excerpt(result.id, result.text, len(result.text), limit, read_tool)
    return ToolResult(result.id, text, result.outcome, truncated=True, full_text=result.text)


def _excerpt(result_id: str, value: object, size: int, limit: int, read_tool: str) -> str:
    note = (
        f"This is shortened from {size} characters. To read it all, call {read_tool} with "
        f"id {to_json(result_id)} and offset 0."
    )
    frame = len(to_json({"shortened": "", "note": note}))
    return to_json({"shortened": truncate_json(value, limit - frame), "note": note})
