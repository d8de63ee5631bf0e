"""Loads tool folders. An error affects only its tool or folder. Earlier folders win clashes."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from toolcell.v1 import tool_pb2
from toolcell_runtime.contracts.contract import Contract, Definitions
from toolcell_runtime.contracts.names import tool_name
from toolcell_runtime.contracts.protos.compiler import Files, compile_folders, read_descriptor_sets
from toolcell_runtime.contracts.protos.folders import Folder, read_folder, tool_folders
from toolcell_runtime.contracts.protos.options import may_be_costly
from toolcell_runtime.contracts.protos.standard import with_imports
from toolcell_runtime.contracts.protos.symbols import Symbol, index
from toolcell_runtime.contracts.shape_builder import RuleResults
from toolcell_runtime.contracts.validation.validator import EvaluatorGroup, Validator
from toolcell_runtime.core.errors import SetupError

_BUNDLED = Path(str(resources.files("toolcell_images")))
BUILT_IN = _BUNDLED / "tools"
_RESERVED = re.compile(r"(toolcell|grpc|buf\.validate|google\.(protobuf|type|api|rpc))(\.|$)")
_RESERVED_PATH = re.compile(r"(toolcell|grpc|grpc_health|grpc_reflection)/")
# protovalidate slows with each file that it meets, and a new instance costs 5 ms and 1 MiB.
_FILES_PER_GROUP = 32
_MAX_PLAIN_FIELDS = 100
_TOOL: Any = tool_pb2.tool


@dataclass
class Loaded:
    """The contracts that loaded, and why each other tool or folder did not."""

    contracts: list[Contract] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def catching(self, subject: object) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            self.problems[str(subject)] = str(error)
        except OSError as error:
            self.problems[str(subject)] = f"{subject} cannot be read: {error}"
        # A descriptor set has not been through protoc, and can be wrong in any way at all.
        except Exception as error:
            self.problems[str(subject)] = (
                f"{subject} has a malformed contract ({error!r:.200}). Compile it again."
            )


def is_ours(folder: Path) -> bool:
    """Whether the folder comes with Toolcell, as the built-in tools and the optional ones do."""
    return folder.parts[: len(_BUNDLED.parts)] == _BUNDLED.parts


def load(folders: Sequence[Path], cache: Path) -> Loaded:
    """Each path is a tool folder or a folder of tool folders."""
    return Loader(cache).load(folders)


class Loader:
    """Loads again and again, and builds the contracts only when a contract file has changed."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._files: object = None
        self._built = Loaded()

    def load(self, folders: Sequence[Path]) -> Loaded:
        loaded = Loaded()
        found = _read_folders(folders, loaded)
        files = [(f.path, f.sources, dict(f.origins), f.descriptor_sets) for f in found]
        with self._lock:
            # A problem may have another cause than the files, such as protoc's time limit.
            if files != self._files or self._built.problems:
                self._files, self._built = files, _build(found, self._cache)
            loaded.contracts += self._built.contracts
            loaded.problems |= self._built.problems
        for name in {each.name for each in loaded.contracts} & loaded.problems.keys():
            loaded.problems[f"another {name}"] = loaded.problems.pop(name)
        return loaded


def _build(found: Sequence[Folder], cache: Path) -> Loaded:
    loaded = Loaded()
    compiled = compile_folders(found, cache)
    registry = _Registry()
    served: dict[str, Contract] = {}
    for folder in found:
        with loaded.catching(folder.path):
            files = compiled[folder]
            if isinstance(files, SetupError):
                raise files
            definitions = registry.add(folder, files or read_descriptor_sets(folder))
            for full_name, options in _tools(definitions):
                name = tool_name(full_name.rpartition(".")[2], options)
                place = definitions.symbols[full_name].place
                if name in served:
                    loaded.problems[f"{name} at {place}"] = (
                        f"{place}: there is already a tool named {name}, at {served[name].place}. "
                        "Give this one another `name`."
                    )
                    continue
                with loaded.catching(name):
                    method = registry.pool.FindMethodByName(full_name)
                    served[name] = Contract(method, options, definitions)
    loaded.contracts = list(served.values())
    return loaded


def _read_folders(folders: Sequence[Path], loaded: Loaded) -> list[Folder]:
    found: dict[Path, Folder] = {}
    for named in sorted(folders, key=lambda path: not is_ours(path)):
        with loaded.catching(named):
            for path in tool_folders(named):
                with loaded.catching(path):
                    folder = read_folder(path, within=named)
                    if folder.sources or folder.descriptor_sets:
                        found.setdefault(path.resolve(), folder)
                    elif path == named:
                        raise SetupError(f"{path} has no .proto file. `toolcell new` makes one.")
    return list(found.values())


def _tools(definitions: Definitions) -> list[tuple[str, tool_pb2.ToolOptions]]:
    tools = [
        (name, symbol.proto.options.Extensions[_TOOL])
        for name, symbol in definitions.symbols.items()
        if symbol.kind == "method" and symbol.proto.options.HasExtension(_TOOL)
    ]
    if not tools:
        raise SetupError(
            f"{definitions.folder}: no RPC is a tool. Give one "
            '`option (toolcell.v1.tool) = {handler: "module:function"};`.'
        )
    return tools


class _Registry:
    """Adds folders to one descriptor pool, as gRPC needs, and refuses names that clash."""

    def __init__(self) -> None:
        self.pool = descriptor_pool.DescriptorPool()
        self._group = EvaluatorGroup()
        self._rule_results = RuleResults()
        self._files: dict[str, tuple[FileDescriptorProto, Path | None]] = {}
        self._symbols: dict[str, Symbol] = {}

    def add(self, folder: Folder, own: Files) -> Definitions:
        try:
            files = with_imports(own, own)
        except KeyError as missing:
            raise SetupError(
                f"{folder.path}: the import {missing} is not in this folder. Add a copy of it."
            ) from None
        symbols = index(own.values(), folder.origins)
        new = [file for file in files if file.name not in self._files]
        shared = [file for file in own.values() if file.name in self._files]
        repeats = index(shared, folder.origins)
        is_built_in = is_ours(folder.path)
        for name, symbol in symbols.items():
            if name not in repeats and (problem := self._problem(name, is_built_in)):
                raise SetupError(f"{symbol.place}: {problem}")
        for name in own:
            if _RESERVED_PATH.match(name) and not is_built_in:
                raise SetupError(f"{folder.origins[name]}:1: {name} is a reserved path. Move it.")
        for file in shared:
            earlier, origin = self._files[file.name]
            if _without_comments(earlier) != _without_comments(file):
                raise SetupError(
                    f"{folder.origins[file.name]}:1: {origin} has the same name and package, and "
                    "other contents. Change the `package`, or rename the file."
                )
        for file in new:
            try:
                self.pool.AddSerializedFile(_without_comments(file))
            except TypeError as error:
                origin = folder.origins.get(file.name, folder.path)
                raise SetupError(f"{origin}: {error}. Change the `package`.") from None
            self._files[file.name] = file, folder.origins.get(file.name)
        self._symbols |= {name: each for name, each in symbols.items() if name not in repeats}
        if self._group.files >= _FILES_PER_GROUP:
            self._group = EvaluatorGroup()
        self._group.files += len(own)
        in_subprocess = not is_built_in and any(map(_has_costly_rules, symbols.values()))
        validator = Validator(self._group, in_subprocess=in_subprocess)
        return Definitions(
            folder.path, own, folder.sources, folder.origins, symbols, validator, self._rule_results
        )

    def _problem(self, name: str, is_built_in: bool) -> str:
        if (match := _RESERVED.match(name)) and not is_built_in:
            return f"names in {match[1]} are reserved. Change the `package`."
        if name in self._symbols:
            return f"{name} is also defined at {self._symbols[name].place}. Change the `package`."
        return ""


def _has_costly_rules(symbol: Symbol) -> bool:
    """An extension may be a predefined rule, which is CEL."""
    kind, proto = symbol.kind, symbol.proto
    if kind == "extension" or (kind == "message" and len(proto.field) > _MAX_PLAIN_FIELDS):
        return True
    has_rules = kind in ("message", "field") and proto.HasField("options")
    return has_rules and may_be_costly(proto.options)


def _without_comments(file: FileDescriptorProto) -> bytes:
    if not file.HasField("source_code_info"):
        return file.SerializeToString()
    copy = FileDescriptorProto()
    copy.CopyFrom(file)
    copy.ClearField("source_code_info")
    return copy.SerializeToString(deterministic=True)
