"""A typed final answer, which the model gives as the arguments of a tool.

Forcing that tool is not an option: some models refuse a forced choice.
"""

import re
from typing import Any, Generic

import msgspec
from pydantic import TypeAdapter, ValidationError

from toolcell_orchestrator.messages import Json, T

_FENCE = re.compile(r"\A```\w*\s|\s```\Z")


class _Wrapped(msgspec.Struct):
    value: msgspec.Raw


class AnswerType(Generic[T]):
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
        try:
            return self._adapter.validate_json(_FENCE.sub("", text.strip()))
        except ValidationError as error:
            raise ValueError("; ".join(map(_problem, error.errors()[:20]))) from None


def _problem(problem: Any) -> str:
    return f"{'.'.join(map(str, problem['loc'])) or 'the answer'}: {problem['msg']}"
