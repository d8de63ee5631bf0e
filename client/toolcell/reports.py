"""Turns a call that the runtime answered into the text that a model reads."""

import json
from collections.abc import Sequence
from typing import Any

from toolcell.mcp_results import readable_result
from toolcell.results import Call, Outcome, Tool

_MAX_NAMES = 50


def runs_model_code(tool: Tool | None) -> bool:
    """Whether the tool is one like `run_python`, which answers with its output and an exit code."""
    return tool is not None and "exit_code" in tool.output_schema.get("properties", ())


def report(call: Call, tool: Tool | None, images_not_shown: Sequence[str] = ()) -> str:
    """The call as JSON: its result alone, or with its output and files, or its error."""
    from_server = tool is not None and bool(tool.server)  # Its stdout holds only progress.
    stdout = b"" if from_server else call.stdout
    extras: dict[str, Any] = {"stdout": stdout.decode(errors="backslashreplace")}
    # Another tool's stderr is its author's log, which the model can do nothing about.
    if runs_model_code(tool):
        extras["stderr"] = call.stderr.decode(errors="backslashreplace")
    files = [{"path": path, "bytes": len(data)} for path, data in call.files.items()]
    extras["files"] = _first_few(files)
    extras["links"] = dict(list(call.links.items())[:_MAX_NAMES])
    extras["removed"] = _first_few(call.removed_paths)
    extras["notes"] = list(call.notes)
    extras["images_not_shown"] = images_not_shown
    if call.workspace_ended:
        extras["workspace"] = "The workspace has ended. Its variables and files are gone."
    extras = {key: value for key, value in extras.items() if value}
    if call.outcome is Outcome.OK:
        # The result is already JSON, and may be large, so it is not parsed and written again.
        result = _to_json(readable_result(call.result)) if from_server else call.result_json or "{}"
        return f'{{"result":{result},{_to_json(extras)[1:]}' if extras else result
    error: dict[str, Any] = {
        "error": call.outcome.value,
        "message": call.error or "The call did not finish.",
    }
    if call.exit_code:
        error["exit_code"] = call.exit_code
    return _to_json(error | extras)


def _first_few(items: Sequence[object]) -> list[object]:
    """An installation can make a thousand files, whose names would crowd out its output."""
    more = len(items) - _MAX_NAMES
    return [*items[:_MAX_NAMES], *([f"and {more:,} more"] if more > 0 else [])]


def _to_json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
