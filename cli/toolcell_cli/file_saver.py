"""Saves the files that a tool returns, for `toolcell call --save`."""

import os
from pathlib import Path
from typing import BinaryIO, Self

import click


class FileSaver:
    """Writes streamed file chunks. It never writes outside its folder or overwrites a file."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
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
        except OSError as error:
            raise click.ClickException(f"Cannot save {path!r}: {error.strerror}.") from None

    @staticmethod
    def _create(folder: Path, path: str, mode: int) -> BinaryIO:
        wanted = folder / path
        if not wanted.parent.resolve().is_relative_to(folder.resolve()):
            raise click.ClickException(f"The tool's file {path!r} would land outside {folder}.")
        wanted.parent.mkdir(parents=True, exist_ok=True)
        candidate, copies = wanted, 0
        while True:
            try:
                return open(candidate, "xb", opener=lambda name, flags: os.open(name, flags, mode))
            except FileExistsError:
                copies += 1
                candidate = wanted.with_name(f"{wanted.stem}-{copies}{wanted.suffix}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
