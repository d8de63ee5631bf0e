"""Finds the function inside a tool of FastMCP, the MCP SDK, LangChain or openai-agents.

No framework is imported here: each is recognised by the names of its classes.
"""

from __future__ import annotations

import functools
import inspect
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Unsupported(Exception):
    """The function cannot be a tool. The message says why, and what to change."""


@dataclass
class Declared:
    """A function, and what its decorator says about it."""

    function: Callable[..., Any]
    is_decorated: bool = False
    name: str | None = None
    description: str | None = None
    read_only: bool = False
    requires_approval: bool = False
    arguments_model: Any = None
    """A pydantic model that replaces the function's annotations."""
    returns_artifact: bool = False
    """Whether it returns a pair, of which only the first part is for the model."""
    hidden: tuple[str, ...] = ()
    """Parameters that only the framework would give, which keep their defaults."""
    problem: str = ""


def declared(value: Any, namespace: dict[str, Any]) -> Declared | None:
    """None if the value is neither a function nor a framework's tool."""
    if _is_a(type(value), "langchain_core", "BaseTool"):
        return _of_langchain(value)
    if _is_a(type(value), "agents", "FunctionTool"):
        return _of_agents(value)
    if _is_a(type(value), "fastmcp", "FunctionTool"):
        return _of_mcp(value.fn, value)
    if inspect.isclass(value) or (not inspect.isroutine(value) and not _wraps_function(value)):
        return None
    if marks := getattr(value, "__fastmcp__", None):
        return _of_mcp(value, marks) if marks.type == "tool" else None
    for server in namespace.values():
        if any(_is_a(type(server), "mcp", name) for name in ("FastMCP", "MCPServer")):
            for tool in server._tool_manager.list_tools():
                if tool.fn is value:
                    return _of_mcp(value, tool)
    return Declared(_with_inner_signature(value))


def _with_inner_signature(function: Any) -> Any:
    """Adds what functools.wraps would have, to a decorator's `wrapper(*args, **kwargs)`."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return function
    parameters = inspect.signature(function).parameters.values()
    if [each.kind.name for each in parameters] != ["VAR_POSITIONAL", "VAR_KEYWORD"]:
        return function
    held = inspect.getclosurevars(function).nonlocals.values()
    inner = [each for each in held if inspect.isfunction(each) and each is not function]
    if len(inner) != 1:
        return function
    return functools.update_wrapper(function, _with_inner_signature(inner[0]))


def supplier(hint: Any) -> Callable[[], Any] | None:
    """For a parameter that a framework fills in, a way to make what is passed instead."""
    for each in (hint, *typing.get_args(hint)):
        kind = typing.get_origin(each) or each
        if _is_a(kind, "mcp", "Context") or _is_a(kind, "fastmcp", "Context"):
            return _McpContext
        if _is_a(kind, "agents", "RunContextWrapper"):
            return lambda: sys.modules["agents"].RunContextWrapper(context=None)
        if _is_a(kind, "langchain_core", "RunnableConfig"):
            return lambda: {"configurable": {}}
    return None


def is_dependency(default: Any) -> bool:
    """Whether the default is a marker, such as Depends(...), that only its framework resolves."""
    return any(base.__name__ in ("Dependency", "Depends") for base in type(default).__mro__)


def _is_a(kind: Any, package: str, name: str) -> bool:
    return inspect.isclass(kind) and any(
        base.__name__ == name and base.__module__.partition(".")[0] == package
        for base in kind.__mro__
    )


def _wraps_function(value: Any) -> bool:
    return callable(value) and inspect.isfunction(
        inspect.getattr_static(value, "__wrapped__", None)
    )


def _of_mcp(function: Any, tool: Any) -> Declared:
    hints = getattr(tool, "annotations", None) or {}
    hints = hints if isinstance(hints, dict) else hints.model_dump(by_alias=True)
    found = Declared(function, True, tool.name, tool.description, bool(hints.get("readOnlyHint")))
    if getattr(tool, "auth", None) or getattr(tool, "enabled", True) is False:
        found.problem = "it is disabled or has an `auth` check, which only FastMCP applies"
    return found


def _of_langchain(tool: Any) -> Declared:
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    found = Declared(function, True, tool.name, tool.description)
    found.hidden = ("run_manager", "callbacks")
    found.returns_artifact = tool.response_format == "content_and_artifact"
    if hasattr(tool.args_schema, "model_fields"):
        # The second lacks the injected parameters, but also the model's own validators.
        whole, shown = tool.args_schema, tool.tool_call_schema
        is_all_shown = whole.model_fields.keys() == shown.model_fields.keys()
        found.arguments_model = whole if is_all_shown else shown
    return found


def _of_agents(tool: Any) -> Declared:
    function = getattr(tool, "__wrapped__", None) or _enclosed(tool.on_invoke_tool)
    found = Declared(function or tool.on_invoke_tool, True, tool.name, tool.description)
    found.requires_approval = bool(getattr(tool, "needs_approval", False))
    guards = [getattr(tool, f"tool_{side}_guardrails", None) for side in ("input", "output")]
    if not function:
        found.problem = "it was not made by @function_tool from a function"
    elif any(guards) or getattr(tool, "is_enabled", True) is not True:
        found.problem = "it has guardrails or `is_enabled`, which only openai-agents applies"
    return found


def _enclosed(invoker: Any, depth: int = 0) -> Any:
    """Earlier versions of openai-agents keep the function only in a closure."""
    invoker = getattr(invoker, "_invoke_tool_impl", invoker)
    if not inspect.isfunction(invoker) or depth > 3:
        return None
    held = inspect.getclosurevars(invoker).nonlocals
    inner = (_enclosed(each, depth + 1) for each in held.values())
    return held.get("the_func") or next(filter(None, inner), None)


class _McpContext:
    """Stands in for an MCP request's Context. Logs go to stderr, and the rest is refused."""

    async def log(self, *parts: object, **named: object) -> None:
        print(*parts, *named.values(), file=sys.stderr)

    debug = info = warning = error = log

    async def report_progress(self, *parts: object, **named: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Context.{name} needs an MCP session. Import the server with `toolcell add mcp`."
        )
