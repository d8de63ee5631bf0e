"""The JSON form of the API's messages, derived from their descriptors.

Each message gets a msgspec type, which decodes it, encodes it and gives its JSON Schema. The form
differs from protobuf's own JSON where that is awkward to use:

- A string field `NAME_json` is the JSON value itself, called `NAME`.
- `stdout` and `stderr` are text. If one is not UTF-8, `NAME_base64` has the exact bytes too.
- Integers are numbers, and enums are spelt as in the Python client.
- Every field of a response is present, and is null if it is optional and unset.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal

import msgspec
from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message

from toolcell import Dialect, Outcome

TEXT_FIELDS = ("stdout", "stderr")

_JSON_SUFFIX = "_json"
_SCALARS: dict[int, Any] = {
    Field.CPPTYPE_BOOL: bool,
    Field.CPPTYPE_STRING: str,
    Field.CPPTYPE_FLOAT: float,
    Field.CPPTYPE_DOUBLE: float,
    Field.CPPTYPE_INT32: Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)],
    Field.CPPTYPE_UINT32: Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)],
    Field.CPPTYPE_INT64: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)],
    Field.CPPTYPE_UINT64: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)],
}


def json_name(field: Field) -> str:
    name: str = field.name
    return name.removesuffix(_JSON_SUFFIX)


def request_name(message: Descriptor) -> str:
    """Tells a message that is sent apart from the same one in a response."""
    name: str = message.name
    return name if name.endswith("Request") else f"{name}Input"


@cache
def request_type(message: Descriptor, without: tuple[str, ...] = ()) -> type[msgspec.Struct]:
    """Any field may be left out or null, and an unknown one is an error."""
    fields = [
        (json_name(field), msgspec.Raw, None)
        if _holds_json(field)
        else (field.name, field_type(field, request_type) | None, None)
        for field in message.fields
        if field.name not in without
    ]
    return msgspec.defstruct(request_name(message), fields, forbid_unknown_fields=True)


@cache
def response_type(message: Descriptor) -> type[msgspec.Struct]:
    fields: list[Any] = []
    for field in message.fields:
        if field.name in TEXT_FIELDS:
            fields += [(field.name, str), (f"{field.name}_base64", bytes, b"")]
        else:
            kind = field_type(field, response_type)
            optional = field.has_presence and not _holds_json(field)
            fields.append((json_name(field), kind | None if optional else kind))
    return msgspec.defstruct(message.name, fields, kw_only=True, omit_defaults=True)


def field_type(field: Field, type_of: Callable[[Descriptor], Any]) -> Any:
    kind: Any
    if _holds_json(field):
        return msgspec.Raw
    if _is_map(field):
        return dict[str, field_type(_map_value(field), type_of)]  # type: ignore[misc]
    if field.message_type:
        kind = type_of(field.message_type)
    elif field.enum_type:
        kind = Literal[tuple(_enum_names(field.enum_type).values())]
    else:
        kind = bytes if field.type == Field.TYPE_BYTES else _SCALARS[field.cpp_type]
    return list[kind] if field.is_repeated else kind


def to_fields(message: Descriptor, value: msgspec.Struct) -> dict[str, Any]:
    """The arguments for the message's constructor, from a value of its `request_type`."""
    fields: dict[str, Any] = {}
    for field in message.fields:
        if (given := getattr(value, json_name(field), None)) is None:
            continue
        if _holds_json(field):
            text = str(given, "utf-8")
            fields[field.name] = "" if text == "null" else text
        elif _is_map(field):
            inner = _map_value(field)
            fields[field.name] = {key: to_proto(inner, each) for key, each in given.items()}
        elif field.is_repeated:
            fields[field.name] = [to_proto(field, each) for each in given]
        else:
            fields[field.name] = to_proto(field, given)
    return fields


def to_proto(field: Field, value: Any) -> Any:
    if field.message_type:
        return to_fields(field.message_type, value)
    if field.enum_type:
        return next(key for key, name in _enum_names(field.enum_type).items() if name == value)
    return value


def to_json(message: Message) -> msgspec.Struct:
    """The message as a value of its `response_type`."""
    kind, fields = _plan(message.DESCRIPTOR)
    values: dict[str, Any] = {}
    for name, has_presence, convert in fields:
        value = getattr(message, name)
        if name in TEXT_FIELDS:
            values |= text_fields(name, value)
        elif name.endswith(_JSON_SUFFIX):
            values[name.removesuffix(_JSON_SUFFIX)] = msgspec.Raw(value or b"null")
        elif has_presence and not message.HasField(name):
            values[name] = None
        else:
            values[name] = convert(value) if convert else value
    return kind(**values)


def text_fields(name: str, data: bytes) -> dict[str, str | bytes]:
    try:
        return {name: data.decode()}
    except UnicodeDecodeError:
        return {name: data.decode(errors="replace"), f"{name}_base64": data}


_Convert = Callable[[Any], Any] | None


@cache
def _plan(message: Descriptor) -> tuple[type[msgspec.Struct], list[tuple[str, bool, _Convert]]]:
    """Worked out once for each message, since reading descriptors is slow."""
    fields = [(field.name, field.has_presence, _converter(field)) for field in message.fields]
    return response_type(message), fields


def _converter(field: Field) -> _Convert:
    if _is_map(field):
        inner = _converter(_map_value(field))
        return (lambda pairs: {key: inner(pairs[key]) for key in pairs}) if inner else dict
    one: _Convert = to_json if field.message_type else None
    if field.enum_type:
        one = _enum_names(field.enum_type).get
    if field.is_repeated:
        return (lambda values: list(map(one, values))) if one else list
    return one


@cache
def _enum_names(enum: EnumDescriptor) -> dict[int, str]:
    if enum.name == "Dialect":
        return {dialect.to_proto(): dialect.value for dialect in Dialect}
    if enum.name == "Outcome":
        return {value.number: Outcome.from_proto(value.number).value for value in enum.values}
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix) for value in enum.values}


def _holds_json(field: Field) -> bool:
    return bool(field.name.endswith(_JSON_SUFFIX))


def _map_value(field: Field) -> Field:
    assert field.message_type
    return field.message_type.fields_by_name["value"]


def _is_map(field: Field) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)
