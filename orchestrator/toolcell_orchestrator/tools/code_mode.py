"""Code mode: the model gets `run_script`, and its other tools as functions for scripts to call.

Agents and the MCP server both offer what this module decides. It changes only what a model is
shown. The runtime checks each call as it does any other.
"""

from collections.abc import Collection, Mapping
from functools import cached_property

import msgspec

from toolcell import Tool
from toolcell.stubs import Function, python_names
from toolcell_orchestrator.core.messages import Json
from toolcell_orchestrator.core.settings import RUN_SCRIPT
from toolcell_orchestrator.tools.search import NOTHING_FOUND, ToolSearch

NOT_SERVED = (
    f"Code mode needs {RUN_SCRIPT}, which is not served to this caller. Name it in full in the "
    "`tools` of the caller's role."
)
CALL_TOOL = "call_tool"
CALL_TOOL_DESCRIPTION = (
    "Call one function directly, outside a script. Use it for a call that needs approval, and for "
    "a server that keeps state between calls, such as a browser."
)
CALL_TOOL_SCHEMA: Json = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The function's name."},
        "arguments": {"type": "object", "description": "Its arguments, by name."},
    },
    "required": ["name", "arguments"],
    "additionalProperties": False,
}
# With longer stubs than this in all, even a few tools are searched for.
_MAX_LISTED_CHARS = 16_000
_PYTHON_TOOLS = ("run_python", "run_python_data")


class _DirectCall(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, msgspec.Raw] = {}


class CodeMode:
    """How a caller's tools, which must include `run_script`, are presented in code mode."""

    def __init__(
        self, tools: Mapping[str, Tool], in_workspace: Collection[str], max_tools: int
    ) -> None:
        """`in_workspace` names the tools that run in the workspace of code and files, if any."""
        self._script_tool, self._max_tools = tools[RUN_SCRIPT], max_tools
        # A script's calls get sandboxes of their own, so tools that work on the workspace's files
        # stay ordinary tools. The script itself does what the Python tools would do there.
        self.ordinary_tools = {RUN_SCRIPT, *in_workspace}.difference(_PYTHON_TOOLS)
        self._functions = {
            function: tools[name]
            for name, function in python_names(tools).items()
            if name != RUN_SCRIPT and name not in in_workspace
        }
        self._search = ToolSearch(self._functions, max_tools)
        # A script in a workspace cannot wait for approval, and no script can keep a server's state.
        self.needs_call_tool = any(
            tool.workspace_key or (tool.may_need_approval and RUN_SCRIPT in in_workspace)
            for tool in self._functions.values()
        )

    @cached_property
    def _all_stubs(self) -> str | None:
        """None if there are too many to list."""
        if len(self._functions) > self._max_tools:
            return None
        stubs = "\n\n".join(self._function(name).stub() for name in self._functions)
        return stubs if len(stubs) <= _MAX_LISTED_CHARS else None

    @property
    def needs_search(self) -> bool:
        return self._all_stubs is None

    def script_description(self, search_tool: str) -> str:
        own = self._script_tool.description
        if self.needs_search:
            return f"{own}\n\nBefore you call a function, get its signature with {search_tool}."
        if not self._functions:
            return own
        return f"{own}\n\nThe module `tools` has these functions:\n\n{self._all_stubs}"

    @property
    def search_description(self) -> str:
        return (
            f"Find functions of the module `tools`, for {RUN_SCRIPT}, and get their signatures. "
            f"{self._search.overview}"
        )

    def search(self, query: str, max_chars: int) -> str:
        """The stubs of the best matches. Those past `max_chars` are only named."""
        found = self._search.find(query)
        parts, left_out = [], []
        room = max_chars - len(", ".join(found)) - 100
        for name in found:
            stub = self._function(name).stub()
            room -= len(stub) + 2
            if room < 0 and name != found[0]:
                left_out.append(name)
            else:
                parts.append(stub)
        if left_out:
            parts.append(f"# Search for these by name to see them: {', '.join(left_out)}")
        return "\n\n".join(parts) or NOTHING_FOUND

    def direct_call(self, arguments: str) -> tuple[str, str]:
        """The tool and JSON arguments that `call_tool` is asked for. Raises ValueError if none."""
        given = msgspec.json.decode(arguments, type=_DirectCall)
        wanted = given.name.removeprefix("tools.")
        # The runtime's messages have the tool's own name, and the stubs have the function's.
        for name, tool in self._functions.items():
            if wanted in (name, tool.name):
                fields = {each.name: each.field for each in self._function(name).parameters}
                values = {fields.get(key, key): value for key, value in given.arguments.items()}
                if len(values) < len(given.arguments):
                    raise ValueError("An argument is given twice, under two spellings.")
                return tool.name, msgspec.json.encode(values).decode()
        raise ValueError(f"No function is named {given.name[:100]!r}.")

    def _function(self, name: str) -> Function:
        tool = self._functions[name]
        return Function.of(name, tool.description, tool.input_schema, tool.output_schema)
