"""Gives an MCP client code mode: its list of tools, and the tools that only this server has."""

from collections.abc import Sequence

import mcp_types as types

from toolcell import ConfigError, Tool
from toolcell_orchestrator.core.settings import MAX_RESULT_CHARS, MAX_TOOLS, RUN_SCRIPT
from toolcell_orchestrator.servers.mcp.conversion import to_mcp_tool
from toolcell_orchestrator.tools import code_mode, search
from toolcell_orchestrator.tools.code_mode import CodeMode

OWN_TOOLS = (search.NAME, code_mode.CALL_TOOL)


class McpCodeMode:
    """Code mode over one caller's tools. `code_tool` is that of its workspace, if it has one."""

    def __init__(self, tools: Sequence[Tool], code_tool: Tool | None) -> None:
        self.tools = {tool.name: tool for tool in tools}
        if RUN_SCRIPT not in self.tools:
            raise ConfigError(code_mode.NOT_SERVED)
        in_workspace = code_tool.workspace_tools if code_tool else ()
        self._mode = CodeMode(self.tools, in_workspace, MAX_TOOLS)
        self.direct_call = self._mode.direct_call

    def listing(self) -> list[types.Tool]:
        mode = self._mode
        listed = {n: to_mcp_tool(t) for n, t in self.tools.items() if n in mode.ordinary_tools}
        script = listed[RUN_SCRIPT]
        script.description = mode.script_description(search.NAME)
        # Hosts decide from these hints whether to ask their user, and a script can call any tool.
        script.annotations = types.ToolAnnotations(
            read_only_hint=False,
            open_world_hint=any(tool.open_world for tool in self.tools.values()),
        )
        if mode.needs_search:
            listed[search.NAME] = types.Tool(
                name=search.NAME,
                description=mode.search_description,
                input_schema=search.SCHEMA,
                annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
            )
        if mode.needs_call_tool:
            listed[code_mode.CALL_TOOL] = types.Tool(
                name=code_mode.CALL_TOOL,
                description=code_mode.CALL_TOOL_DESCRIPTION,
                input_schema=code_mode.CALL_TOOL_SCHEMA,
                annotations=script.annotations,
            )
        return list(listed.values())

    def search(self, arguments: str) -> types.CallToolResult:
        """Raises ValueError for bad arguments."""
        text = self._mode.search(search.query_of(arguments), MAX_RESULT_CHARS)
        return types.CallToolResult(content=[types.TextContent(text=text)])
