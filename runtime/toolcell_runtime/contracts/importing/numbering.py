"""Numbers a message's fields, so that clients generated from an earlier import keep working."""

from itertools import count
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto

from toolcell.v1 import tool_pb2
from toolcell_runtime.contracts.importing.messages import ProtoMessage

_JSON: Any = tool_pb2.json
_SENSITIVE: Any = tool_pb2.sensitive
_RESERVED_BY_PROTOBUF = range(19_000, 20_000)
_MAX_RESERVED = 10_000


def number_fields(message: ProtoMessage, earlier: DescriptorProto | None) -> None:
    """A field keeps its number while its type stays, and always keeps a `sensitive` mark.

    Numbers that go out of use are reserved.
    """
    earlier = earlier or DescriptorProto()
    before = {_identity(each): each for each in earlier.field}
    used = {each.number for each in earlier.field}
    for span in earlier.reserved_range:
        used.update(range(span.start, span.end)[:_MAX_RESERVED])
    free = (n for n in count(max(used, default=0) + 1) if n not in _RESERVED_BY_PROTOBUF)
    for field in message.fields:
        old = before.get((field.json_name, field.others))
        if old and _type_of(old, earlier) == (field.label, field.type.rpartition(".")[2]):
            field.number = old.number
        else:
            field.number = next(free)
        field.sensitive |= bool(old and old.options.Extensions[_SENSITIVE])
    message.reserved = sorted(used - {field.number for field in message.fields})


def _identity(field: FieldDescriptorProto) -> tuple[str, bool]:
    as_json = field.options.Extensions[_JSON]
    if as_json.others:
        return "", True
    return as_json.name or field.name, False


def _type_of(field: FieldDescriptorProto, owner: DescriptorProto) -> tuple[str, str]:
    name = field.type_name.rpartition(".")[2]
    for nested in owner.nested_type:
        if nested.options.map_entry and field.type_name.endswith(f".{owner.name}.{nested.name}"):
            return "map", _type_of(nested.field[1], nested)[1]
    label = "repeated" if field.label == field.LABEL_REPEATED else ""
    return label, name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
