"""Finds tool folders and reads their contract files, without following a link out of one."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from toolcell_runtime.contracts.protos.standard import standard_file
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB

MAX_CONTRACT_BYTES = 8 * MIB
DESCRIPTOR_SETS = (".binpb", ".protoset")
_CONTRACTS = (".proto", *DESCRIPTOR_SETS)
_TOOL_MARKERS = ("handler.py", "Dockerfile")
_COMMENT_OR_STRING = r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
_PACKAGE = re.compile(rf"{_COMMENT_OR_STRING}|\bpackage\s+(\w[\w.]*)\s*;", re.DOTALL | re.ASCII)
_IMPORT = re.compile(
    rf"""{_COMMENT_OR_STRING}|(\bimport\s*(?:public\s*)?["'])([^"'\n]+)(["'])""", re.DOTALL
)


@dataclass(eq=False)
class Folder:
    """One tool folder's contract files.

    A file at the top of the folder takes its package's path as its import path, so that any
    number of folders can each have a `tool.proto`.
    """

    path: Path
    sources: dict[str, str] = field(default_factory=dict)
    origins: dict[str, Path] = field(default_factory=dict)
    imports: set[str] = field(default_factory=set)
    descriptor_sets: dict[Path, bytes] = field(default_factory=dict)


def tool_folders(named: Path) -> list[Path]:
    """The folder itself if it is a tool's, else the folders in it."""
    if not named.is_dir():
        raise SetupError(f"{named} is not a folder. Create it, or take it out of tool_folders.")
    entries = sorted(path for path in named.iterdir() if not _is_ignored(path.name))
    if any(_is_contract(path.name) or path.name in _TOOL_MARKERS for path in entries):
        return [named]
    return [path for path in entries if path.is_dir()]


def read_folder(path: Path, within: Path) -> Folder:
    folder = Folder(path)
    if path.is_symlink():
        _refuse_link_out(path, within)
    texts: dict[str, str] = {}
    bytes_left = MAX_CONTRACT_BYTES
    for file in _contract_files(path, path):
        with file.open("rb") as stream:
            data = stream.read(min(file.stat().st_size, bytes_left) + 1)
        bytes_left -= len(data)
        if bytes_left < 0:
            raise SetupError(f"{file}: the folder's contracts are over 8 MiB. Split the folder.")
        name = file.relative_to(path).as_posix()
        if name.lower().endswith(DESCRIPTOR_SETS):
            folder.descriptor_sets[file] = data
        elif not standard_file(name):
            texts[name] = _text(file, data)

    moved = {name: _import_path(name, text) for name, text in texts.items()}

    def follow_move(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        folder.imports.add(match[2])
        return match[1] + moved.get(match[2], match[2]) + match[3]

    for name, text in texts.items():
        if (other := folder.origins.setdefault(moved[name], path / name)) != path / name:
            raise SetupError(f"{path / name}: {other} has the same name and package. Rename one.")
        folder.sources[moved[name]] = _IMPORT.sub(follow_move, text)
    return folder


def _contract_files(directory: Path, root: Path) -> Iterator[Path]:
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    if directory != root and _is_generated({entry.name for entry in entries}):
        return
    for entry in entries:
        if _is_ignored(entry.name):
            continue
        if entry.is_symlink():
            _refuse_link_out(Path(entry), root)
        if entry.is_dir(follow_symlinks=False):
            yield from _contract_files(Path(entry), root)
        elif _is_contract(entry.name) and entry.is_file():
            yield Path(entry)


def _refuse_link_out(link: Path, root: Path) -> None:
    if not Path(os.path.realpath(link)).is_relative_to(root.resolve()):
        raise SetupError(f"{link} is a link out of {root}. Put a copy there instead.")


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "node_modules")


def _is_generated(names: set[str]) -> bool:
    """Whether a folder with these entries is a virtual environment or a `toolcell export`."""
    return "pyvenv.cfg" in names or {"descriptors.binpb", "toolcell"} <= names


def _is_contract(name: str) -> bool:
    return name.lower().endswith(_CONTRACTS)


def _text(file: Path, data: bytes) -> str:
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{file}:{line}: the text is not UTF-8. Save it as UTF-8.") from None


def _import_path(name: str, text: str) -> str:
    package = next((match[1] for match in _PACKAGE.finditer(text) if match[1]), "")
    return name if "/" in name else "/".join([*filter(None, package.split(".")), name])
