"""Stops serving the tools that an imported MCP server no longer defines as they were accepted."""

import logging
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.catalog import Tool

log = logging.getLogger("toolcell_runtime.calls")

_REPORT_START = b'{"changed_tools":'
_MAX_DIFF_CHARACTERS = 4000


class _Report(BaseModel):
    """The line that the client in the sandbox prints first, with a diff for each tool."""

    changed_tools: dict[str, str]


def withdraw_changed_tools(live: LiveSnapshot, called: Tool, stdout: bytes) -> None:
    """They stay withdrawn until the next reload.

    The report comes from a sandbox, so it is believed only about that sandbox's own tools.
    """
    if not (called.contract.options.server and stdout.startswith(_REPORT_START)):
        return
    try:
        diffs = _Report.model_validate_json(stdout.partition(b"\n")[0]).changed_tools
    except ValidationError:
        return
    catalog = live.current.catalog
    problems = {
        name: "Its MCP server no longer defines it as it was accepted. To review the change, run "
        f"`toolcell add mcp {called.contract.options.server}`.\n{diff[:_MAX_DIFF_CHARACTERS]}"
        for name, diff in diffs.items()
        if name in catalog.tools and catalog.tools[name].spec == called.spec
    }
    if problems:
        log.warning("Not served, as their MCP server has changed them: %s", ", ".join(problems))
        tools = {name: tool for name, tool in catalog.tools.items() if name not in problems}
        catalog = replace(catalog, tools=tools, problems={**catalog.problems, **problems})
        live.replace(replace(live.current, catalog=catalog))
