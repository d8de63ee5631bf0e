"""view_file: a page of a file's numbered lines."""

import os
from collections.abc import Iterable
from itertools import islice

import text_files
from toolcell_tool import ToolError

DEFAULT_LINES = 2000
MAX_LINE_CHARACTERS = 2000
MAX_PAGE_CHARACTERS = 50_000


def view_file(
    path: str, offset: int | None = None, limit: int | None = None, encoding: str | None = None
) -> dict[str, object]:
    with text_files.accessing(path):
        lines = _entries(path).copy if os.path.isdir(path) else _text(path, encoding).lines
    first, total = offset or 1, sum(1 for _ in lines())
    if first > max(total, 1):
        raise ToolError(f"{path} has only {total} lines.")
    page = numbered(lines(), first, limit or DEFAULT_LINES)
    following = first + len(page)
    return {
        "content": "".join(page),
        "total_lines": total,
        "next_offset": following if following <= total else None,
    }


def numbered(lines: Iterable[str], first: int, count: int) -> list[str]:
    """As many of `count` lines, from line number `first` on, as fit in a page."""
    page, room = [], MAX_PAGE_CHARACTERS
    for number, line in enumerate(islice(lines, first - 1, first - 1 + count), first):
        text = f"{number:6}\t{shortened(line)}\n"
        if (room := room - len(text)) < 0:
            break
        page.append(text)
    return page


def shortened(line: str) -> str:
    extra = len(line) - MAX_LINE_CHARACTERS
    return f"{line[:MAX_LINE_CHARACTERS]}[{extra} more characters]" if extra > 0 else line


def printable(path: str) -> str:
    """A file's name need not be UTF-8, but a result must be."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _text(path: str, encoding: str | None) -> text_files.TextFile:
    data = text_files.read_bytes(path)
    if text_files.is_binary(text_files.decode(data, encoding, "replace")):
        raise ToolError(f'{path} is a binary file, or needs an `encoding` such as "utf-16-le".')
    return text_files.decode(data, encoding)


def _entries(folder: str) -> list[str]:
    return sorted(printable(entry.name) + "/" * entry.is_dir() for entry in os.scandir(folder))
