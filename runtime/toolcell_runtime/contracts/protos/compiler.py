"""Turns folders of .proto text into descriptors.

protoc runs in a process of its own, since its input is not trusted. Starting it costs as much as
compiling a hundred tools, so all folders share one run, which is split only around a failure.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError

from toolcell.v1 import tool_pb2
from toolcell_runtime.contracts.protos.folders import Folder
from toolcell_runtime.contracts.protos.standard import standard_file, with_imports
from toolcell_runtime.core.errors import SetupError

Files = dict[str, FileDescriptorProto]

_PROTOC_SECONDS = 30
_CACHE_SECONDS = 30 * 86_400
_PROTOC_ERROR = re.compile(r"^(?:src/)?(.+?):(\d+):(\d+): (?!warning)(.*)$", re.MULTILINE)
_REMEDIES = {
    "(toolcell.v1.": 'Add `import "toolcell/v1/tool.proto";`, and check the spelling.',
    "(buf.validate.": 'Add `import "buf/validate/validate.proto";`, and check the spelling.',
    "was not found": "Put a copy of the file in the tool's folder.",
    "is not defined": "Define it, or import the file that does.",
    'Expected "required"': 'Begin the file with `syntax = "proto3";`.',
}


def compile_folders(folders: Sequence[Folder], cache: Path) -> dict[Folder, Files | SetupError]:
    toolchain = version("grpcio-tools").encode() + tool_pb2.DESCRIPTOR.serialized_pb
    cache = cache / "descriptors"
    cache.mkdir(parents=True, exist_ok=True)
    results: dict[Folder, Files | SetupError] = {}
    entries: dict[Folder, Path] = {}
    for folder in folders:
        key = hashlib.sha256(toolchain + ascii(folder.sources).encode()).hexdigest()
        cached = _read_cached(cache / key) if folder.sources else {}
        if cached.keys() == folder.sources.keys():
            results[folder] = cached
        else:
            entries[folder] = cache / key
    if entries:
        _evict_old(cache)
    for folder, result in _compile(list(entries)):
        results[folder] = result
        if not isinstance(result, SetupError):
            entries[folder].write_bytes(FileDescriptorSet(file=result.values()).SerializeToString())
    return results


def read_descriptor_sets(folder: Folder) -> Files:
    files: Files = {}
    for path, data in folder.descriptor_sets.items():
        try:
            found = FileDescriptorSet.FromString(data).file
        except DecodeError:
            raise SetupError(
                f"{path} is not a FileDescriptorSet. Make one with `buf build -o {path.name}`."
            ) from None
        for file in found:
            if not is_import_path(file.name):
                raise SetupError(f"{path}: {file.name!r} is not a relative path. Rebuild the set.")
            if not standard_file(file.name):
                files[file.name] = file
                folder.origins[file.name] = path / file.name
    return files


def is_import_path(name: object) -> bool:
    """Whether the name is safe to write under a folder, and to hand to protoc."""
    return isinstance(name, str) and all(
        re.fullmatch(r"\w[\w .+()-]*", part) for part in name.split("/")
    )


def _read_cached(entry: Path) -> Files:
    # An entry that was cut short fails to parse or lacks a file, and is compiled again.
    try:
        return {file.name: file for file in FileDescriptorSet.FromString(entry.read_bytes()).file}
    except (OSError, DecodeError):
        return {}


def _evict_old(cache: Path) -> None:
    for entry in cache.iterdir():
        with suppress(FileNotFoundError):
            if entry.stat().st_mtime < time.time() - _CACHE_SECONDS:
                entry.unlink()


def _compile(folders: list[Folder]) -> Iterator[tuple[Folder, Files | SetupError]]:
    batches = [folders] if folders else []
    while batches:
        batch = batches.pop()
        result = _run_protoc(batch)
        if not isinstance(result, str):
            for folder in batch:
                yield folder, {name: result[name] for name in folder.sources}
        elif len(batch) == 1:
            yield batch[0], SetupError(_explain(batch[0], result))
        else:
            blamed = {match[1] for match in _PROTOC_ERROR.finditer(result)}
            suspects = (i for i, folder in enumerate(batch) if blamed & folder.sources.keys())
            at = next(suspects, len(batch) // 2)
            batches += filter(None, [batch[at + 1 :], batch[at : at + 1], batch[:at]])


def _run_protoc(batch: list[Folder]) -> Files | str:
    """The batch's descriptors, or protoc's errors."""
    sources: dict[str, str] = {}
    for folder in batch:
        for name, text in folder.sources.items():
            if not is_import_path(name):
                return f"{name}:1:1: The file's name may hold only letters, digits and _ . + -"
            if sources.setdefault(name, text) != text:
                return f"{name}:1:1: Two folders have this file."
    imports = {name for folder in batch for name in folder.imports if standard_file(name)}
    with tempfile.TemporaryDirectory(prefix="toolcell-protoc-") as temporary:
        stage = Path(temporary)
        standard = FileDescriptorSet(file=with_imports(sorted(imports), {}))
        (stage / "standard").write_bytes(standard.SerializeToString())
        flags = ["-Isrc", "--descriptor_set_in=standard", "--include_source_info", "-oout"]
        try:
            for name, text in sources.items():
                (stage / "src" / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / "src" / name).write_text(text, encoding="utf-8")
            (stage / "arguments").write_text("\n".join([*flags, *sources]), encoding="utf-8")
            run = subprocess.run(
                [sys.executable, "-P", "-m", "grpc_tools.protoc", "@arguments"],
                cwd=stage,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PROTOC_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        if run.returncode:
            return run.stderr.decode(errors="replace") or f"protoc exited with {run.returncode}"
        compiled = FileDescriptorSet.FromString((stage / "out").read_bytes())
    return {file.name: file for file in compiled.file}


def _explain(folder: Folder, errors: str) -> str:
    lines = []
    for name, line, column, message in _PROTOC_ERROR.findall(errors)[:10]:
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in message)
        remedy = next(remedies, "Correct the text at or just before this place.")
        lines.append(f"{folder.origins.get(name, name)}:{line}:{column}: {message} {remedy}")
    return "\n".join(lines) or f"{folder.path}: cannot be compiled: {errors.strip()[:2000]}"
