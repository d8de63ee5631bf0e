"""The read_file tool."""

import codecs
from typing import Any

from granted import explained, locate
from toolcell_tool import ToolError

# UTF-32's first, since one of them starts as UTF-16's does.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_UNIT_BYTES = {"utf-16-le": 2, "utf-16-be": 2, "utf-32-le": 4, "utf-32-be": 4}
# In these, what a byte means depends on earlier pages.
_STATEFUL = ("iso2022", "utf-7", "hz")


def read_file(
    path: str, offset: int = 0, max_bytes: int = 65536, binary: bool = False, encoding: str = ""
) -> dict[str, Any]:
    with explained(path):
        target = locate(path)
        size = target.stat().st_size
        if not target.is_file():
            raise ToolError(f"{path!r} is not a file. Use list_files for a folder.")
        if offset > size:
            raise ToolError(f"The offset is past the end of {path!r}, which has {size} bytes.")
        with target.open("rb") as file:
            start = file.read(4)
            mark = b"" if binary else next(filter(start.startswith, _BYTE_ORDER_MARKS), b"")
            offset = file.seek(max(offset, len(mark)))
            data = file.read(max_bytes)
    end = offset + len(data)
    result: dict[str, Any] = {"size": size}
    if binary:
        result["data"] = data
    else:
        encoding = _BYTE_ORDER_MARKS.get(mark) or _codec_name(encoding or "utf-8")
        result["text"], left_over = _decode(path, data, encoding, offset, last=end >= size)
        end -= left_over
    if end < size:
        result["next_offset"] = end
    return result


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise ToolError(
            f'{encoding!r} is not an encoding. Give one such as "cp1252", "shift_jis" or "gbk".'
        ) from None
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        raise ToolError(f'The file has no byte order mark, so give "{name}-le" or "{name}-be".')
    return name


def _decode(path: str, data: bytes, encoding: str, offset: int, *, last: bool) -> tuple[str, int]:
    """The page's text, and how many bytes at its end belong to the next page's first character."""
    if offset % _UNIT_BYTES.get(encoding, 1):
        raise ToolError("The offset is inside a character. Give 0, or a page's next_offset.")
    if encoding.startswith(_STATEFUL) and (offset or not last):
        raise ToolError(f"{encoding} text cannot be read in pages. Raise max_bytes, or set binary.")
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        text = decoder.decode(data, final=last)
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise ToolError(
            f"{path!r} is not {encoding.upper()} text at this offset. If it is text, name its "
            'encoding, such as "cp1252" (Windows) or "utf-16-le". Set binary to read it as bytes.'
        )
    return text, len(decoder.getstate()[0])
