"""What a model is told about a call that the runtime answered."""

import base64
import json

import msgspec

from toolcell import Call, Outcome, Tool
from toolcell_orchestrator.messages import Image, Json, ToolResult, to_json
from toolcell_orchestrator.shortening import shorten

MAX_IMAGES = 4
# Five million characters of base64, the most that Anthropic takes.
MAX_IMAGE_BYTES = 3_750_000
_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


def report(call: Call, tool: Tool | None) -> str:
    """The whole of it, as JSON: the bare result if there is nothing else to tell."""
    extras: Json = {"stdout": call.stdout.decode(errors="backslashreplace")}
    # A tool whose result is an exit code runs the model's own code. Any other tool's stderr is its
    # author's log and stack traces, which the model can do nothing about.
    if tool and "exit_code" in tool.output_schema.get("properties", ()):
        extras["stderr"] = call.stderr.decode(errors="backslashreplace")
    extras["files"] = [{"path": path, "bytes": len(data)} for path, data in call.files.items()]
    extras = {key: value for key, value in extras.items() if value}
    if call.outcome is Outcome.OK:
        result = call.result_json or "{}"
        return to_json({"result": msgspec.Raw(result), **extras}) if extras else result
    error: Json = {"error": call.outcome.value, "message": call.error or "The call did not finish."}
    if call.exit_code:
        error["exit_code"] = call.exit_code
    return to_json(error | extras)


def images(call: Call) -> list[Image]:
    """The first few files that are images by their content, whatever they are named."""
    found: list[Image] = []
    for data in call.files.values():
        kind = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
        if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
            kind = "image/webp"
        if kind and len(data) <= MAX_IMAGE_BYTES and len(found) < MAX_IMAGES:
            found.append(Image(kind, base64.b64encode(data).decode()))
    return found


def observe(result_id: str, call: Call, tool: Tool | None, limit: int, reader: str) -> ToolResult:
    """The report in at most `limit` characters. `reader` is the tool that gives the rest."""
    text = report(call, tool)
    if shortened := len(text) > limit:
        text = _excerpt(result_id, json.loads(text), len(text), limit, reader)
    pictures = images(call) if call.outcome is Outcome.OK else []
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
