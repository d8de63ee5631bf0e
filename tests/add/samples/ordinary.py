"""Functions as people write them, with no thought of Toolcell."""

from __future__ import annotations

import asyncio
import functools
import json
import re
import statistics
from collections import Counter, namedtuple
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import IntEnum
from ipaddress import IPv4Network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict, Unpack
from uuid import UUID

from pydantic import Field, SecretStr
from shop import Line, Tree

if TYPE_CHECKING:
    from fractions import Fraction

Point = namedtuple("Point", "x y")


class Priority(IntEnum):
    LOW = 1
    HIGH = 9


class Style(TypedDict):
    bold: bool
    colour: NotRequired[str]


class Account:
    def __init__(self, owner):
        self.owner, self._pin = owner, 1234


def convert(degrees: float, unit: Literal["°C", "°F"] = "°C", digits: int | None = 1) -> float:
    """Converts a temperature to the other scale.

    Args:
        degrees: The temperature.
        unit: The scale that it is in.
        digits: How many decimals to keep, or None for a whole number.

    Returns:
        The temperature in the other scale.
    """
    return round(degrees * 9 / 5 + 32 if unit == "°C" else (degrees - 32) * 5 / 9, digits)


def summarize(values, trim=0):
    """Summarizes a sample of measurements.

    Parameters
    ----------
    values : list of float
        The sample.
    trim : int, optional
        How many to drop from each end.
    """
    kept = sorted(values)[trim : len(values) - trim]
    return {"mean": statistics.mean(kept), "range": (kept[0], kept[-1])}


def slugify(title: str, separator: str = None) -> str:  # noqa: RUF013
    """Makes the last part of a URL from a title.

    :param title: The page's title.
    :param separator: What goes between words.
    """
    return (separator or "-").join(re.findall(r"\w+", title.lower()))


def add_days(start: date, days: int = 1) -> date:
    return start + timedelta(days=days)


def elapsed(start: datetime, end: datetime) -> timedelta:
    return end - start


def total(lines: list[Line], discount: Decimal = Decimal(0)) -> Decimal:
    return sum(line.price for line in lines) - discount


def dearest(lines: list[Line]) -> Line | None:
    return max(lines, key=lambda line: line.price, default=None)


def mirror(tree: Tree) -> Tree:
    return Tree(tree.label, [mirror(child) for child in reversed(tree.children)])


def top_words(text: str, n: Annotated[int, Field(ge=1, description="How many.")] = 2) -> dict:
    return dict(Counter(text.split()).most_common(n))


@functools.cache
def factorial(n: int) -> int:
    return n * factorial(n - 1) if n else 1


def is_even(n: int) -> bool:
    return n % 2 == 0


def invert(data: bytes) -> bytes:
    return bytes(255 - byte for byte in data)


def uuid_version(id: UUID) -> int | None:
    return id.version


async def wait(seconds: float = Field(0.01, le=1)) -> str:
    await asyncio.sleep(seconds)
    return f"waited {seconds}"


async def count_down(start: int) -> AsyncIterator[int]:
    for number in range(start, 0, -1):
        yield number


def hosts(network: IPv4Network) -> Iterator[str]:
    yield from map(str, network.hosts())


def transpose(rows: list[list[float | None]]) -> list[tuple[float | None, ...]]:
    return list(zip(*rows, strict=True))


def move(point: Point, /, dx: int = 0, *, dy: int = 0) -> Point:
    return Point(point.x + dx, point.y + dy)


def join(separator: str = " ", *parts: str | int, **labels: int):
    return separator.join([*map(str, parts), *(f"{k}={v}" for k, v in labels.items())])


def render(text: str, **style: Unpack[Style]) -> Style:
    return {**style, "text": text}


def paint(style: Style, by_id: dict[int, set[str]]) -> dict[int, set[str]]:
    return {key + 1: tags | {style.get("colour", "plain")} for key, tags in by_id.items()}


def escalate(priority: Priority) -> Priority:
    return Priority.HIGH if priority is Priority.LOW else priority


def population(city: str) -> int:
    return json.loads((Path(__file__).parent / "data" / "cities.json").read_text())[city]


def open_account(owner: str, password: SecretStr) -> Account:
    return Account(f"{owner}:{len(password.get_secret_value())}")


def awkward(json: str, _id: int, model_config: bool, fromDate: str, größe: int) -> list:
    return [json, _id, model_config, fromDate, größe]


def half(n: int) -> Fraction:
    from fractions import Fraction

    return Fraction(n, 2)


def log(message: str) -> None:
    print(message)


def _doubled(function):
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@_doubled
def area(side: Annotated[int, "In metres."]) -> int:
    """Measures both faces of a square.

    Returns:
        Square metres.

    Warning:
        The edge is ignored.
    """
    return side * side


def apply(function: Callable[[int], int]) -> int:
    return function(1)


def close(account: Account) -> None:
    pass


def _private() -> None:
    pass


def main() -> None:
    pass


if __name__ == "__main__":
    raise SystemExit("This must not run.")
