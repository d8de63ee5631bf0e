"""The error for JSON that breaks a contract, and how paths and values are written in it."""

import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from toolcell.v1 import call_pb2

Path = tuple[str | int, ...]

MAX_VIOLATIONS = 100
_MAX_QUOTED = 80


class Invalid(Exception):
    """Arguments or a result break the contract."""

    def __init__(self, violations: Sequence[call_pb2.Violation]) -> None:
        self.violations = list(violations)
        super().__init__(
            "\n".join(f"{v.path}: {v.message}" if v.path else v.message for v in violations)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Invalid, (self.violations,)


def invalid(message: str) -> Invalid:
    return Invalid([call_pb2.Violation(message=message)])


def format_path(path: Path) -> str:
    text = ""
    for step in path:
        if isinstance(step, int):
            text += f"[{step}]"
        elif len(step) > _MAX_QUOTED:
            text += f"[a key of {len(step)} characters]"
        else:
            text += f".{step}" if step.isidentifier() else f"[{quote(step)}]"
    return text.removeprefix(".")


def quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe(value: Any, *, hidden: bool) -> str:
    """A value is quoted whole or not at all: a secret that was cut short could not be masked."""
    match value:
        case dict():
            return "an object"
        case list():
            return "a list" if hidden else f"a list of {len(value)}"
        case None:
            return "null"
        case str() if hidden:
            return "a string"
        case str():
            return quote(value) if len(value) <= _MAX_QUOTED else f"{len(value)} characters"
        case bool():
            return "a boolean" if hidden else quote(value)
        case int() | float() | Decimal() if not hidden and len(str(value)) <= _MAX_QUOTED:
            return str(value)
    return "a number"
