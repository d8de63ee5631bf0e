"""Turns any name into one that protobuf accepts."""

import re
from collections.abc import Callable

_WORD = re.compile(r"[A-Z]+[0-9]*(?![a-z])|[A-Z]?[a-z]+[0-9]*|[0-9]+")
_MAX_CHARACTERS = 100


def snake_case(name: str, fallback: str = "field") -> str:
    text = "_".join(_WORD.findall(name)).lower()[:_MAX_CHARACTERS]
    return text if text[:1].isalpha() else f"{fallback}_{text}".rstrip("_")


def camel_case(name: str, fallback: str = "Type") -> str:
    text = "".join(word[0].upper() + word[1:] for word in _WORD.findall(name))[-_MAX_CHARACTERS:]
    return text[0].upper() + text[1:] if text[:1].isalpha() else fallback + text


class Names:
    """Gives out names that differ from each other, by adding a number where it must."""

    def __init__(self, key: Callable[[str], str] = str) -> None:
        self._key = key
        self._last_number: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._last_number

    def take(self, wanted: str) -> str:
        name, key = wanted, self._key(wanted)
        while name in self:
            self._last_number[key] += 1
            name = f"{wanted}{self._last_number[key]}"
        self._last_number[self._key(name)] = 1
        return name
