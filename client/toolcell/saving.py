"""Saves files from a sandbox in a folder on this machine. A tool chose their paths."""

import itertools
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import BinaryIO

from typing_extensions import Self

from toolcell.requests import Executable

_MAX_NAME_BYTES = 255


class SaveError(Exception):
    """A file could not be saved. The message names it and the cause."""


class FileSaver:
    """Writes streamed file chunks. It never leaves its folder, follows a link or overwrites a file.

    A file whose name is taken gets a number, as in `report-1.md`. So does a folder whose name is
    taken by a link or a file.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self._subfolders: dict[Path, Path] = {}
        self.saved_paths: dict[str, str | None] = {}
        """Where each file was saved, by its path in the sandbox. None without a folder."""

    def write(self, path: str, data: bytes, executable: bool = False) -> None:
        try:
            if path not in self.saved_paths:
                self.__exit__()
                mode = 0o777 if executable else 0o666
                self._file = self._create(self._folder, path, mode) if self._folder else None
                self.saved_paths[path] = str(self._file.name) if self._file else None
            if self._file:
                self._file.write(data)
                self._file.flush()
        except OSError as error:
            raise SaveError(f"Cannot save {path!r}: {error.strerror}.") from None

    def _create(self, folder: Path, path: str, mode: int) -> BinaryIO:
        *parents, name = parts = path.split("/")
        # On Windows, a backslash or a drive would make one part into a path of its own.
        if any(part in ("", "..") or PurePath(part).name != part for part in parts):
            raise SaveError(f"The tool's file {path!r} would land outside {folder}.")
        folder.mkdir(parents=True, exist_ok=True)
        for part in parents:
            folder = self._subfolder(folder, part)
        names = numbered(name)
        while True:
            try:
                place = folder / next(names)
                return open(place, "xb", opener=lambda file, flags: os.open(file, flags, mode))
            except FileExistsError:
                continue

    def _subfolder(self, parent: Path, name: str) -> Path:
        wanted, names = parent / name, numbered(name)
        while wanted not in self._subfolders:
            place = parent / next(names)
            # Git runs what it finds in a .git folder, so no tool may add to one.
            if place.name.lower() == ".git" and place.exists():
                continue
            if not os.path.lexists(place):
                place.mkdir()
            if stat.S_ISDIR(place.lstat().st_mode):
                self._subfolders[wanted] = place
        return self._subfolders[wanted]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()


def numbered(name: str) -> Iterator[str]:
    """`a.txt`, then `a-1.txt`, `a-2.txt` and so on. A long name is cut to make room."""
    yield name
    stem, suffix = os.path.splitext(name)
    for number in itertools.count(1):
        ending = f"-{number}{suffix}"
        room = _MAX_NAME_BYTES - len(ending.encode())
        yield stem.encode()[:room].decode(errors="ignore") + ending


def save_files(files: Mapping[str, bytes], folder: Path) -> dict[str, Path]:
    """Saves whole files with a FileSaver. Returns where each one is."""
    with FileSaver(folder) as saver:
        for path, data in files.items():
            saver.write(path, data, isinstance(data, Executable))
    return {path: Path(place) for path, place in saver.saved_paths.items() if place}
