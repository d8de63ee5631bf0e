"""Paths in the granted folders, which are mounted read-only under ROOT."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from toolcell_tool import ToolError

ROOT = Path("/data")

_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")


def locate(path: str) -> Path:
    """The real place of a caller's path. Raises ToolError unless it is in a granted folder."""
    folders = sorted(folder.name for folder in ROOT.glob("*"))
    if not folders:
        raise ToolError("No folder is granted to this tool.")
    target = ROOT / path
    if not os.path.lexists(target):  # it may be a name that shown() escaped
        target = ROOT / _ESCAPED_BYTE.sub(lambda byte: os.fsdecode(bytes.fromhex(byte[1])), path)
    if target == ROOT:
        return ROOT
    if not target.is_relative_to(ROOT) or target.relative_to(ROOT).parts[0] not in folders:
        raise ToolError(f"A path must start with a granted folder: {', '.join(folders)}.")
    if not stays_inside(target):
        raise ToolError(f"{path!r} leads out of its granted folder.")
    return target.resolve()


def shown(path: str) -> str:
    """A place under ROOT as a caller writes it. A byte that is not UTF-8 becomes \\xNN."""
    return os.fsencode(path.removeprefix(f"{ROOT}/")).decode(errors="backslashreplace")


def stays_inside(path: Path) -> bool:
    try:
        return path.resolve().is_relative_to(ROOT / path.relative_to(ROOT).parts[0])
    except RuntimeError:  # a loop of links
        return False


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns the system's errors about a path into messages for the model."""
    if "\0" in path:
        raise ToolError("A path may not hold a NUL character.")
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path!r}: {error.strerror}.") from None
