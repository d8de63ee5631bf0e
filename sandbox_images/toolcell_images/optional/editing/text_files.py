"""Reads and writes a text file so that its byte order mark, encoding and line endings are kept."""

import codecs
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from toolcell_tool import ToolError

MAX_BYTES = 32 * 2**20
_BLOCK_CHARACTERS = 65536
# The tools' own code, the processes' memory, and the folders granted to the workspace's code tool.
# Reaching these would get round that tool's rules and approval.
_CLOSED = ("/tmp/.toolcell/", "/proc/", "/data/")

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    "\ufeff".encode(name): name
    for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
}


class TextFile(NamedTuple):
    """A file's text, with its line endings as they are, and how the text is stored."""

    text: str
    encoding: str = "utf-8"
    mark: bytes = b""

    def lines(self) -> Iterator[str]:
        """Numbered as grep and compilers do: a form feed or a stray CR starts no new line."""
        start, last = 0, self.line_ending()[-1]
        while start < len(self.text):  # A list of all the lines might not fit in memory.
            end = self.text.find(last, start + _BLOCK_CHARACTERS) + 1 or len(self.text)
            yield from self.text[start:end].replace("\r\n", "\n").removesuffix(last).split(last)
            start = end

    def line_ending(self, position: int = 0) -> str:
        """That of the line at this position, since some files mix them."""
        end = self.text.find("\n", position)
        if end < 0 and (end := self.text.rfind("\n")) < 0:
            return "\r" if "\r" in self.text else "\n"
        return "\r\n" if self.text.endswith("\r", 0, end) else "\n"

    def encode(self) -> bytes:
        return self.mark + self.text.encode(self.encoding)


@contextmanager
def accessing(path: str) -> Iterator[None]:
    """Refuses a path that these tools may not reach, and explains the errors of its block."""
    try:
        if f"{os.path.realpath(path)}/".startswith(_CLOSED):
            raise ValueError("only the shell or Python can reach it")
        yield
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ToolError(
            f"{path} is not {error.encoding} text, at byte {error.start}. Give its `encoding`, "
            'such as "cp1252" or "shift_jis".'
        ) from None
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise ToolError(f"The encoding of {path} has no {character!r}. Nothing changed.") from None
    except (LookupError, ValueError) as error:
        raise ToolError(f"{path}: {error}.") from None


def read_bytes(path: str) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise ValueError("it is not a regular file")
    if status.st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB. Use the shell for it")
    with open(path, "rb") as file:
        return file.read(MAX_BYTES)


def decode(data: bytes, encoding: str | None = None, errors: str = "strict") -> TextFile:
    """A byte order mark overrides `encoding`."""
    mark = next(filter(data.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark) or codecs.lookup(encoding or "utf-8").name
    return TextFile(data[len(mark) :].decode(encoding, errors), encoding, mark)


def is_binary(file: TextFile) -> bool:
    return "\0" in file.text


def write(path: str, file: TextFile) -> None:
    """Replaces the file in one step, so that a full disk cannot leave half of it."""
    data, target = file.encode(), os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".edit-{os.getpid()}")
    if (exists := os.path.exists(target)) and not os.access(target, os.W_OK):
        raise ValueError("it is read-only")
    try:
        with open(draft, "wb") as stream:
            stream.write(data)
        if exists:
            os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
        os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
