"""The list_files tool. Entries before a page are counted from their names alone, which is cheap."""

import itertools
import operator
import os
import re
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any

from globs import Glob, fold
from granted import explained, locate, shown, stays_inside
from toolcell_tool import ToolError

PAGE_ENTRIES = 1000

Found = tuple[os.DirEntry[str], str]
"""An entry, and why its contents could not be searched, if so."""


def list_files(
    path: str = "", recursive: bool = False, pattern: str = "", offset: int = 0
) -> dict[str, Any]:
    glob = Glob.parse(pattern.strip(), recursive=recursive)
    with explained(path):
        folder = locate(path)
        found = _walk(_entries(folder), glob)
        page = list(itertools.islice(found, offset, offset + PAGE_ENTRIES + 1))
        if not page:
            _check_first_folder(folder, path, pattern)
    entries = (_describe(*each) for each in page[:PAGE_ENTRIES])
    result: dict[str, Any] = {"entries": [entry for entry in entries if entry]}
    if len(page) > PAGE_ENTRIES:
        result["next_offset"] = offset + PAGE_ENTRIES
    return result


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=operator.attrgetter("name"))


def _walk(entries: list[os.DirEntry[str]], glob: Glob) -> Iterator[Found]:
    for entry in entries:
        is_link = entry.is_symlink()
        # A link's target is looked at only where the pattern depends on it.
        if not (is_link or entry.is_dir()):
            if glob.selects(entry.name, is_folder=False):
                yield entry, ""
            continue
        inner = glob.inside(entry.name, is_link=is_link)
        if not inner and glob.selects(entry.name, is_folder=False):
            yield entry, ""
            continue
        if not inner and not glob.selects(entry.name, is_folder=True):
            continue
        is_folder = not is_link or (os.path.isdir(entry) and stays_inside(Path(entry)))
        try:
            children = _entries(entry.path) if inner and is_folder else []
        except OSError as error:
            yield entry, f"Its contents are not listed: {error.strerror}."
            continue
        if glob.selects(entry.name, is_folder=is_folder):
            yield entry, ""
        if inner:
            yield from _walk(children, inner)


def _describe(entry: os.DirEntry[str], problem: str) -> dict[str, Any] | None:
    """None for what is neither a file nor a folder, or is a link that leads out."""
    path = shown(entry.path)
    try:
        if entry.is_symlink() and not stays_inside(Path(entry)):
            return None
        status = entry.stat()
    except PermissionError as error:
        return {"path": path, "problem": f"It cannot be examined: {error.strerror}."}
    except OSError:  # a broken link, or removed since
        return None
    if S_ISDIR(status.st_mode):
        return {"path": f"{path}/", "problem": problem} if problem else {"path": f"{path}/"}
    return {"path": path, "size": status.st_size} if S_ISREG(status.st_mode) else None


def _check_first_folder(folder: Path, path: str, pattern: str) -> None:
    """A pattern that repeats `path` finds nothing, which must not pass for "no such files"."""
    first = re.match(r"(?:\./)*([^*?\[{/]+)/", pattern)
    if first and first[1] != "." and fold(first[1]) not in map(fold, os.listdir(folder)):
        raise ToolError(
            f"There is no folder {first[1]!r} in {path!r}. The pattern is matched inside path."
        )
