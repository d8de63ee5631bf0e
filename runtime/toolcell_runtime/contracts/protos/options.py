"""Reads the options in descriptors, such as protovalidate's rules, as plain data."""

import base64
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from toolcell_runtime.contracts.protos.standard import VALIDATE, with_imports
from toolcell_runtime.contracts.scalars import shortest_float32

Rules = dict[str, Any]

IGNORE_IF_ZERO = 1
IGNORE_ALWAYS = 3

_PROGRAMS = {"cel", "cel_expression", "pattern"}
_MAX_PLAIN_OPTION_BYTES = 1024


def read_options(options: Message) -> dict[str, Any]:
    """A descriptor's options as plain data, with extensions by full name."""
    return _as_data(parse_options(options))


def parse_options(options: Message) -> Message:
    """The options with protovalidate's and Toolcell's known, whatever this process imported."""
    return _options_class(options.DESCRIPTOR.full_name).FromString(options.SerializeToString())


@cache
def _options_class(name: str) -> type[Message]:
    pool = descriptor_pool.DescriptorPool()
    for file in with_imports([VALIDATE, "toolcell/v1/tool.proto"], {}):
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _as_data(message: Message) -> dict[str, Any]:
    return {
        field.full_name if field.is_extension else field.name: (
            [_value(field, each) for each in value] if field.is_repeated else _value(field, value)
        )
        for field, value in message.ListFields()
    }


def _value(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_FLOAT:
        return shortest_float32(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if not isinstance(value, Message):
        return value
    return value.ToJsonString() if hasattr(value, "ToJsonString") else _as_data(value)


def custom_rules(rules: Rules) -> Iterator[Rules]:
    """The CEL rules at this level, each with an expression and perhaps an id and a message."""
    yield from rules.get("cel", ())
    yield from ({"expression": text} for text in rules.get("cel_expression", ()))


def may_be_costly(options: Message) -> bool:
    """Whether these rules can cost much more than reading the value, as a long `in` list does."""
    data = options.SerializeToString()
    return len(data) > _MAX_PLAIN_OPTION_BYTES or _holds_program(options.DESCRIPTOR.full_name, data)


@lru_cache(1024)
def _holds_program(options_name: str, data: bytes) -> bool:
    pending = [_as_data(_options_class(options_name).FromString(data))]
    for rules in pending:
        pending += (each for each in rules.values() if isinstance(each, dict))
    return any(rules.keys() & _PROGRAMS for rules in pending)
