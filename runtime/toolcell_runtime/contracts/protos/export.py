"""Gathers the descriptors and .proto text that a stub generator needs."""

from collections.abc import Iterable
from importlib import import_module, resources
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from toolcell.v1 import runtime_pb2
from toolcell_runtime.contracts.protos.compiler import is_import_path
from toolcell_runtime.contracts.protos.standard import (
    GENERATED,
    VALIDATE,
    standard_file,
    with_imports,
)
from toolcell_runtime.core.errors import SetupError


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
            sources[name] = (GENERATED / "validate.proto").read_text("utf-8")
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
