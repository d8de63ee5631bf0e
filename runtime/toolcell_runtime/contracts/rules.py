"""protovalidate: its options as plain data, and its verdict on a message."""

import base64
import re
from collections.abc import Container, Iterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from toolcell_runtime.contracts.scalars import shortest_float32
from toolcell_runtime.contracts.standard import VALIDATE, with_imports

Rules = dict[str, Any]

IGNORE_IF_ZERO = 1
IGNORE_ALWAYS = 3

_MAX_EXPRESSION_CHARACTERS = 1000
_MAX_LOOPS = 3
_CEL_TOKEN = re.compile(
    r"""[rR]"[^"]*"|[rR]'[^']*'|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|//[^\n]*|\w+|\S"""
)
_LOOPS = {"all", "exists", "exists_one", "existsOne", "filter", "map"}
_LOOPS |= {"transformList", "transformMap", "transformMapEntry"}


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


def excess_in(expression: str, numbers: Container[str] = ()) -> str:
    """Why an author's CEL could hold up the runtime that evaluates it, or "".

    `numbers` are the fields of `this` whose size is fixed, which a loop may read.
    """
    if len(expression) > _MAX_EXPRESSION_CHARACTERS:
        return f"is over {_MAX_EXPRESSION_CHARACTERS} characters"
    if "'''" in expression or '"""' in expression:
        return "has a triple-quoted string"
    tokens = [token for token in _CEL_TOKEN.findall(expression) if not token.startswith("//")]
    brackets: list[bool] = []
    loops = 0
    for before, token, member in zip(["", *tokens], tokens, [*tokens[2:], "", ""], strict=False):
        if token == "(":
            if before in _LOOPS and any(brackets):
                return "has a loop inside a loop"
            if before in ("replace", "join", "bind"):
                return f"uses {before}(), whose result can grow without bound"
            loops += before in _LOOPS
            brackets.append(before in _LOOPS)
        elif token == ")" and brackets:
            brackets.pop()
        elif token == "this" and any(brackets) and member not in numbers:
            return "reads more of `this` than a number inside a loop"
    return f"has more than {_MAX_LOOPS} loops" if loops > _MAX_LOOPS else ""


class BrokenRule(Exception):
    """A rule cannot be compiled, or failed while it was evaluated."""


class Validator:
    """Compiles each message type's rules once. It knows types by name, so it serves one pool."""

    def __init__(self) -> None:
        import protovalidate

        self._native = protovalidate.Validator()
        self._errors = (protovalidate.CompilationError, protovalidate.EvaluationError)
        self.compilation_error = protovalidate.CompilationError

    def violations(
        self, message: Message, *, first_only: bool = False
    ) -> list[tuple[tuple[str | int, ...], Any]]:
        """Each broken rule, with the path to its value in the message's JSON."""
        try:
            found = self._native.collect_violations(message, fail_fast=first_only)
        except self._errors as error:
            raise BrokenRule(str(error)) from error
        return [(tuple(_path(each.proto)), each.proto) for each in found]


def _path(violation: Any) -> Iterator[str | int]:
    for element in violation.field.elements if violation.field else ():
        yield element.field_name
        if subscript := element.subscript:
            is_text = subscript.field in ("index", "string_key")
            yield subscript.value if is_text else str(subscript.value).lower()
