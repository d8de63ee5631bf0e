"""Replaces secrets, in their common encodings, in whole values and in streams.

How much of a stream is held back never depends on how much of a secret it resembles. If it did, a
tool could have an upstream echo its guesses and learn the secret one byte at a time.
"""

import base64
import copy
import itertools
import re
from collections.abc import Iterable, Iterator
from html.entities import codepoint2name
from typing import Any

from toolcell_runtime.egress.secrets import MAX_SECRET_BYTES

MASK = b"[secret]"

_JSON_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_BASE64_SIGNS = {"+": "-", "/": "_"}
_LINE_BREAK = r"(?:\r?\n|(?:\\r)?\\n)?"
# Base64 is wrapped at 60 columns or more, and a secret may go on in the next line.
_WRAPPED_LINE = re.compile(rb"[A-Za-z0-9+/_-]{60}\r?\n")
# No encoding takes more bytes than this for one byte of a secret.
_MAX_ENCODED_BYTE = 16


def _literal(data: bytes) -> str:
    return "".join(f"\\x{byte:02x}" for byte in data)


def _spellings(character: str) -> str:
    """The character itself, or as a URL, JSON, HTML or a string literal escapes it."""
    data, code = character.encode(), ord(character)
    units = character.encode("utf-16-be").hex(" ", 2).split()
    forms = [
        _literal(data),
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(rf"\\{{1,2}}u{unit}" for unit in units),
        f"&#(?:0?0?{code}|x0?0?{code:x});",
    ]
    if not (character.isascii() and character.isalnum()):
        forms.append(r"\\{1,3}" + _literal(_JSON_ESCAPES.get(character, character).encode()))
        forms.append("".join(rf"\\{{1,2}}x{byte:02x}" for byte in data))
    if name := "apos" if character == "'" else codepoint2name.get(code):
        forms.append(f"&{name};")
    if character == " ":
        forms.append(r"\+")
    return f"(?:{'|'.join(forms)})"


def _forms(secret: str) -> Iterator[str]:
    """Patterns for the secret as escaped text, UTF-16, hex and Base64."""
    data = secret.encode()
    yield "".join(map(_spellings, secret))
    yield _literal(secret.encode("utf-16-le").rstrip(b"\0"))
    yield _literal(secret.encode("utf-16-be").lstrip(b"\0"))
    yield f"{_LINE_BREAK}[ :]?".join(data.hex(" ").split())
    for offset in range(3):
        # Inside a longer value, these are the digits that depend on the secret alone.
        digits = base64.b64encode(bytes(offset) + data).decode()
        digits = digits[(offset * 8 + 5) // 6 : (offset + len(data)) * 8 // 6]
        yield _LINE_BREAK.join(
            f"(?:{_spellings(digit)}|{_BASE64_SIGNS[digit]})" if digit in _BASE64_SIGNS else digit
            for digit in digits
        )


def _matchers(secrets: list[str]) -> Iterator[Any]:
    """Compiles the secrets into as few patterns as RE2 allows. Each matches in linear time."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.case_sensitive = False
    options.longest_match = True
    options.log_errors = False
    options.max_mem = 1 << 30  # a ceiling, under which a long secret gets a slower matcher
    while secrets:
        sizes = itertools.accumulate(len(secret.encode()) for secret in secrets)
        count = max(1, sum(size <= MAX_SECRET_BYTES for size in sizes))
        batch, secrets = secrets[:count], secrets[count:]
        yield re2.compile(
            "|".join(form for each in batch for form in _forms(each)).encode(), options
        )


class Masks:
    """The compiled patterns for a set of secrets. Immutable, so calls share one."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self.secrets = frozenset(secrets)
        values = sorted(self.secrets)
        self.empty = not values
        self.multiline = any("\n" in value for value in values)
        longest = max((len(value.encode()) for value in values), default=0)
        # How much of a stream to hold back. Rounded up, so as not to reveal a secret's length.
        self.window = _MAX_ENCODED_BYTE << max(6, longest.bit_length())
        self._matchers = list(_matchers(values)) if values else []  # avoids importing re2

    def including(self, others: Iterable["Masks"]) -> "Masks":
        """Masks the others' secrets too, without compiling anything again."""
        joined = self
        for other in others:
            joined = copy.copy(joined)
            joined.secrets |= other.secrets
            joined.empty &= other.empty
            joined.multiline |= other.multiline
            joined.window = max(joined.window, other.window)
            joined._matchers = joined._matchers + other._matchers
        return joined

    def mask(self, data: bytes) -> bytes:
        return data if self.empty else self.split(data, len(data))[0]

    def occur_in(self, pieces: Iterable[bytes]) -> bool:
        """Whether masking these pieces, as one stream, would replace anything."""
        data = b""
        for piece in pieces:
            data = data[-self.window :] + piece
            if any(each.search(data) for each in self._matchers):
                return True
        return False

    def split(self, data: bytes, cut: int) -> tuple[bytes, bytes]:
        """Masks each secret that starts before `cut`. Returns that part, and the rest untouched."""
        parts, position = [], 0
        spans = sorted(match.span() for each in self._matchers for match in each.finditer(data))
        for start, end in spans:
            if start >= max(cut, position):
                break
            if start >= position:
                parts += [data[position:start], MASK]
            position = max(position, end)
        cut = max(cut, position)
        parts.append(data[position:cut])
        return b"".join(parts), data[cut:]


class Masker:
    """Masks one stream. Whole lines pass at once; the rest waits for more, or for flush()."""

    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        if self._masks.empty:
            return data
        data = self._held + data
        cut = max(0, len(data) - self._masks.window)
        if not self._masks.multiline:
            end = data.rfind(b"\n", cut) + 1
            if end and not _WRAPPED_LINE.search(data, max(0, end - 62), end):
                cut = end
        if not cut:
            self._held = data
            return b""
        ready, self._held = self._masks.split(data, cut)
        return ready

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._masks.mask(held)
