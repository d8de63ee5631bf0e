"""Page sizes and opaque page tokens."""

import base64
from typing import Annotated, TypeVar

import msgspec

from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.limits import MIB

MAX_PAGE = 1000
PAGE_BYTES = 2 * MIB  # Under the 4 MiB that most gRPC clients accept by default.
LATEST = 2**63 - 1
"""The largest number that both databases hold."""

Position = Annotated[int, msgspec.Meta(ge=0, le=LATEST)]

_T = TypeVar("_T")


def page_size(asked: int, default: int = 50) -> int:
    if asked < 0:
        raise malformed("page_size cannot be negative.")
    return min(asked or default, MAX_PAGE)


def to_token(*position: object) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(position)).decode()


def from_token(token: str, shape: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(token), type=shape)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise malformed("page_token is not one that this method returned.") from None


def name_after(token: str) -> str:
    """For a list in the order of its names or ids: the last one on the previous page, if any."""
    return from_token(token, tuple[str])[0] if token else ""
