"""Writes protovalidate's validate.proto, as a descriptor and as text, into the given folder.

Its wheel has neither in a public place. `make stubs` reads the locked version's private module, so
that an installed Toolcell does not have to, and works with other versions too.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import Message
from protovalidate._gen.buf.validate import validate_pb

from toolcell_runtime.contracts.protos.options import parse_options

_HEADER = """\
// Printed from protovalidate's descriptor. The original, with its comments, is at
// https://github.com/bufbuild/protovalidate. Copyright Buf Technologies, Inc.; Apache-2.0.
"""
_MAX_FIELD_NUMBER = 2**29 - 1


def main(folder: Path) -> None:
    descriptor = validate_pb.desc().proto.to_binary()
    folder.mkdir(parents=True, exist_ok=True)
    # First, since the options in the text are parsed with it.
    (folder / "validate.binpb").write_bytes(descriptor)
    lines = _print_file(FileDescriptorProto.FromString(descriptor))
    (folder / "validate.proto").write_text(_HEADER + "\n".join(lines) + "\n", "utf-8")


def _print_file(file: FileDescriptorProto) -> Iterator[str]:
    """Covers the part of proto2 that this one file uses. A test compiles it and compares."""
    yield 'syntax = "proto2";'
    yield f"package {file.package};"
    yield from (f'import "{name}";' for name in file.dependency)
    yield from _members(file, file.message_type)


def _members(scope: Any, messages: Iterable[Any]) -> Iterator[str]:
    yield from (f"option {option};" for option in _options(scope.options))
    for field in scope.extension:
        yield from _block(f"extend {field.extendee}", [_field(field)])
    for enum in scope.enum_type:
        values = [f"{value.name} = {value.number};" for value in enum.value]
        yield from _block(f"enum {enum.name}", [*values, *_reserved(enum, 0)])
    for message in messages:
        yield from _block(f"message {message.name}", _message(message))


def _message(message: Any) -> Iterator[str]:
    yield from _members(message, message.nested_type)
    printed = set()
    for field in message.field:
        if not field.HasField("oneof_index"):
            yield _field(field)
        elif field.oneof_index not in printed:
            printed.add(index := field.oneof_index)
            fields = [
                f for f in message.field if f.HasField("oneof_index") and f.oneof_index == index
            ]
            yield from _block(f"oneof {message.oneof_decl[index].name}", map(_field, fields))
    for span in message.extension_range:
        yield f"extensions {span.start} to {min(span.end - 1, _MAX_FIELD_NUMBER)};"
    yield from _reserved(message, 1)


def _reserved(scope: Any, past_the_end: int) -> Iterator[str]:
    yield from (f"reserved {r.start} to {r.end - past_the_end};" for r in scope.reserved_range)
    yield from (f'reserved "{name}";' for name in scope.reserved_name)


def _field(field: FieldDescriptorProto) -> str:
    label = FieldDescriptorProto.Label.Name(field.label).removeprefix("LABEL_").lower() + " "
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    options = ", ".join(_options(field.options))
    return (
        f"{'' if field.HasField('oneof_index') else label}{field.type_name or scalar} "
        f"{field.name} = {field.number}{f' [{options}]' if options else ''};"
    )


def _options(options: Message) -> Iterator[str]:
    for field, value in parse_options(options).ListFields():
        name = f"({field.full_name})" if field.is_extension else field.name
        if isinstance(value, Message):
            yield f"{name} = {{{text_format.MessageToString(value, as_one_line=True)}}}"
        else:
            alone = type(options)(**{name: value})
            yield text_format.MessageToString(alone, as_one_line=True).replace(":", " =", 1)


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
