"""Reads one JSON value as a protobuf scalar, exactly or not at all.

JSON fractions arrive as Decimal, so that nothing has been rounded before it is checked.
"""

import base64
import math
import re
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from google.protobuf import duration_pb2, field_mask_pb2, timestamp_pb2

DURATION = r"^-?[0-9]{1,12}(\.[0-9]{1,9})?s$"
_TIMESTAMP = (
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-5][0-9](\.[0-9]{1,9})?"
    r"(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
)
_FIELD_MASK = r"([a-z][a-zA-Z0-9]*+([.,][a-z][a-zA-Z0-9]*+)*+)?"
_URL_SAFE = str.maketrans("-_", "+/")
SAFE_INTEGER = 2**53


class BadValue(Exception):
    """The value is not of this type. The message, if any, says what is expected instead."""


class Kind(NamedTuple):
    json_type: str
    expected: str
    read: Callable[[Any], Any]
    zero: Any = None


def _exactly(python_type: type, value: Any) -> Any:
    if type(value) is not python_type:
        raise BadValue
    return value


def _integer(low: int, high: int, value: Any) -> int:
    if type(value) is not int and (type(value) is not Decimal or value != value.to_integral()):
        raise BadValue
    if not low <= value <= high:
        raise BadValue(f"an integer from {low} to {high}")
    return int(value)


def read_double(value: Any, narrow: Callable[[float], float] = float) -> float:
    """A fraction becomes the nearest float, as in any JSON reader. An integer stays exact."""
    if type(value) not in (Decimal, int, float):
        raise BadValue
    try:
        number = narrow(float(value))
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or (number == 0 and value != 0):
        raise BadValue("a finite number within the range of floating point")
    if type(value) is int and number != value and Decimal(repr(number)) != value:
        raise BadValue(
            "a number that floating point holds exactly, as this integer would be rounded"
        )
    return number


def shortest_float32(number: float) -> float:
    """The float with the fewest digits that is the same 32-bit float: 0.1, not 0.10000000149."""
    packed = struct.pack("<f", number)
    (exact,) = struct.unpack("<f", packed)
    for digits in (6, 7, 8, 9):
        short = float(f"{exact:.{digits}g}")
        if struct.pack("f", short) == struct.pack("f", exact):
            return short
    return float(exact)


def _base64(value: Any) -> str:
    bare = _exactly(str, value).translate(_URL_SAFE).removesuffix("=").removesuffix("=")
    padded: str = bare + "=" * (-len(bare) % 4)
    try:
        is_exact = base64.b64encode(base64.b64decode(padded, validate=True)).decode() == padded
    except ValueError:
        is_exact = False
    if not is_exact:
        raise BadValue
    return padded


def _well_known(message_class: Any, pattern: str, value: Any) -> str:
    # The pattern comes first because FromJsonString drops digits and accepts stray text.
    if not re.fullmatch(pattern, _exactly(str, value)):
        raise BadValue
    message = message_class()
    try:
        set_from_text(message, value)
        return str(message.ToJsonString())
    except (ValueError, OverflowError):
        raise BadValue from None


def set_from_text(message: Any, text: str) -> None:
    """Sets a Timestamp, Duration or FieldMask from its JSON string."""
    message.SetInParent()
    message.FromJsonString(text)


def _integers(low: int, high: int) -> Kind:
    return Kind("integer", "an integer", partial(_integer, low, high), 0)


KINDS = {
    "string": Kind("string", "a string", partial(_exactly, str), ""),
    "bool": Kind("boolean", "true or false", partial(_exactly, bool), False),
    "bytes": Kind("string", "a base64 string", _base64, ""),
    "double": Kind("number", "a number", read_double, 0.0),
    "float": Kind("number", "a number", partial(read_double, narrow=shortest_float32), 0.0),
    **dict.fromkeys(["int32", "sint32", "sfixed32"], _integers(-(2**31), 2**31 - 1)),
    **dict.fromkeys(["int64", "sint64", "sfixed64"], _integers(-(2**63), 2**63 - 1)),
    **dict.fromkeys(["uint32", "fixed32"], _integers(0, 2**32 - 1)),
    **dict.fromkeys(["uint64", "fixed64"], _integers(0, 2**64 - 1)),
    "timestamp": Kind(
        "string",
        'an RFC 3339 time with an offset, such as "2030-01-31T09:30:00Z"',
        partial(_well_known, timestamp_pb2.Timestamp, _TIMESTAMP),
    ),
    "duration": Kind(
        "string",
        'seconds followed by "s", such as "1.5s"',
        partial(_well_known, duration_pb2.Duration, DURATION),
    ),
    "field_mask": Kind(
        "string",
        'camelCase field paths joined by commas, such as "user.displayName,photo"',
        partial(_well_known, field_mask_pb2.FieldMask, _FIELD_MASK),
    ),
}
TEXT_MESSAGES = ("timestamp", "duration", "field_mask")


def _any_integer(value: Any) -> int:
    return value if type(value) is int else int(KINDS["int64"].read(value))


def _any_number(value: Any) -> int | float:
    return value if type(value) is int else read_double(value)


VERBATIM_READERS: dict[str, Callable[[Any], Any]] = {"int64": _any_integer, "double": _any_number}
"""For a verbatim tool, in whose JSON an integer stays that integer, however large."""
