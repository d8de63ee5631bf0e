"""HTTP bodies to and from text. No byte is ever replaced: what is not text stays bytes."""

import codecs
import re
from email.message import Message

from toolcell_tool import ToolError

_TEXT_TYPE = re.compile(r"^text/|[/+-](json|ndjson|xml|yaml|javascript|urlencoded)$")
_BINARY_TYPE = re.compile(r"^(image|audio|video|font)/|[/+.-](pdf|zip|gzip|protobuf|msgpack|cbor)$")
_NOT_PLAIN = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufeff]")


def as_text(data: bytes, headers: Message, *, whole: bool) -> str | None:
    """None if the body is not text, or is not valid in the encoding that it declares."""
    media_type = headers.get_content_type() if "Content-Type" in headers else ""
    if not data:
        return ""
    if _TEXT_TYPE.search(media_type):
        text = _decode(data, _declared_encoding(data, headers), whole=whole)
        return None if text is None or "\0" in text else text.removeprefix("\ufeff")
    if _BINARY_TYPE.search(media_type):
        return None
    text = _decode(data, headers.get_content_charset("utf-8"), whole=whole)
    return None if text is None or _NOT_PLAIN.search(text) else text


def as_bytes(body: str, content_type: str) -> bytes:
    headers = Message()
    headers["Content-Type"] = content_type
    charset = headers.get_content_charset("utf-8")
    try:
        return body.encode(charset)
    except (LookupError, ValueError):
        raise ToolError(f"The body cannot be written in {charset}. Use charset=utf-8.") from None


def _declared_encoding(data: bytes, headers: Message) -> str:
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return headers.get_content_charset("utf-8")


def _decode(data: bytes, encoding: str, *, whole: bool) -> str | None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):  # such as MySQL's "utf8mb4"
        encoding = "utf-8"
    try:
        # Incremental, so that a character which the size limit cut is left out.
        return codecs.getincrementaldecoder(encoding)().decode(data, final=whole)
    except UnicodeError:
        return None
