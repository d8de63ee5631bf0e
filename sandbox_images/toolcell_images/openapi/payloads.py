"""Encodes the `body` argument as JSON, a form, a multipart form, text or bytes."""

import base64
import mimetypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bodies import as_bytes
from styles import as_json, as_list, as_word, escape, pairs
from toolcell_tool import ToolError

_BYTES = "application/octet-stream"
_SOURCES = {"text", "base64", "path"}
_QUOTED = str.maketrans({'"': "%22", "\\": "%5C", "\r": "%0D", "\n": "%0A", "\0": "%00"})


class Part(NamedTuple):
    data: bytes
    content_type: str = ""
    filename: str | None = None


def encode_body(body: dict[str, Any], value: Any) -> tuple[str, bytes]:
    """The Content-Type, and the bytes."""
    kind, media_type, fields = body["kind"], body["media_type"], body.get("fields", {})
    if "without_files" in body and not _has_a_file(value, fields):
        return encode_body(body["without_files"], value)
    if kind == "json":
        return media_type, as_json(value).encode()
    if kind == "text":
        return media_type, as_bytes(value or "", media_type)
    if kind == "binary":
        file = _file("body", value, "")
        return media_type or file.content_type, file.data
    if not isinstance(value, dict):
        raise ToolError("body is a form, so it must be an object.")
    return (media_type, _form(value, fields)) if kind == "form" else _multipart(value, fields)


def _form(values: dict[str, Any], fields: dict[str, Any]) -> bytes:
    found = []
    for name, value in values.items():
        if value is None:
            continue
        if "style" in (field := fields.get(name, {})):
            found += pairs(field | {"name": name}, value)
        elif "json" in field.get("content_type", ""):
            found.append((name, escape(as_json(value))))
        else:
            found += [(name, escape(as_word(item))) for item in as_list(value)]
    return "&".join(f"{escape(name)}={text}" for name, text in found).encode()


def _multipart(values: dict[str, Any], fields: dict[str, Any]) -> tuple[str, bytes]:
    boundary = os.urandom(16).hex()
    pieces = []
    for field, value in values.items():
        for name, part in _parts(field, value, fields.get(field, {})):
            head = (
                f'--{boundary}\r\nContent-Disposition: form-data; name="{name.translate(_QUOTED)}"'
            )
            if part.filename is not None:
                head += f'; filename="{part.filename.translate(_QUOTED)}"'
            if part.content_type:
                head += f"\r\nContent-Type: {part.content_type}"
            pieces += [f"{head}\r\n\r\n".encode(), part.data, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return f"multipart/form-data; boundary={boundary}", b"".join(pieces)


def _parts(name: str, value: Any, field: dict[str, Any]) -> Iterator[tuple[str, Part]]:
    content_type = field.get("content_type", "")
    if "file" not in field and value is not None:
        if "json" in content_type:
            yield name, Part(as_json(value).encode(), content_type)
            return
        if "style" in field:
            for key, text in pairs(field | {"name": name}, value, str):
                yield key, Part(text.encode(), content_type)
            return
    for item in as_list(value):
        if _is_file(item, field):
            yield name, _file(name, item, content_type)
        else:
            usual = "" if "file" in field or "*" in content_type else content_type
            kind = "application/json" if isinstance(item, dict | list) else usual
            yield name, Part(as_word(item).encode(), kind)


def _has_a_file(form: Any, fields: dict[str, Any]) -> bool:
    return isinstance(form, dict) and any(
        _is_file(item, field) for name, field in fields.items() for item in as_list(form.get(name))
    )


def _is_file(value: Any, field: dict[str, Any]) -> bool:
    if isinstance(value, dict):
        return "file" in field and value.keys() <= {*_SOURCES, "filename", "content_type"}
    return isinstance(value, str) and field.get("file") == "object or base64"


def _file(name: str, value: Any, documented_type: str) -> Part:
    file = value if isinstance(value, dict) else {"base64": value}
    if len(file.keys() & _SOURCES) != 1:
        raise ToolError(f"{name} is a file, so it needs exactly one of text, base64 and path.")
    if "path" in file:
        data = _read(name, file["path"])
    else:
        data = file["text"].encode() if "text" in file else _from_base64(name, file["base64"])
    filename = file.get("filename") or Path(file.get("path", name)).name
    content_type = (
        file.get("content_type")
        or mimetypes.guess_type(filename)[0]
        or (documented_type if "*" not in documented_type else "")
        or _BYTES
    )
    if not re.fullmatch(r"[\w.+-]+/[\w.+-]+(;[ -~]*)?", content_type, re.ASCII):
        raise ToolError(f'The content_type of {name} is not a media type, such as "image/png".')
    return Part(data, content_type, filename)


def _from_base64(name: str, text: str) -> bytes:
    digits = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError:
        raise ToolError(f'{name} is not base64. To send text, give {{"text": "..."}}.') from None


def _read(name: str, path: str) -> bytes:
    try:
        if Path(path).resolve().is_relative_to(Path.cwd()):
            return Path(path).read_bytes()
    except (OSError, ValueError):
        pass
    raise ToolError(f"The path of {name}, {path!r}, is not a file that was sent with this call.")
