"""Validates a typed final answer, which the model gives as the arguments of a tool.

That tool is never forced with tool_choice, because some models refuse a forced choice.
"""

import json
import re
from contextlib import suppress
from typing import Any, Generic

import msgspec
from pydantic import TypeAdapter, ValidationError

from toolcell_orchestrator.core.messages import Json, T

_FENCE = re.compile(r"\A```\w*\s|\s```\Z")


class _Wrapped(msgspec.Struct):
    value: msgspec.Raw


class AnswerType(Generic[T]):
    """The type given as `output=`, with the JSON Schema that the model is shown for it."""

    def __init__(self, kind: type[T]) -> None:
        self._adapter = TypeAdapter(kind)
        schema = self._adapter.json_schema()
        # A tool's arguments must be an object, with no union or reference at the root.
        self._wrapped = schema.get("type") != "object"
        self.schema: Json = schema
        if self._wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            self.schema = {
                "type": "object",
                "properties": {"value": schema},
                "required": ["value"],
                **definitions,
            }

    def from_arguments(self, arguments: str) -> T:
        """Raises ValueError with each problem, for the model to fix."""
        if self._wrapped:
            arguments = bytes(msgspec.json.decode(arguments, type=_Wrapped).value).decode()
        return self.from_text(arguments)

    def from_text(self, text: str) -> T:
        text = _FENCE.sub("", text.strip())
        while True:
            try:
                return self._adapter.validate_json(text)
            except ValidationError as error:
                problems = error.errors()
            if not (text := _unquoted(text, problems)):
                raise ValueError("; ".join(map(_problem, problems[:20])))


def _unquoted(text: str, problems: list[Any]) -> str:
    """The JSON with each refused string that holds a list or an object parsed. Empty if none does.

    pydantic already takes numbers and booleans in quotes.
    """
    changed = False
    with suppress(ValueError, RecursionError):
        root = [json.loads(text)]
        for problem in problems:
            if problem["type"].endswith("_type") and problem["type"] != "string_type":
                parent, key = _locate(root, problem["loc"])
                if isinstance(parent[key], str) and parent[key].lstrip().startswith(("[", "{")):
                    parent[key], changed = json.loads(parent[key]), True
    return json.dumps(root[0]) if changed else ""


def _locate(root: list[Any], location: tuple[str | int, ...]) -> tuple[Any, Any]:
    """The container and key of a value in `root[0]`. Skips steps that name a union's member."""
    parent: Any = root
    key: Any = 0
    for step in location:
        value = parent[key]
        keys = range(len(value)) if isinstance(value, list) else value
        if isinstance(value, list | dict) and step in keys:
            parent, key = value, step
    return parent, key


def _problem(problem: Any) -> str:
    return f"{'.'.join(map(str, problem['loc'])) or 'the answer'}: {problem['msg']}"
