"""Takes the values of sensitive fields out of JSON, and out of text that repeats them."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec

from toolcell_runtime.contracts.shapes import EnumShape, Record, Scalar
from toolcell_runtime.contracts.validation.violations import Path

REDACTED = "[redacted]"
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)
# Values times characters. Past it, searching would hold up other calls, so all is redacted.
_MAX_SEARCH = 100_000_000
# A value of up to this many characters is often part of a word or a number by chance.
_MAX_SHORT = 5
# A value of fewer characters occurs in most ids, and in much ordinary text.
MIN_DISTINCT = 3
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-9A-F]{2})"
_MAX_UNCHECKED_POINTERS = 1000


def pointer_to(path: Path) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def redact(data: bytes, pointers: Collection[str]) -> bytes:
    """The JSON with the value at each JSON pointer replaced. All of it, if one is invalid."""
    if not pointers or not data:
        return data
    try:
        holder = {"": json.loads(data)}
        for parent, step in [_find(holder, pointer) for pointer in pointers]:
            parent[step] = REDACTED
        return msgspec.json.encode(holder[""])
    except _UNREADABLE:
        return msgspec.json.encode(REDACTED)


def spellings(data: bytes, pointers: Collection[str]) -> set[str]:
    """The ways in which the values at these pointers may be written in other text."""
    if not pointers or not data:
        return set()
    try:
        holder = {"": json.loads(data)}
        places = [_find(holder, pointer) for pointer in pointers]
        return {each for parent, step in places for each in _spellings(parent[step])}
    except _UNREADABLE:
        return {data.decode(errors="replace")}


def replace(text: str, secrets: Collection[str]) -> str:
    return replacer(secrets, text)(text)


def replacer(secrets: Collection[str], within: str) -> Callable[[str], str]:
    """A function that replaces the secrets in `within`, or in any part of it."""
    if len(secrets) * len(within) > _MAX_SEARCH:
        return lambda text: text and REDACTED
    if not (present := {secret for secret in secrets if secret in within}):
        return str
    # REDACTED replaces itself, so that text which is redacted twice stays readable.
    longest_first = sorted({*present, REDACTED}, key=len, reverse=True)
    return partial(re.compile("|".join(map(_pattern, longest_first))).sub, REDACTED)


def unchecked_pointers(text: str, record: Record) -> list[str]:
    """What to redact in arguments that do not fit `record`: all but its plain, ordinary fields."""
    try:
        given = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except _UNREADABLE:
        return [""]
    hidden = [
        pointer_to((name,))
        for name, value in given.items()
        if (field := record.fields.get(name)) is None
        or field.sensitive
        or not isinstance(field.shape, Scalar | EnumShape)
        or memoryview(value)[0] in b"[{"
    ]
    return hidden if len(hidden) <= _MAX_UNCHECKED_POINTERS else [""]


def _pattern(secret: str) -> str:
    """A short secret counts only as a whole number or word: 5 does not match in 503 or 1.5."""
    pattern = re.escape(secret)
    if len(secret) > _MAX_SHORT:
        return pattern
    if len(secret) < MIN_DISTINCT:
        start, end = r"(?<![A-Za-z0-9])(?<![0-9]\.)", r"(?![A-Za-z0-9]|\.0*[1-9])"
    elif secret.isdigit():
        start, end = r"(?<![0-9])(?<![0-9]\.)", r"(?![0-9]|\.0*[1-9])"
    else:
        start, end = "(?<![A-Za-z])", "(?![A-Za-z])"
    padding = "0{0,8}" if secret.isdigit() else ""
    return f"(?:{start}|{_AFTER_ESCAPE}){padding}{pattern}{end}"


def _find(holder: dict[str, Any], pointer: str) -> tuple[Any, str | int]:
    node: Any = holder
    for part in pointer.split("/"):
        name = part.replace("~1", "/").replace("~0", "~")
        step = int(name) if isinstance(node, list) else name
        parent, node = node, node[step]
    return parent, step


def _spellings(value: Any) -> Iterator[str]:
    """Yields nothing for mere punctuation, or for a zero, which an omitted field also holds."""
    match value:
        case str() if len(value) > _MAX_SHORT or any(map(str.isalnum, value)):
            yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
            yield json.dumps(value, ensure_ascii=False)[1:-1]
            # As part of a host name or a URL.
            yield from (value.lower(), quote(value), quote(value, safe=""), quote_plus(value))
        case dict() | list():
            for item in value.values() if isinstance(value, dict) else value:
                yield from _spellings(item)
        case int() | float() if value and not isinstance(value, bool):
            yield from (str(value), str(value).removesuffix(".0"))
