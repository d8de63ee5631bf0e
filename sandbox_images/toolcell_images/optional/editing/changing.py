"""edit_file and write_file."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import text_files
from text_files import TextFile
from toolcell_tool import ToolError
from viewing import numbered

_LINE_BREAK = re.compile(r"\r?\n")
_NO_SPACES = dict.fromkeys(code for code in range(ord("\u3000") + 1) if chr(code).isspace())
_LINES_AROUND = 3
_MAX_LINES_SHOWN = 40


def edit_file(
    path: str,
    old_string: str,
    new_string: str,
    replace_all: bool | None = None,
    encoding: str | None = None,
) -> dict[str, object]:
    if old_string == new_string:
        raise ToolError("old_string and new_string are the same, so nothing would change.")
    with text_files.accessing(path), _locked(path):
        data = text_files.read_bytes(path)
        file = text_files.decode(data, encoding)
        if file.encode() != data:
            raise ValueError(f"saving it as {file.encoding} would change other parts of it")
        expression = _expression(old_string, file)
        if not (first := expression.search(file.text)):
            raise ToolError(f"old_string is not in {path}. {_why_not(old_string, file)}")
        if not replace_all and (second := expression.search(file.text, first.start() + 1)):
            raise ToolError(
                f"old_string occurs more than once in {path}, first on lines "
                f"{_line_at(first.start(), file)} and {_line_at(second.start(), file)}. Include "
                "more of the text around it, or set replace_all."
            )
        pieces, next_line, new_text = _LINE_BREAK.split(new_string), 0, new_string

        def replacement(match: re.Match[str]) -> str:
            nonlocal next_line, new_text
            if pieces[1:] and match.start() >= next_line:  # Once for a line, which may be long.
                next_line = file.text.find("\n", match.start()) + 1 or len(file.text)
                new_text = file.line_ending(match.start()).join(pieces)
            return new_text

        text, count = expression.subn(replacement, file.text)
        edited = file._replace(text=text)
        text_files.write(path, edited)
    start = max(_line_at(first.start(), file) - _LINES_AROUND, 1)
    shown = numbered(edited.lines(), start, min(len(pieces) + 2 * _LINES_AROUND, _MAX_LINES_SHOWN))
    return {"replacements": count, "content": "".join(shown)}


def write_file(path: str, content: str, encoding: str | None = None) -> dict[str, object]:
    with text_files.accessing(path):
        if path.endswith("/"):
            raise ValueError("give a file's name, not a folder's")
        os.makedirs(os.path.dirname(os.path.realpath(path)), exist_ok=True)
        with _locked(path):
            created = not os.path.exists(path)
            old = text_files.decode(b"" if created else text_files.read_bytes(path), encoding)
            if old.mark:
                content = content.removeprefix("\ufeff")
            if (ending := old.line_ending()) != "\n":
                content = ending.join(_LINE_BREAK.split(content))
            text_files.write(path, old._replace(text=content))
    return {"created": created}


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Models send several edits at once, and each must read what the one before it wrote."""
    folder = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _expression(text: str, file: TextFile) -> re.Pattern[str]:
    """Matches exactly this text, except that a line break matches the file's own kind."""
    line_break = r"\r" if file.line_ending() == "\r" else r"(?:\r\n|(?<!\r)\n)"
    return re.compile(line_break.join(map(re.escape, _LINE_BREAK.split(text))))


def _line_at(position: int, file: TextFile) -> int:
    return file.text.count(file.line_ending()[-1], 0, position) + 1


def _why_not(old_string: str, file: TextFile) -> str:
    if re.match(r" *\d+\t", old_string):
        return "Leave out the line numbers that view_file adds."
    if old_string.strip() and old_string.translate(_NO_SPACES) in file.text.translate(_NO_SPACES):
        return "The file has it with other spaces, tabs or line breaks. View it and copy them."
    return "View the file, which may have changed, and copy the text exactly."
