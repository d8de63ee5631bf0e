"""Finds, before any call, a return annotation whose values the response could never hold.

Only certain mismatches are refused here. `results` checks each value that is actually returned.
"""

from __future__ import annotations

import enum
import typing
from collections import abc
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, get_args, get_origin

from . import classes
from .hints import alternatives, unwrap
from .interface import Mismatch, describe, enum_name

if typing.TYPE_CHECKING:
    from .interface import Messages, Type

# The kinds of field that each class can fill, besides free JSON.
_KINDS = {
    str: ("string", "enum", "timestamp", "duration", "int"),
    bool: ("bool",),
    int: ("int", "float"),
    float: ("int", "float"),
    bytes: ("bytes", "string"),
    Decimal: ("int", "float", "string"),
    datetime: ("timestamp", "string"),
    date: ("string",),
    time: ("string",),
    timedelta: ("duration", "string"),
}


def check(name: str, hint: Any, function: Any, response: str, messages: Messages) -> None:
    try:
        hint = classes.resolve(hint, function)
    except Mismatch:  # No conversion depends on it.
        return
    if problem := _Check(messages).problem(("message", response), hint):
        raise Mismatch(f"What {name} returns does not fit its response: {problem}")


class _Check:
    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._seen: set[tuple[str, int]] = set()

    def problem(self, wire: Type, hint: Any) -> str:
        hint = unwrap(hint)
        kind, detail = wire
        cls, items = get_origin(hint) or hint, get_args(hint)
        if cls is typing.Annotated:
            return self.problem(wire, items[0]) if all(type(i) is str for i in items[1:]) else ""
        if len(members := alternatives(hint)) != 1 or members[0] is not hint:
            problems = [self.problem(wire, member) for member in members]
            return problems[0] if problems and all(problems) else ""
        if kind == "json" or not isinstance(cls, type):
            return ""
        if kind == "message":
            return self._message(detail, hint)
        if kind == "enum" and issubclass(cls, enum.Enum):
            missing = [each.name for each in cls if not enum_name(wire, each.name, each.value)]
            return f"the enum has no value for {cls.__name__}.{missing[0]}." if missing else ""
        if kind == "list" and items and issubclass(cls, abc.Iterable):
            return self.problem(detail, items[0])
        if kind == "map" and len(items) == 2 and issubclass(cls, abc.Mapping):
            return self.problem(detail[1], items[1])
        if kind not in _KINDS.get(cls, (kind,)):
            return f"{cls.__name__} cannot be returned as {describe(wire)}."
        return ""

    def _message(self, name: str, hint: Any) -> str:
        if name.startswith("google.type.") or (name, id(hint)) in self._seen:
            return ""
        self._seen.add((name, id(hint)))
        fields = self._messages[name]
        attributes = _attributes(hint, fields)
        known = {field[1]: field for field in fields.values()} | fields
        if len(fields) == 1 and not known.keys() & (attributes or ()):
            ((wire, _, _),) = fields.values()
            if attributes is None or wire[0] in ("message", "map", "json", "list"):
                is_mapping = isinstance(get_origin(hint), type) and len(get_args(hint)) == 2
                return "" if is_mapping else self.problem(wire, hint)
        if attributes is None:
            is_single = hint in _KINDS or get_origin(hint) in (list, set, tuple)
            return f"{name} does not have exactly one field. Return a dict." if is_single else ""
        for attribute, inner in attributes.items():
            if attribute not in known:
                return f"{name} has no field for {hint.__name__}.{attribute}. Add the field."
            if problem := self.problem(known[attribute][0], inner):
                return f"{hint.__name__}.{attribute}: {problem}"
        return ""


def _attributes(cls: Any, fields: typing.Container[str]) -> dict[str, Any] | None:
    """The attributes that every value of the class brings, as far as that is certain."""
    if isinstance(cls, type) and classes.is_model(cls):
        model: Any = cls
        decorators = model.__pydantic_decorators__
        if decorators.model_serializers or model.__pydantic_root_model__:
            return None
        return {
            field.serialization_alias if field.serialization_alias in fields else name: (
                object if decorators.field_serializers or field.metadata else field.annotation
            )
            for name, field in model.model_fields.items()
            if not field.exclude
        }
    try:
        signature = classes.signature_of_class(cls, fields)
    except Mismatch:
        return None
    if not signature:
        return None
    return {
        each.name: each.hint
        for each in signature.parameters.values()
        if (each.is_required or not classes.is_typed_dict(cls))
        and type(each.hint).__name__ != "InitVar"
    }
