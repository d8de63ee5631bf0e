"""Notices changed files by looking at them, which works on every file system and mount."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

Snapshot = dict[str, tuple[int, int, int, int] | None]

_SKIPPED = ("__pycache__", "node_modules")


def snapshot(paths: Iterable[Path]) -> Snapshot:
    """Enough about each file, and each file under each folder, to tell that it has changed."""
    return {file: _stamp(file) for path in paths for file in _files(path)}


def _files(path: Path) -> Iterator[str]:
    if not path.is_dir():
        yield str(path)
        return
    top = str(path)
    # A tool's folder may itself be a link. Deeper links are not followed, so there is no cycle.
    linked = [entry.path for entry in os.scandir(top) if entry.is_symlink() and entry.is_dir()]
    for root in (top, *linked):
        for folder, folders, files in os.walk(root):
            folders[:] = [name for name in folders if name[0] != "." and name not in _SKIPPED]
            yield from (f"{folder}/{name}" for name in files)


def _stamp(file: str) -> tuple[int, int, int, int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
