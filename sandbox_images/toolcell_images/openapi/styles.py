"""Writes values in OpenAPI's parameter styles.

A parameter is a dict with its `name`, `style` and `explode`, and `json` if it is sent as JSON.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_word(value: Any) -> str:
    """A string as it is, and anything else as JSON. JSON Schema counts 2.0 as the integer 2."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return value if isinstance(value, str) else as_json(value)


def escape(text: str) -> str:
    return quote(text, safe="")


def joined(parameter: dict[str, Any], value: Any, encode: Callable[[str], str]) -> str:
    """The value as one string, as a path or a header has it. `encode` spares the delimiters."""
    style, explode = parameter["style"], parameter["explode"]
    if parameter.get("json"):
        words = [encode(as_json(value))]
    elif isinstance(value, dict):
        between = "=" if explode else _delimiter(style, encode)
        words = [encode(key) + between + encode(as_word(item)) for key, item in _entries(value)]
    else:
        words = [encode(as_word(item)) for item in as_list(value)]
    if style == "label":
        return "." + ("." if explode else ",").join(words)
    return _delimiter(style, encode).join(words)


def pairs(
    parameter: dict[str, Any], value: Any, encode: Callable[[str], str] = escape
) -> list[tuple[str, str]]:
    """The names and values that stand for the value in a query or a form. Values are encoded."""
    name = parameter["name"]
    if parameter["style"] == "deepObject":
        found = list(_deep(name, value))
    elif not parameter["explode"]:
        return [(name, joined(parameter, value, encode))]
    elif isinstance(value, dict):
        found = [(key, item) for key, items in _entries(value) for item in as_list(items)]
    else:
        found = [(name, item) for item in as_list(value)]
    return [(key, encode(as_word(item))) for key, item in found]


def as_list(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _entries(value: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, item) for key, item in value.items() if item is not None]


def _delimiter(style: str, encode: Callable[[str], str]) -> str:
    return encode(_DELIMITERS[style]) if style in _DELIMITERS else ","


def _deep(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """OpenAPI defines only one level. Deeper ones are written as Rails and PHP read them."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _deep(f"{name}[{key}]", item)
    elif value is not None:
        yield name, value
