"""What a model is told about a call that the runtime answered."""

import json
from collections.abc import Sequence

import msgspec

from toolcell import Call, Outcome, Tool
from toolcell_orchestrator.images import select_images
from toolcell_orchestrator.messages import Json, ToolResult, to_json
from toolcell_orchestrator.shortening import shorten


def report(call: Call, tool: Tool | None, images_not_shown: Sequence[str] = ()) -> str:
    """The whole of it, as JSON: the bare result if there is nothing else to tell."""
    extras: Json = {"stdout": call.stdout.decode(errors="backslashreplace")}
    # A tool whose result is an exit code runs the model's own code. Any other tool's stderr is its
    # author's log and stack traces, which the model can do nothing about.
    if tool and "exit_code" in tool.output_schema.get("properties", ()):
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


def observe(result_id: str, call: Call, tool: Tool | None, limit: int, reader: str) -> ToolResult:
    """The report in at most `limit` characters. `reader` is the tool that gives the rest."""
    pictures, not_shown = select_images(call)
    text = report(call, tool, not_shown)
    if shortened := len(text) > limit:
        text = _excerpt(result_id, json.loads(text), len(text), limit, reader)
    return ToolResult(result_id, text, call.outcome.value, pictures, call.call_id, shortened)


def within(result: ToolResult, limit: int, reader: str) -> ToolResult:
    """The same for plain text that did not come from the runtime, such as a delegate's answer."""
    if len(result.text) <= limit:
        return result
    text = _excerpt(result.id, result.text, len(result.text), limit, reader)
    return ToolResult(result.id, text, result.outcome, shortened=True, whole=result.text)


def _excerpt(result_id: str, value: object, size: int, limit: int, reader: str) -> str:
    note = (
        f"This is shortened from {size} characters. To read it all, call {reader} with "
        f"id {to_json(result_id)} and offset 0."
    )
    frame = len(to_json({"shortened": "", "note": note}))
    return to_json({"shortened": shorten(value, limit - frame), "note": note})
