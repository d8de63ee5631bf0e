"""The lines of exports, archives and checkpoint files: see docs/reference/ledger-format.md."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB

FORMAT = 2
UNSIGNED_FORMAT = 1
ARCHIVE_FORMAT = 3
"""That of an archive, and of an export of a store that has one."""
MAX_LINE_BYTES = 512 * MIB

Hex = Annotated[str, msgspec.Meta(pattern=r"\A(?:[0-9a-f]{2}){1,64}\Z")]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]


class _Line(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, omit_defaults=True):
    pass


class Summary(_Line, tag="archive"):
    """An archive's last line, which signs the others. The store and the next archive repeat it."""

    store: Hex
    number: Count
    before: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,19}\Z")]
    """Nanoseconds since the Unix epoch. Many JSON readers would round such a number."""
    entries: Count
    digest: Hex
    remains: Hex
    time: Count
    key: Hex
    signature: Hex

    @property
    def message(self) -> bytes:
        fields = (self.store, self.number, self.before, self.entries, self.digest, self.remains)
        return "".join(
            f"{field}\n" for field in ("toolcell-archive-1", *fields, self.time)
        ).encode()


class Header(_Line, tag="ledger"):
    format: int
    store: Hex
    filter: dict[str, Any]
    archive: int = 0
    """Its number, if this file is an archive."""
    has_secret: bool = False
    follows: Summary | None = None


class Cut(_Line, tag="cut"):
    """The last entry of a chain that earlier archives took."""

    chain: Hex
    sequence: Count
    hash: Hex


class Checkpoint(_Line, tag="checkpoint"):
    store: Hex
    chain: Hex
    sequence: Count
    hash: Hex
    time: Count
    signer: Hex
    key: Hex
    signature: Hex

    @property
    def message(self) -> bytes:
        fields = (self.store, self.chain, self.sequence, self.hash, self.time, self.signer)
        return "".join(f"{field}\n" for field in ("toolcell-checkpoint-1", *fields)).encode()


class Body(msgspec.Struct, forbid_unknown_fields=True):
    data: bytes
    """The salt, then the body."""
    view: dict[str, Any]


class FullEntry(_Line, tag="entry"):
    chain: Hex
    sequence: Count
    hash: Hex
    data: bytes
    view: dict[str, Any]
    body: Body | None = None
    redacted_body: dict[str, Any] | None = None
    keys: list[bytes] = []
    """Those of the entry's sealed parts, which the view shows opened. An erased one is empty."""
    sealed_body: bytes = b""
    """In an archive, in place of `body`."""
    sealed_for: str = ""
    """The pseudonym of the person whose key it needs, if any."""


class FileData(_Line, tag="file"):
    """The next bytes of a file in the body of the entry before it."""

    path: str
    data: bytes


class SealedFileData(_Line, tag="sealed_file"):
    """The next bytes of the files in the sealed body of the entry before it."""

    data: bytes


class WithheldEntry(_Line, tag="withheld"):
    chain: Hex
    sequence: Count
    hash: Hex
    digest: Hex


class End(_Line, tag="end"):
    """Signs all the lines before it. In format 1 it has no fields."""

    time: Count | None = None
    key: Hex | None = None
    signature: Hex | None = None

    def message(self, digest: bytes) -> bytes:
        return f"toolcell-export-2\n{digest.hex()}\n{self.time}\n".encode()


Line = (
    Header
    | Cut
    | Checkpoint
    | FullEntry
    | FileData
    | SealedFileData
    | WithheldEntry
    | End
    | Summary
)

_decoder = msgspec.json.Decoder(Line)


def encode(line: Line) -> bytes:
    """In ASCII, so that recorded text cannot hold terminal escapes or line separators."""
    data = msgspec.json.encode(line)
    if not data.isascii() or b"\x7f" in data:
        return json.dumps(json.loads(data), separators=(",", ":")).encode()
    return data


def view(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)


def parse(text: str) -> Line | str:
    """The line, or what is wrong with it."""
    try:
        line: Line = _decoder.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        return str(error)[:200]
    return line


def read(
    path: Path, digest: Callable[[bytes], object] | None = None
) -> Iterator[tuple[str, Line | str]]:
    """Yields each non-blank line's place and content. `digest` gets what the last line signs."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1):
                if text.isspace():
                    continue
                line = parse(text)
                if digest and not isinstance(line, End | Summary):
                    digest(f"{text.strip()}\n".encode())
                yield f"{path}, line {number}", line
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
