"""The read_file and list_files tools. The granted folders are mounted read-only under ROOT."""

import codecs
import contextlib
import fnmatch
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolcell_tool import ToolError

ROOT = Path("/data")
PAGE_ENTRIES = 1000


def read_file(
    path: str, offset: int = 0, max_bytes: int = 65536, binary: bool = False
) -> dict[str, Any]:
    with _explained(path):
        target = _locate(path)
        size = target.stat().st_size
        if not target.is_file():
            raise ToolError(f"{path!r} is not a file. Use list_files for a folder.")
        with target.open("rb") as file:
            file.seek(min(offset, size))
            data = file.read(max_bytes)
    end = offset + len(data)
    result: dict[str, Any] = {"size": size}
    if binary:
        result["data"] = data
    else:
        decoder = codecs.getincrementaldecoder("utf-8" if offset else "utf-8-sig")()
        try:
            result["text"] = decoder.decode(data, final=end >= size)
        except UnicodeDecodeError:
            result["text"] = None
        if result["text"] is None or b"\0" in data:
            raise ToolError(f"{path!r} is not UTF-8 text at this offset. Set binary to read it.")
        end -= len(decoder.getstate()[0])  # a character that the page cut goes to the next
    if end < size:
        result["next_offset"] = end
    return result


def list_files(
    path: str = "", recursive: bool = False, pattern: str = "", offset: int = 0
) -> dict[str, Any]:
    with _explained(path):
        matches = (
            entry
            for entry in _walk(_locate(path), recursive)
            if fnmatch.fnmatchcase(entry.name.lower(), pattern.lower() or "*")
        )
        page = list(itertools.islice(matches, offset, offset + PAGE_ENTRIES + 1))
        result: dict[str, Any] = {"entries": [_describe(entry) for entry in page[:PAGE_ENTRIES]]}
    if len(page) > PAGE_ENTRIES:
        result["next_offset"] = offset + PAGE_ENTRIES
    return result


def _locate(path: str) -> Path:
    folders = sorted(folder.name for folder in ROOT.glob("*"))
    if not folders:
        raise ToolError("No folder is granted to this tool.")
    target = ROOT / path
    if target == ROOT:
        return ROOT
    if not target.is_relative_to(ROOT) or target.relative_to(ROOT).parts[0] not in folders:
        raise ToolError(f"A path must start with a granted folder: {', '.join(folders)}.")
    if not _stays_inside(target):
        raise ToolError(f"{path!r} leads out of its granted folder.")
    return target.resolve()


def _stays_inside(path: Path) -> bool:
    try:
        return path.resolve().is_relative_to(ROOT / path.relative_to(ROOT).parts[0])
    except RuntimeError:  # a loop of links
        return False


def _walk(folder: Path, recursive: bool) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink() and not _stays_inside(entry):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir():
            yield entry
            if recursive and not entry.is_symlink():
                with contextlib.suppress(PermissionError):
                    yield from _walk(entry, recursive)


def _describe(entry: Path) -> dict[str, Any]:
    path = bytes(entry.relative_to(ROOT)).decode(errors="replace")
    return {"path": f"{path}/"} if entry.is_dir() else {"path": path, "size": entry.stat().st_size}


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    if "\0" in path:
        raise ToolError("A path may not hold a NUL character.")
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path!r}: {error.strerror}.") from None
