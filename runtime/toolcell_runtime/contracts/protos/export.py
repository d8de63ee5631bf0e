"""Gathers the descriptors and .proto text that a stub generator needs."""

from collections.abc import Iterable, Iterator
from importlib import import_module, resources
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from google.protobuf.message import Message

from toolcell.v1 import runtime_pb2
from toolcell_runtime.contracts.protos.compiler import is_import_path
from toolcell_runtime.contracts.protos.options import parse_options
from toolcell_runtime.contracts.protos.standard import VALIDATE, standard_file, with_imports
from toolcell_runtime.core.errors import SetupError

_VALIDATE_HEADER = """\
// Printed from protovalidate's descriptor. The original, with its comments, is at
// https://github.com/bufbuild/protovalidate. Copyright Buf Technologies, Inc.; Apache-2.0.
"""
_MAX_FIELD_NUMBER = 2**29 - 1


def gather(contracts: Iterable[runtime_pb2.ExportContractResponse]) -> dict[str, bytes]:
    """Files by relative path: Toolcell's API, the contracts and their imports."""
    api = resources.files("toolcell") / "proto" / "toolcell" / "v1"
    sources = {f"toolcell/v1/{each.name}": each.read_text("utf-8") for each in api.iterdir()}
    files = {file.name: file for file in with_imports(sorted(sources), {})}
    for contract in contracts:
        sources |= contract.sources
        files |= {f.name: f for f in FileDescriptorSet.FromString(contract.descriptor_set).file}
    for name in files.keys() - sources.keys():
        if name == VALIDATE:
            sources[name] = _VALIDATE_HEADER + "\n".join(_print_validate()) + "\n"
        # protoc and buf come with google/protobuf.
        elif standard_file(name) and not name.startswith("google/protobuf/"):
            module = import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            source = Path(str(module.__file__)).with_name(Path(name).name)
            sources[name] = source.read_text("utf-8")
    for name in sources:
        if not is_import_path(name) or not name.lower().endswith(".proto"):
            raise SetupError(f"The runtime sent a file named {name!r}, which is not safe to write.")
    descriptors = FileDescriptorSet(file=files.values()).SerializeToString(deterministic=True)
    return {"descriptors.binpb": descriptors} | {n: text.encode() for n, text in sources.items()}


def _print_validate() -> Iterator[str]:
    """Covers the part of proto2 that this one file uses. A test compiles it and compares."""
    file = standard_file(VALIDATE)
    assert file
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
