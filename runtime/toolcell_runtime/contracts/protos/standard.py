"""The .proto files that every contract may import without holding a copy."""

import importlib
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto

VALIDATE = "buf/validate/validate.proto"
# `make stubs` writes validate.proto and its descriptor here.
GENERATED = Path(__file__).with_name("generated")
_HAS_MODULE = re.compile(r"(google/(protobuf|type|api|rpc)|toolcell/v1)/[a-z_]+\.proto")


def standard_file(name: str) -> FileDescriptorProto | None:
    return _read(name) if name == VALIDATE or _HAS_MODULE.fullmatch(name) else None


@cache
def _read(name: str) -> FileDescriptorProto | None:
    if name == VALIDATE:
        return FileDescriptorProto.FromString((GENERATED / "validate.binpb").read_bytes())
    try:
        module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
    except ModuleNotFoundError:
        return None
    return generated_file(module.DESCRIPTOR)


def generated_file(descriptor: FileDescriptor) -> FileDescriptorProto:
    """A generated module's file as protoc gave it, with the JSON names that Python leaves out."""
    file = FileDescriptorProto.FromString(descriptor.serialized_pb)
    pending = [(each, descriptor.message_types_by_name[each.name]) for each in file.message_type]
    for proto, message in pending:
        for field in proto.field:
            field.json_name = message.fields_by_name[field.name].json_name
        pending += [(each, message.nested_types_by_name[each.name]) for each in proto.nested_type]
    return file


def with_imports(
    names: Iterable[str], own: Mapping[str, FileDescriptorProto]
) -> list[FileDescriptorProto]:
    """The named files and all that they import, imports first. KeyError names a missing one."""
    ordered: list[FileDescriptorProto] = []
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name in seen:
            return
        seen.add(name)
        file = standard_file(name) or own[name]
        for dependency in file.dependency:
            visit(dependency)
        ordered.append(file)

    for name in names:
        visit(name)
    return ordered
