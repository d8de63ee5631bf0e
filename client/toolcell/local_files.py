"""Finds the local files and folders that a user wants copied into a workspace."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import Self

LocalPath = str | os.PathLike[str]
GivenFiles = LocalPath | Iterable[LocalPath] | Mapping[str, bytes | os.PathLike[str]]
"""Files and folders, which keep their names. Or a mapping from a name to bytes or to a Path."""


@dataclass
class LocalFiles:
    """What to put in a workspace, by its path there. A link in a folder is never followed."""

    files: dict[str, bytes | Path] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """The names that were given, without the contents of folders. A folder's ends in "/"."""

    @classmethod
    def find(cls, given: GivenFiles, to: str = "") -> Self:
        """Raises OSError for what cannot be read, and ValueError for a bad or repeated name."""
        found = cls()
        for name, source in _by_name(given).items():
            if any(part in ("", ".", "..") for part in name.split("/")):
                raise ValueError(f"{name!r} is not a relative path with no '.' or '..' in it.")
            path = posixpath.join(to, name)
            if isinstance(source, Path) and source.is_dir():
                found._add_folder(_checked(path), source)
                path += "/"
            else:
                found._add_file(_checked(path), source)
            found.names.append(path)
        return found

    def _add_file(self, path: str, source: bytes | Path) -> None:
        if isinstance(source, Path) and source.exists() and not source.is_file():
            source = source.read_bytes()  # A pipe has no size, and can be read only once.
        elif isinstance(source, Path):
            source.open("rb").close()
        self.files[path] = source

    def _add_folder(self, top: str, source: Path) -> None:
        pending = [(top, source)]
        while pending:
            name, folder = pending.pop()
            if not (entries := sorted(folder.iterdir())):
                self.empty_folders.append(name)
            for entry in entries:
                path = _checked(f"{name}/{entry.name}")
                if entry.is_symlink():
                    self.links[path] = os.readlink(entry)
                elif entry.is_dir():
                    pending.append((path, entry))
                elif entry.is_file():
                    self._add_file(path, entry)


def _by_name(given: GivenFiles) -> dict[str, bytes | Path]:
    named: dict[str, bytes | Path] = {}
    if isinstance(given, Mapping):
        for name, source in given.items():
            if not isinstance(source, bytes | os.PathLike):
                raise TypeError(f"Give {name!r} as bytes, or as a Path to read it from.")
            named[name] = source if isinstance(source, bytes) else Path(source)
        return named
    for path in map(Path, [given] if isinstance(given, str | os.PathLike) else given):
        name = os.path.basename(os.path.abspath(path))
        if named.setdefault(name, path) != path:
            raise ValueError(f"Two of the files have the same name, {name!r}.")
    return named


def _checked(path: str) -> str:
    if any(char < " " or "\ud800" <= char <= "\udfff" for char in path):
        raise ValueError(f"The name {path!r} has a control character, or is not UTF-8.")
    return path
