"""JSON to a handler's arguments, and its result to JSON, without the cost of importing `json`."""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Grammar:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


_scan = _json.make_scanner(_Grammar)  # type: ignore[arg-type]


def decode(text: bytes, binary: list[tuple[str | int, ...]]) -> dict[str, Any]:
    arguments: dict[str, Any] = _scan(text.decode().strip(), 0)[0]
    for *parents, last in binary:
        from binascii import a2b_base64

        holder: Any = arguments
        for step in parents:
            holder = holder[step]
        holder[last] = a2b_base64(holder[last])
    return arguments


def encode(result: object) -> bytes:
    encoder = _json.make_encoder(
        {}, _plain, _json.encode_basestring, None, ":", ",", False, False, True
    )
    # A lone surrogate becomes its JSON escape, for the runtime to judge.
    return "".join(encoder({} if result is None else result, 0)).encode(errors="backslashreplace")


def _plain(value: Any) -> object:
    if isinstance(value, (bytes, bytearray, memoryview)):
        from binascii import b2a_base64

        return b2a_base64(value, newline=False).decode()
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    for method in ("isoformat", "tolist"):  # Dates and times; NumPy's arrays and numbers.
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} has no JSON form")
