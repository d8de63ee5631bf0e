"""The tools that one script may call, as Python functions: their names, stubs and search."""

import asyncio
import json
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from toolcell.stubs import Function, python_names
from toolcell.v1 import runtime_pb2
from toolcell_runtime.catalog import Tool

if TYPE_CHECKING:
    from toolcell.search import ToolIndex

_MAX_FOUND = 50


class _Described:
    """A tool in the form that the search and the stubs read."""

    def __init__(self, tool: Tool) -> None:
        self.description = tool.contract.description
        self._contract = tool.contract

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        return dict(json.loads(self._contract.input_schema(runtime_pb2.DIALECT_UNSPECIFIED)))

    def function(self, name: str) -> Function:
        output_schema = json.loads(self._contract.output_schema())
        return Function.of(name, self.description, self.input_schema, output_schema)


class Functions:
    """It only describes tools. Whether one may be called is checked on each call."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = {tool.name: _Described(tool) for tool in tools}
        self._function_names = python_names(self._tools)
        self._tool_names = {function: tool for tool, function in self._function_names.items()}
        self._index: ToolIndex | None = None
        self._searching = asyncio.Lock()

    def names(self) -> list[str]:
        return list(self._tool_names)

    def describe(self, name: str) -> object:
        """By the function's name or the tool's. A name that is neither gets no parameters."""
        if (tool := self._tool_names.get(name, name)) in self._tools:
            function = self._tools[tool].function(self._function_names[tool])
        else:
            function = Function.of(name, "", {}, {})
        return {
            "name": function.name,
            "tool": tool,
            "doc": function.docstring(),
            "returns": function.returns,
            "parameters": function.parameters,
        }

    async def search(self, text: str, limit: int) -> dict[str, str]:
        """The stub of each match, by its function's name."""
        async with self._searching:
            return await asyncio.to_thread(self._search, text, min(limit, _MAX_FOUND))

    def _search(self, text: str, limit: int) -> dict[str, str]:
        from toolcell.search import ToolIndex, searchable_text

        if not self._index:
            tools = self._tools.items()
            self._index = ToolIndex(
                {n: searchable_text(t.description, t.input_schema) for n, t in tools}
            )
        found = self._index.search(text, limit)
        functions = [self._tools[name].function(self._function_names[name]) for name in found]
        return {function.name: function.stub() for function in functions}
