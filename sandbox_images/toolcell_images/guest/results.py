"""Turns what a handler returned into the JSON values of its response.

The field's type says what each value becomes. A value that is JSON already is passed on as it is,
for the runtime to validate. Types are looked up in sys.modules, so that nothing is imported.
"""

from __future__ import annotations

import sys
from binascii import b2a_base64

from .interface import JSON, BadValue, at, describe, enum_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .interface import Fields, Messages, Type

_BINARY = (bytes, bytearray, memoryview)
_NEVER_CONVERTED = {
    "string": (str, int, float, bool),
    "json": (str, int, float, bool),
    "enum": (int, float, bool),
    **dict.fromkeys(("bool", "int", "float", "timestamp", "duration"), (str, int, float, bool)),
}
# Its value is passed on, for the runtime to refuse with the nearest name.
_NO_SUCH_FIELD = (JSON, "", None)
# Modules whose values are written as their own text.
_AS_TEXT = ("fractions", "ipaddress", "pathlib", "uuid", "zoneinfo")


class Results:
    """Converts the results of one tool."""

    def __init__(self, response: str | None, messages: Messages) -> None:
        """With no `response`, a result may be any JSON."""
        self._response = ("message", response) if response else JSON
        self._messages = messages

    def write(self, result: Any) -> Any:
        """Raises BadValue."""
        if result is not None:
            return self._value(self._response, result)
        try:
            fields = self._messages.get(self._response[1], {})
            return self._value(self._response, dict.fromkeys(fields))
        except BadValue as error:
            raise BadValue(f"the handler returned nothing. {error}") from None

    def _value(self, wire: Type, value: Any) -> Any:
        kind = wire[0]
        if value is None or type(value) in _NEVER_CONVERTED.get(kind, ()):
            return value
        if getattr(value, "__pydantic_root_model__", False):
            return self._value(wire, value.root)
        if hasattr(value, "tolist") and not isinstance(value, _BINARY):  # NumPy's, and pandas'.
            return self._value(wire, value.tolist())
        if kind == "message":
            return self._message(wire, value)
        if kind == "enum":
            return _enum(wire, value)
        if kind != "list" and _is_a(value, "enum", "Enum"):
            is_named = kind == "string" and not isinstance(value.value, str)
            return value.name if is_named else self._value(wire, value.value)
        # In free JSON a NamedTuple is a list, as `json` and pydantic write it.
        may_be_object = kind == "map" or (
            kind == "json" and (wire[1] == "object" or not isinstance(value, tuple))
        )
        if may_be_object and (entries := _attributes(value, None)) is not None:
            return self._map(wire[1][1] if kind == "map" else JSON, entries)
        if kind in ("list", "json") and _is_collection(value):
            item = wire[1] if kind == "list" else JSON
            return [at(n, self._value, item, each) for n, each in enumerate(_in_order(value))]
        return _scalar(wire, value)

    def _message(self, wire: Type, value: Any) -> Any:
        fields = self._messages[wire[1]]
        entries = _google_type(wire[1], value) or _attributes(value, fields)
        if len(fields) == 1:
            ((name, field),) = fields.items()
            is_items = field[0][0] == "list" and isinstance(value, tuple)
            if (
                entries is None
                or (is_items and name not in entries)
                or _is_the_field_itself(entries, name, field)
            ):
                if _element(field[0]) == wire and not _is_collection(value):
                    raise _bad_value(wire, value)  # It would be wrapped for ever.
                return {name: at(name, self._value, field[0], value)}
        if entries is None:
            raise _bad_value(wire, value)
        if not entries.keys() <= fields.keys():
            fields = {field[1]: field for field in fields.values()} | fields
        return {
            _key(name): at(name, self._field, fields.get(name, _NO_SUCH_FIELD), item)
            for name, item in entries.items()
        }

    def _field(self, field: tuple[Type, str, Any], value: Any) -> Any:
        wire, _, zero = field
        if value is None and zero is not None and wire[0] in ("int", "float", "bool", "enum"):
            raise BadValue(f"None would be read as {zero}. Mark the field `optional`")
        return self._value(wire, value)

    def _map(self, item: Type, entries: Any) -> dict[str, Any]:
        written = {_key(key): at(key, self._value, item, each) for key, each in entries.items()}
        if len(written) < len(entries):
            raise BadValue("two keys are the same once they are text")
        return written


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_mapping(value: Any) -> bool:
    return hasattr(value, "keys") and hasattr(value, "items")


def _is_collection(value: Any) -> bool:
    is_single = isinstance(value, (str, *_BINARY)) or type(value).__module__ in _AS_TEXT
    is_record = _is_mapping(value) or hasattr(value, "model_dump")
    return hasattr(value, "__iter__") and not (is_single or is_record)


def _in_order(values: Any) -> Any:
    """A set's order changes from one process to the next, and a result's should not."""
    if not isinstance(values, (set, frozenset)):
        return values
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=repr)


def _element(wire: Type) -> Type:
    kind, detail = wire
    return detail if kind == "list" else detail[1] if kind == "map" else wire


def _is_the_field_itself(entries: Any, name: str, field: tuple[Type, str, Any]) -> bool:
    """Whether an object is the value of a message's only field, and not that message."""
    (kind, detail), json_name, _ = field
    if kind not in ("map", "message", "json") or detail == "array" or not entries:
        return False
    key = name if name in entries else json_name
    if key not in entries:
        return True
    # {"counts": 3} for the map `counts` can only be the map. {"counts": {...}} is the message.
    inner = entries[key]
    needs_object = kind == "map" or detail == "object"
    return needs_object and inner is not None and _attributes(inner, None) is None


def _attributes(value: Any, fields: Fields | None) -> Any:
    """The value as a mapping, if it has named parts. `fields` are its message's."""
    if type(value) is dict:
        return value
    cls = type(value)
    if hasattr(cls, "model_dump"):
        return _dump(value, fields)
    if hasattr(cls, "__dataclass_fields__"):
        names = [field.name for field in sys.modules["dataclasses"].fields(value)]
    elif hasattr(cls, "__attrs_attrs__"):
        names = [field.name for field in value.__attrs_attrs__]
    elif hasattr(cls, "__struct_fields__"):
        names = value.__struct_fields__
    elif isinstance(value, tuple) and hasattr(cls, "_fields"):
        names = value._fields  # type: ignore[attr-defined]
    elif cls is type(sys.implementation):  # SimpleNamespace
        return vars(value)
    elif hasattr(cls, "keys") and hasattr(cls, "__getitem__"):  # A mapping, or a database's row.
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    else:
        return None
    return {name: getattr(value, name) for name in names}


def _dump(model: Any, fields: Fields | None) -> Any:
    """A pydantic model, after its own serializers, exclusions and computed fields."""
    cls = type(model)
    if fields is None:
        return model.model_dump()
    decorators = cls.__pydantic_decorators__
    if decorators.model_serializers:
        dumped = model.model_dump()
        return dumped if isinstance(dumped, dict) else None
    declared = cls.model_fields | cls.model_computed_fields
    aliases = {n: getattr(f, "serialization_alias", f.alias) for n, f in declared.items()}
    keys = {n: alias for n, alias in aliases.items() if n not in fields and alias in fields}
    serialized = {n for each in decorators.field_serializers.values() for n in each.info.fields}
    # A nested message is left as it is, so that it is matched to its own fields in turn.
    nested = {
        name
        for name, field in cls.model_fields.items()
        if _element(fields.get(keys.get(name, name), (JSON,))[0])[0] == "message"
        and not (field.exclude or field.metadata or serialized & {name, "*"})
    }
    dumped = model.model_dump(exclude=nested, by_alias=False)
    dumped |= {name: getattr(model, name) for name in nested}
    return {keys.get(name, name): item for name, item in dumped.items()}


def _google_type(name: str, value: Any) -> dict[str, Any] | None:
    if name == "google.type.Date" and _is_a(value, "datetime", "date"):
        if _is_a(value, "datetime", "datetime"):
            raise BadValue("a datetime would lose its time in a Date. Return its .date()")
        return {"year": value.year, "month": value.month, "day": value.day}
    if name == "google.type.TimeOfDay" and _is_a(value, "datetime", "time") and not value.tzinfo:
        clock = {"hours": value.hour, "minutes": value.minute, "seconds": value.second}
        return clock | {"nanos": value.microsecond * 1000}
    return None


def _enum(wire: Type, value: Any) -> str:
    if _is_a(value, "enum", "Enum"):
        # Never by number: two enums that were written apart need not count alike.
        if name := enum_name(wire, value.name, value.value):
            return name
        raise BadValue(f"this {type(value).__name__} is none of {', '.join([*wire[1][0]][:30])}")
    if isinstance(value, str):
        return value if value in wire[1][0] else enum_name(wire, value) or value
    raise _bad_value(wire, value)


def _key(key: Any) -> str:
    if _is_a(key, "enum", "Enum"):
        key = key.value
    if isinstance(key, bool):
        return "true" if key else "false"
    if isinstance(key, (int, float)):
        return str(key)
    text: str = _scalar(JSON, key.item() if hasattr(key, "tolist") else key)
    return str(text)


def _scalar(wire: Type, value: Any) -> Any:
    kind = wire[0]
    if isinstance(value, _BINARY):
        if kind in ("bytes", "json"):
            return b2a_base64(value, newline=False).decode()
        if kind == "string":
            try:
                return bytes(value).decode()
            except UnicodeDecodeError:
                raise BadValue("these bytes are not UTF-8 text. Make the field `bytes`") from None
    elif isinstance(value, (str, int, float)):
        if kind != "bytes":
            return value
    elif kind in ("int", "float"):
        if _is_a(value, "decimal", "Decimal") or _is_a(value, "fractions", "Fraction"):
            return _number(kind, value)
    elif _is_a(value, "datetime", "timedelta"):
        if kind in ("duration", "string", "json"):
            microseconds = value // type(value)(microseconds=1)
            whole, fraction = divmod(abs(microseconds), 10**6)
            digits = f"{whole}.{fraction:06}".rstrip("0").rstrip(".")
            return f"{'-' * (microseconds < 0)}{digits}s"
    elif hasattr(value, "isoformat"):
        if kind in ("timestamp", "string", "json"):
            return value.isoformat()
    elif kind in ("string", "json"):
        if _is_a(value, "decimal", "Decimal"):
            return format(value, "f")
        if type(value).__module__.partition(".")[0] in _AS_TEXT:
            return str(value)
        if type(value).__module__.startswith("pydantic") and hasattr(value, "unicode_string"):
            return str(value)  # A URL.
    raise _bad_value(wire, value)


def _number(kind: str, value: Any) -> int | float:
    try:
        number = int(value) if kind == "int" else float(value)
    except (ValueError, OverflowError):
        raise BadValue("the number is not finite") from None
    if kind == "int" and number != value:
        raise BadValue("the number has a fraction, and the field is an integer")
    if value and not number:
        raise BadValue("the number is too small for floating point")
    return number


def _bad_value(wire: Type, value: Any) -> BadValue:
    return BadValue(
        f"a value of type {type(value).__name__} cannot be returned as {describe(wire)}"
    )
