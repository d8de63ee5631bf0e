"""The .proto files that every contract may import without holding a copy."""

import importlib
import re
from collections.abc import Iterable, Mapping
from functools import cache

from google.protobuf.descriptor_pb2 import FileDescriptorProto

VALIDATE = "buf/validate/validate.proto"
_GENERATED = re.compile(r"(google/(protobuf|type|api|rpc)|toolcell/v1)/[a-z_]+\.proto")


def standard_file(name: str) -> FileDescriptorProto | None:
    return _read(name) if name == VALIDATE or _GENERATED.fullmatch(name) else None


@cache
def _read(name: str) -> FileDescriptorProto | None:
    if name == VALIDATE:
        # The wheel has no validate.proto and no public way to its descriptor, hence the pin.
        from protovalidate._gen.buf.validate import validate_pb

        return FileDescriptorProto.FromString(validate_pb.desc().proto.to_binary())
    try:
        module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
    except ModuleNotFoundError:
        return None
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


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
