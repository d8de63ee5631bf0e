"""Converts between plain JSON values and protobuf messages.

json_format would do this with 64-bit integers as strings, Struct integers as floats and zeros
left out, and several times more slowly.
"""

import base64
import math
from typing import Any

from toolcell_runtime.contracts.scalars import (
    SAFE_INTEGER,
    TEXT_MESSAGES,
    read_double,
    set_from_text,
)
from toolcell_runtime.contracts.shapes import (
    ABSENT,
    AnyJson,
    EnumShape,
    ListOf,
    MapOf,
    Record,
    Scalar,
    Shape,
    holds_null,
)
from toolcell_runtime.contracts.validation.violations import invalid


def fill(message: Any, shape: Shape, plain: Any) -> None:
    """Sets a message from decoded values. A faulty one, ABSENT, leaves a zero in its place."""
    message.SetInParent()
    if plain is ABSENT:
        return
    match shape:
        case Record():
            for name, value in plain.items():
                field = shape.fields.get(name)
                if not field:
                    _fill_value(getattr(message, shape.others).fields[name], value)
                elif value is None and field.nullable and not holds_null(field.shape):
                    continue
                elif value is not ABSENT:
                    _fill_field(message, field.proto_name, field.shape, value)
        case Scalar(wrapped=True):
            message.value = _native(shape, plain)
        case Scalar():
            set_from_text(message, plain)
        case AnyJson(json_type=""):
            _fill_value(message, plain)
        case AnyJson():
            _fill_container(message, plain)


def _fill_field(message: Any, name: str, shape: Shape, value: Any) -> None:
    if isinstance(shape, ListOf):
        target = getattr(message, name)
        if _is_message(shape.item):
            for item in value:
                fill(target.add(), shape.item, item)
        else:
            target.extend([_native(shape.item, item) for item in value])
    elif isinstance(shape, MapOf):
        target, is_message = getattr(message, name), _is_message(shape.item)
        for text, item in value.items():
            kind = shape.key.kind
            key = text if kind == "string" else text == "true" if kind == "bool" else int(text)
            if is_message:
                fill(target[key], shape.item, item)
            else:
                target[key] = _native(shape.item, item)
    elif _is_message(shape):
        fill(getattr(message, name), shape, value)
    else:
        setattr(message, name, _native(shape, value))


def _fill_container(message: Any, plain: dict[str, Any] | list[Any]) -> None:
    """Sets a Struct or a ListValue."""
    message.SetInParent()
    if isinstance(plain, dict):
        for key, item in plain.items():
            _fill_value(message.fields[key], item)
    else:
        for item in plain:
            _fill_value(message.values.add(), item)


def _fill_value(message: Any, plain: Any) -> None:
    match plain:
        case str():
            message.string_value = plain
        case bool():
            message.bool_value = plain
        case int() | float():
            message.number_value = _double(plain)
        case dict():
            _fill_container(message.struct_value, plain)
        case list():
            _fill_container(message.list_value, plain)
        case _:
            message.null_value = 0


def _is_message(shape: Shape) -> bool:
    if isinstance(shape, Scalar):
        return shape.wrapped or shape.kind in TEXT_MESSAGES
    return not isinstance(shape, EnumShape)


def _native(shape: Any, plain: Any) -> Any:
    if type(shape) is EnumShape:
        return next(iter(shape.names)) if plain is ABSENT else shape.numbers[plain]
    if plain is ABSENT:
        plain = "" if shape.kind in ("string", "bytes") else 0
    if shape.kind == "double":
        return _double(plain)
    return base64.b64decode(plain) if shape.kind == "bytes" else plain


def _double(number: int | float) -> float:
    """Raises BadValue rather than round an integer, which only a verbatim tool's JSON can need."""
    return read_double(number) if type(number) is int else number


def with_doubles(shape: Shape, plain: Any) -> Any:
    """A verbatim tool's values, with each integer that stands in a double field as a float."""
    match shape, plain:
        case Scalar(kind="double"), int() if abs(plain) <= SAFE_INTEGER:
            return float(plain)
        case ListOf(item=item), list():
            return [with_doubles(item, each) for each in plain]
        case MapOf(item=item), dict():
            return {key: with_doubles(item, each) for key, each in plain.items()}
        case Record(fields=fields), dict():
            known = plain.keys() & fields.keys()
            return plain | {name: with_doubles(fields[name].shape, plain[name]) for name in known}
    return plain


def to_plain(shape: Shape, value: Any) -> Any:
    """A message as JSON values. What JSON cannot hold comes out as something a Decoder refuses."""
    match shape:
        case Record(verbatim=True):
            return _verbatim_record(shape, value)
        case Record():
            return {
                field.name: to_plain(shape.fields[field.name].shape, item)
                for field, item in value.ListFields()
            }
        case Scalar(kind=kind) if kind in TEXT_MESSAGES:
            try:
                return value.ToJsonString()
            except ValueError:
                return "out of range"
        case Scalar():
            value = value.value if shape.wrapped else value
            if shape.kind == "bytes":
                return base64.b64encode(value).decode()
            return None if isinstance(value, bytes) else value
        case EnumShape():
            return shape.names.get(value, value)
        case ListOf():
            return [to_plain(shape.item, item) for item in value]
        case MapOf():
            return {
                key if isinstance(key, str) else str(key).lower(): to_plain(shape.item, value[key])
                for key in value
            }
        case AnyJson(json_type="object"):
            return _struct(value)
        case AnyJson(json_type="array"):
            return [_value(item) for item in value.values]
    return _value(value)


def _verbatim_record(shape: Record, message: Any) -> dict[str, Any]:
    """A message cannot tell empty or null from absent, so a required field is given those."""
    given = {field.name: item for field, item in message.ListFields()}
    plain = {}
    for name, field in shape.fields.items():
        if field.proto_name in given or (field.required and not field.has_presence):
            plain[name] = to_plain(field.shape, getattr(message, field.proto_name))
        elif field.required and field.nullable:
            plain[name] = None
    others = _struct(given[shape.others]) if shape.others in given else {}
    if repeated := others.keys() & shape.fields.keys():
        raise invalid(f"{min(repeated)} has a field of its own, so it cannot be in {shape.others}.")
    return plain | others


def _struct(message: Any) -> dict[str, Any]:
    return {key: _value(message.fields[key]) for key in sorted(message.fields)}


def _value(message: Any) -> Any:
    match message.WhichOneof("kind"):
        case "struct_value":
            return _struct(message.struct_value)
        case "list_value":
            return [_value(item) for item in message.list_value.values]
        case "number_value":
            number = message.number_value
            is_negative_zero = number == 0 and math.copysign(1, number) < 0
            is_integer = number.is_integer() and abs(number) <= SAFE_INTEGER
            return int(number) if is_integer and not is_negative_zero else number
        case "null_value" | None:
            return None
        case kind:
            return getattr(message, kind)
