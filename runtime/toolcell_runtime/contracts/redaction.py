"""Takes the values of sensitive fields out of JSON, and out of text that repeats them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec

from toolcell_runtime.contracts.violations import Path

REDACTED = "[redacted]"
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)
# Values times characters. Past it, searching would hold up other calls, so all the text goes.
_MAX_SEARCH = 100_000_000


def pointer_to(path: Path) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def redact(data: bytes, pointers: Iterable[str]) -> bytes:
    """The JSON with the value at each JSON pointer replaced. All of it, if one leads nowhere."""
    pointers = list(pointers)
    if not pointers or not data:
        return data
    try:
        holder = {"": json.loads(data)}
        for parent, step in [_find(holder, pointer) for pointer in pointers]:
            parent[step] = REDACTED
        return msgspec.json.encode(holder[""])
    except _UNREADABLE:
        return msgspec.json.encode(REDACTED)


def scrub(text: str, data: bytes, pointers: Iterable[str]) -> str:
    """The text without the values at these pointers, whether bare or quoted in it."""
    pointers = list(pointers)
    if not pointers or not text or not data:
        return text
    try:
        holder = {"": json.loads(data)}
        places = [_find(holder, pointer) for pointer in pointers]
        secrets = {each for parent, step in places for each in _spellings(parent[step]) if each}
    except _UNREADABLE:
        secrets = {data.decode(errors="replace")}
    if len(secrets) * len(text) > _MAX_SEARCH:
        return REDACTED
    present = sorted((secret for secret in secrets if secret in text), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, present)), REDACTED, text) if present else text


def _find(holder: dict[str, Any], pointer: str) -> tuple[Any, str | int]:
    node: Any = holder
    for part in pointer.split("/"):
        name = part.replace("~1", "/").replace("~0", "~")
        step = int(name) if isinstance(node, list) else name
        parent, node = node, node[step]
    return parent, step


def _spellings(value: Any) -> Iterator[str]:
    match value:
        case str():
            yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
            yield json.dumps(value, ensure_ascii=False)[1:-1]
            # As part of a host name or a URL.
            yield from (value.lower(), quote(value), quote(value, safe=""), quote_plus(value))
        case dict() | list():
            for item in value.values() if isinstance(value, dict) else value:
                yield from _spellings(item)
        case int() | float() if not isinstance(value, bool):
            yield str(value)
