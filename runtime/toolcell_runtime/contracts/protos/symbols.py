"""Indexes each symbol's comment and line, which a descriptor pool does not keep."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.descriptor_pb2 import FileDescriptorProto, SourceCodeInfo

# For each kind of descriptor: the lists of its members, their field numbers, and their kinds.
_MEMBERS = {
    "file": [
        ("message_type", 4, "message"),
        ("enum_type", 5, "enum"),
        ("service", 6, "service"),
        ("extension", 7, "extension"),
    ],
    "message": [
        ("field", 2, "field"),
        ("nested_type", 3, "message"),
        ("enum_type", 4, "enum"),
        ("extension", 6, "extension"),
        ("oneof_decl", 8, "oneof"),
    ],
    "enum": [("value", 2, "value")],
    "service": [("method", 2, "method")],
}
_DIRECTIVE = re.compile(r"^[ \t]*buf:lint:.*$", re.MULTILINE)
_WRAPPED = re.compile(r"(?<=\S)\n(?![\s*-]|\d+[.)] )")


class Symbol(NamedTuple):
    kind: str
    proto: Any
    file: Path
    location: SourceCodeInfo.Location | None

    @property
    def place(self) -> str:
        if self.location and self.location.span:
            return f"{self.file}:{self.location.span[0] + 1}"
        return str(self.file)

    @property
    def comment(self) -> str:
        text = self.location and (self.location.leading_comments or self.location.trailing_comments)
        return _unwrapped(text) if text and isinstance(text, str) else ""


@lru_cache(1024)  # A comment is read twice for each tool that uses its message.
def _unwrapped(text: str) -> str:
    if text.startswith(" ") and text.count("\n") == 1 and "buf:lint:" not in text:
        return text.strip()
    # `/** ... */` and `///` leave their extra marks behind.
    text = re.sub(r"\A\*(?=\s)|^/(?=\s)", "", _DIRECTIVE.sub("", text), flags=re.MULTILINE)
    lines = (line.rstrip() for line in textwrap.dedent(text).strip().split("\n"))
    return _WRAPPED.sub(" ", "\n".join(lines))


def index(files: Iterable[FileDescriptorProto], origins: Mapping[str, Path]) -> dict[str, Symbol]:
    """By full name. An enum's values are listed under the enum."""
    symbols: dict[str, Symbol] = {}

    def visit(proto: Any, kind: str, scope: str, path: tuple[int, ...]) -> None:
        for attribute, number, member_kind in _MEMBERS.get(kind, ()):
            for position, member in enumerate(getattr(proto, attribute)):
                name = f"{scope}.{member.name}" if scope else member.name
                here = (*path, number, position)
                symbols[name] = Symbol(member_kind, member, origin, locations.get(here))
                visit(member, member_kind, name, here)

    for file in files:
        origin = origins[file.name]
        locations = {tuple(each.path[:]): each for each in file.source_code_info.location}
        visit(file, "file", file.package, ())
    return symbols
