"""search_files: the lines that match a regular expression, in the form that grep prints."""

import os
import re
from collections import deque
from collections.abc import Iterator

import text_files
from globs import Glob
from toolcell_tool import ToolError
from viewing import MAX_PAGE_CHARACTERS, printable, shortened

_SKIPPED = re.compile(r"\.(git|hg|svn|tox|\w+_cache)|node_modules|__pycache__")
_PROBLEMS_SHOWN = 5


def search_files(
    pattern: str,
    path: str | None = None,
    glob: str | None = None,
    ignore_case: bool | None = None,
    context: int | None = None,
) -> dict[str, object]:
    try:
        expression = re.compile(pattern, re.IGNORECASE if ignore_case else 0)
    except (re.error, OverflowError, RecursionError) as error:
        raise ToolError(
            f"The pattern is not a regular expression: {error}. Put \\ before a literal ( [ * or +."
        ) from None
    root, problems = os.path.normpath(path or "."), list[str]()
    with text_files.accessing(root):
        os.stat(root)
    wanted = Glob.parse(glob or "*", recursive=True)
    files = _walk(root, wanted, problems) if os.path.isdir(root) else [root]
    found, notes, room = [], [], MAX_PAGE_CHARACTERS
    for line in (ln for file in files for ln in _search(file, expression, context or 0, problems)):
        if (room := room - len(line)) < 0:
            notes.append("There are more matches. Narrow the pattern, the path or the glob.")
            break
        found.append(line)
    if not found:
        notes.append("No line matches.")
    if problems:
        notes += [f"{len(problems)} could not be searched.", *problems[:_PROBLEMS_SHOWN]]
    return {"matches": "".join(found), "note": printable(" ".join(notes)) or None}


def _walk(root: str, glob: Glob, problems: list[str]) -> Iterator[str]:
    """The regular files that the glob selects. Links are not followed."""
    pending = [(root, glob)]
    while pending:
        folder, glob = pending.pop()
        try:
            with text_files.accessing(folder):
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except ToolError as error:
            problems.append(str(error))
            continue
        folders = []
        for entry in entries:
            if entry.is_file(follow_symlinks=False) and glob.selects(entry.name, is_folder=False):
                yield entry.path.removeprefix("./")
            elif _is_searched(entry) and (inner := glob.inside(entry.name, is_link=False)):
                folders.append((entry.path, inner))
        pending += reversed(folders)


def _is_searched(entry: os.DirEntry[str]) -> bool:
    return (
        entry.is_dir(follow_symlinks=False)
        and not _SKIPPED.fullmatch(entry.name)
        and not os.path.exists(f"{entry.path}/pyvenv.cfg")
    )


def _search(
    path: str, expression: re.Pattern[str], context: int, problems: list[str]
) -> Iterator[str]:
    try:
        with text_files.accessing(path):
            file = text_files.decode(text_files.read_bytes(path), errors="replace")
    except ToolError as error:
        problems.append(str(error))
        return
    unshown, show_until = deque[tuple[int, str, str]](maxlen=context + 1), 0
    for number, line in enumerate(() if text_files.is_binary(file) else file.lines(), 1):
        if is_hit := expression.search(line):
            show_until = number + context
        unshown.append((number, ":" if is_hit else "-", line))
        while unshown and number <= show_until:
            at, mark, text = unshown.popleft()
            yield f"{printable(path)}{mark}{at}{mark}{shortened(text)}\n"
