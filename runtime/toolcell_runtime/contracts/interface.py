"""Describes a contract to its sandbox, in the form of `toolcell_images.guest.interface`."""

from typing import Any

from toolcell_runtime.contracts.shapes import (
    ABSENT,
    AnyJson,
    EnumShape,
    Field,
    JsonText,
    ListOf,
    MapOf,
    Record,
    Scalar,
    Shape,
    records_in,
)

_KINDS = {"double": "float", "field_mask": "string"}


def interface_of(request: Record, response: Record) -> dict[str, Any]:
    if request.verbatim:
        return {"verbatim": True}
    records = (*records_in(request), *records_in(response))
    messages = {record.name: fields_of(record) for record in records}
    return {"request": request.name, "response": response.name, "messages": messages}


def fields_of(record: Record) -> dict[str, Any]:
    return {
        name: (_type(field.shape), field.json_name, _zero(field))
        for name, field in record.fields.items()
    }


def _zero(field: Field) -> Any:
    is_filled_in = not (field.has_presence or field.required or field.when_omitted is ABSENT)
    return field.when_omitted if is_filled_in else None


def _type(shape: Shape) -> tuple[str, Any]:
    match shape:
        case Scalar(kind=kind):
            return "int" if kind.endswith(("32", "64")) else _KINDS.get(kind, kind), None
        case EnumShape():
            return "enum", (shape.numbers, shape.unspecified)
        case AnyJson():
            return "json", shape.json_type
        case ListOf():
            return "list", _type(shape.item)
        case MapOf():
            return "map", (_type(shape.key), _type(shape.item))
        case Record():
            return "message", shape.name
        case JsonText():
            return _type(shape.item)
