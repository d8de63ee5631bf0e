"""Turns a request's JSON into a handler's arguments.

All planning is done once, during warm-up. A handler that names only the types that its
fields have anyway, as run_python does, is planned here without importing `typing` or `inspect`.
Any other is planned by `hints`.
"""

from __future__ import annotations

from .interface import JSON, BadValue, Mismatch, at
from .signatures import UNANNOTATED, Parameter, Signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .interface import Fields, Messages, Type

    Reader = Callable[[Any], Any]

PLAIN_TYPES: dict[str, type] = {
    **dict.fromkeys(("string", "enum", "timestamp", "duration"), str),
    **dict.fromkeys(("map", "message"), dict),
    **{cls.__name__: cls for cls in (bool, bytes, int, float, list)},
}
"""What a field of each kind is for a parameter with no annotation."""

_CO_VARKEYWORDS = 0x08


class Arguments:
    """Calls one handler with a request's values. Raises Mismatch if it does not fit the request."""

    def __init__(
        self, name: str, function: Any, request: Fields | None, messages: Messages
    ) -> None:
        """With no `request`, each parameter takes any JSON."""
        self._messages = messages
        self._planner: Any = None
        self._positional: list[Parameter] = []
        signature = _simple_signature(name, function)
        if not signature:
            from . import classes

            signature, self._positional = classes.signature_of_function(name, function)
        if request is None:
            request = dict.fromkeys(signature.parameters, (JSON, "", None))
        # A decorator may supply some parameters, and take fields for itself.
        if not hasattr(function, "__wrapped__"):
            check_names(signature, request)
        self._function = function
        self._read = keywords_reader(signature, request, self._reader, messages)

    def read(self, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments. Raises BadValue."""
        keywords = self._read(values)
        positional = [
            keywords.pop(each.name) if each.name in keywords else each.default and each.default()
            for each in self._positional
        ]
        return positional, keywords

    def _reader(self, wire: Type, hint: Any) -> Reader:
        plain = PLAIN_TYPES.get(wire[0])
        if hint is UNANNOTATED or (plain and hint in (plain, plain.__name__)):
            return plain_reader(wire, self._messages)
        from . import classes, hints

        self._planner = self._planner or hints.Planner(self._messages)
        reader: Reader = self._planner.reader(wire, classes.resolve(hint, self._function))
        return reader


def check_names(signature: Signature, fields: Fields) -> None:
    if problems := [*signature.unmatched_names(fields)]:
        raise Mismatch(" ".join(problems))


def keywords_reader(
    signature: Signature,
    fields: Fields,
    plan: Callable[[Type, Any], Reader],
    messages: Messages,
) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Reads a message as the keyword arguments of a function or a class."""
    readers = {
        name: (name, plain_reader(wire, messages))
        for name, (wire, _, _) in fields.items()
        if name not in signature.parameters
    }
    fills = {}
    for name, parameter in signature.parameters.items():
        if name not in fields:
            continue
        wire, _, zero = fields[name]
        try:
            reader = plan(wire, parameter.hint)
        except Mismatch as mismatch:
            raise Mismatch(f"`{name}` of {signature.owner}: {mismatch}") from None
        if parameter.default and zero is not None:
            try:
                zero = zero if wire[0] in ("list", "map") else reader(zero)
            except BadValue:
                zero = None
            if problem := signature.lost_default(name, fields, parameter.default(), zero):
                raise Mismatch(problem)
        readers[name] = parameter.keyword, reader
        if parameter.fill:
            fills[parameter.keyword] = parameter.fill

    def read(values: dict[str, Any]) -> dict[str, Any]:
        keywords = {}
        for name, value in values.items():
            if name in readers:
                keyword, reader = readers[name]
                keywords[keyword] = at(name, reader, value)
            elif signature.takes_others:
                keywords[name] = value
            else:
                raise BadValue(f"{signature.owner} has no such attribute", name)
        for keyword, fill in fills.items():
            if keyword not in keywords:
                keywords[keyword] = fill()
        return keywords

    return read


def unchanged(value: Any) -> Any:
    return value


def plain_reader(wire: Type, messages: Messages) -> Reader:
    """Gives JSON's own values, except that base64 becomes bytes."""
    if not _holds_bytes(wire, messages, set()):
        return unchanged
    from binascii import a2b_base64

    def read(value: Any, wire: Type = wire) -> Any:
        kind, detail = wire
        if kind == "list":
            return [read(item, detail) for item in value]
        if kind == "map":
            return {key: read(item, detail[1]) for key, item in value.items()}
        if kind == "message":
            return {name: read(item, messages[detail][name][0]) for name, item in value.items()}
        return a2b_base64(value) if kind == "bytes" else value

    return read


def _holds_bytes(wire: Type, messages: Messages, seen: set[str]) -> bool:
    kind, detail = wire
    if kind in ("list", "map"):
        return _holds_bytes(detail if kind == "list" else detail[1], messages, seen)
    if kind == "message" and detail not in seen:
        seen.add(detail)
        return any(_holds_bytes(each[0], messages, seen) for each in messages[detail].values())
    return kind == "bytes"


def _simple_signature(name: str, function: Any) -> Signature | None:
    """Reads a plain function's signature without `inspect`. None for any other function."""
    if type(function) is not type(unchanged) or {"__wrapped__", "__signature__"} & {
        *vars(function)
    }:
        return None
    code = function.__code__
    if code.co_posonlyargcount or function.__defaults__ or function.__kwdefaults__:
        return None
    annotations = function.__annotations__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = [Parameter(each, annotations.get(each, UNANNOTATED)) for each in names]
    return Signature(name, parameters, takes_others=bool(code.co_flags & _CO_VARKEYWORDS))
