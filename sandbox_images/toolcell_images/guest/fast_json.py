"""Reads and writes JSON, without the cost of importing `json`."""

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


def decode(text: bytes) -> dict[str, Any]:
    arguments: dict[str, Any] = _scan(text.decode().strip(), 0)[0]
    return arguments


def encode(value: object) -> bytes:
    """`value` holds only JSON's own types."""
    encoder = _json.make_encoder(
        None, repr, _json.encode_basestring, None, ":", ",", False, False, True
    )
    # A lone surrogate becomes its JSON escape, for the runtime to validate.
    return "".join(encoder(value, 0)).encode(errors="backslashreplace")
