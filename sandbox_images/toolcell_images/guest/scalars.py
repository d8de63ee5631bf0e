"""How one field's JSON becomes each of the standard library's value types."""

from __future__ import annotations

import binascii
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from .interface import BadValue

if TYPE_CHECKING:
    from .interface import Type

# Classes that are made from their own text.
_FROM_TEXT = ("decimal", "fractions", "ipaddress", "pathlib", "uuid", "zoneinfo")


def reader_for(wire: Type, cls: type) -> Callable[[Any], Any] | None:
    """None if a field of this type is never one of these."""
    kind = wire[0]
    read = _READERS.get((f"{wire[1]}" if kind == "message" else kind, cls))
    if not read and kind == "string":
        is_made_from_text = cls.__module__.partition(".")[0] in _FROM_TEXT or issubclass(cls, str)
        read = (
            cls if is_made_from_text and not hasattr(cls, "__get_pydantic_core_schema__") else None
        )
    if not read:
        return None

    def checked(value: Any) -> Any:
        try:
            return read(value)
        except (ValueError, ArithmeticError, LookupError):
            raise BadValue(f"is not a valid {cls.__name__}") from None

    return checked


def _datetime(text: str) -> datetime:
    return datetime.fromisoformat(text.upper())  # RFC 3339 also allows a lower-case "z".


def _timedelta(text: str) -> timedelta:
    if not text.endswith("s"):
        raise ValueError
    return timedelta(microseconds=int(Decimal(text[:-1]).scaleb(6)))


def _exactly(cls: type) -> Callable[[Any], Any]:
    def read(number: Any) -> Any:
        if cls(number) != number:
            raise ValueError
        return cls(number)

    return read


_READERS: dict[tuple[str, type], Callable[[Any], Any]] = {
    ("string", int): int,
    ("string", float): float,
    ("string", bytes): str.encode,
    ("string", datetime): _datetime,
    ("string", date): date.fromisoformat,
    ("string", time): lambda text: time.fromisoformat(text.upper()),
    ("string", timedelta): _timedelta,
    ("timestamp", datetime): _datetime,
    ("duration", timedelta): _timedelta,
    ("int", float): _exactly(float),
    ("int", Decimal): Decimal,
    ("float", int): _exactly(int),
    ("float", Decimal): lambda number: Decimal(repr(number)),
    ("bytes", bytearray): lambda text: bytearray(binascii.a2b_base64(text)),
    ("bytes", memoryview): lambda text: memoryview(binascii.a2b_base64(text)),
    ("google.type.Date", date): lambda parts: date(**parts),
    ("google.type.TimeOfDay", time): lambda parts: time(
        parts["hours"], parts["minutes"], parts["seconds"], parts["nanos"] // 1000
    ),
    ("google.type.Decimal", Decimal): lambda parts: Decimal(parts["value"]),
}
