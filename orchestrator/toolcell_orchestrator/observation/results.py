"""Turns a call that the runtime answered into the text that a model reads."""

import json
from collections.abc import Sequence

import msgspec

from toolcell import Call, Outcome, Tool
from toolcell_orchestrator.core.messages import Json, ToolResult, to_json
from toolcell_orchestrator.core.truncation import truncate_json
from toolcell_orchestrator.observation.images import select_images


def runs_model_code(tool: Tool | None) -> bool:
    """Whether the tool is one like `run_python`, which answers with its output and an exit code."""
    return tool is not None and "exit_code" in tool.output_schema.get("properties", ())


def report(call: Call, tool: Tool | None, images_not_shown: Sequence[str] = ()) -> str:
    """The call as JSON: its result alone, or with its output and files, or its error."""
    extras: Json = {"stdout": call.stdout.decode(errors="backslashreplace")}
    # Another tool's stderr is its author's log, which the model can do nothing about.
    if runs_model_code(tool):
        extras["stderr"] = call.stderr.decode(errors="backslashreplace")
    extras["files"] = [{"path": path, "bytes": len(data)} for path, data in call.files.items()]
    extras["images_not_shown"] = images_not_shown
    if call.workspace_ended:
        extras["workspace"] = "The workspace has ended. Its variables and files are gone."
    extras = {key: value for key, value in extras.items() if value}
    if call.outcome is Outcome.OK:
        result = call.result_json or "{}"
        return to_json({"result": msgspec.Raw(result), **extras}) if extras else result
    error: Json = {"error": call.outcome.value, "message": call.error or "The call did not finish."}
    if call.exit_code:
        error["exit_code"] = call.exit_code
    return to_json(error | extras)


def to_tool_result(
    result_id: str, call: Call, tool: Tool | None, limit: int, read_tool: str
) -> ToolResult:
    """The call's report and images. A report over `limit` is truncated and names `read_tool`."""
    images, not_shown = select_images(call)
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
