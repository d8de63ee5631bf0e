"""Turns a response into a tool's result. One that strays from the document is never lost."""

import json
import mimetypes
from pathlib import Path
from typing import Any

from exchange import Response
from toolcell_tool import ToolError

MIB = 1024 * 1024
MAX_RESPONSE_BYTES = 64 * MIB
MAX_INLINE_BYTES = 4 * MIB

_MAX_DEPTH = 30
_SHOWN_HEADERS = ("content-type", "location", "link", "etag", "x-total-count")
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "object": (dict,),
}


def to_result(
    response: Response, expected: dict[str, Any], shapes: dict[str, Any]
) -> dict[str, Any]:
    if response.truncated:
        raise ToolError(
            f"The API answered {response.status}, with over {MAX_RESPONSE_BYTES // MIB} MiB."
        )
    headers = {
        name: ", ".join(values)
        for name in (*_SHOWN_HEADERS, *expected["headers"])
        if (values := response.headers.get_all(name))
    }
    content = _content(response, expected["shape"], shapes) if response.data else {}
    return {"status": response.status, **content, "headers": headers}


def _content(response: Response, shape: Any, shapes: dict[str, Any]) -> dict[str, Any]:
    media_type = response.headers.get_content_type()
    if response.text is None or len(response.data) > MAX_INLINE_BYTES:
        name = "response" + (mimetypes.guess_extension(media_type) or ".bin")
        Path(name).write_bytes(response.data)
        return {"file": name}
    # Some servers label their JSON as text.
    if media_type.endswith("json") or isinstance(shape, dict | list) or str(shape)[0] == "#":
        try:
            body = json.loads(response.text)
            # Raises ValueError for NaN, or for half of a character, which a result cannot hold.
            json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            pass
        else:
            if fits(body, shape, shapes):
                return {"body": body}
    return {"text": response.text}


def fits(value: Any, shape: Any, shapes: dict[str, Any], depth: int = 0) -> bool:
    """Whether the tool's result can hold the value.

    A shape is None for any value, a type's name, [the items' shape], {a property: its shape}, or
    "#NAME" for one in `shapes`.
    """
    if depth > _MAX_DEPTH:
        return False
    if isinstance(shape, str):
        if shape.startswith("#"):
            return fits(value, shapes[shape[1:]], shapes, depth)
        if type(value) not in _TYPES[shape] or (shape == "integer" and abs(value) >= 2**63):
            return False
    elif shape is not None and type(value) is not type(shape):
        return False
    if isinstance(value, dict):
        known = shape if isinstance(shape, dict) else {}
        return all(
            item is None or fits(item, known.get(key), shapes, depth + 1)
            for key, item in value.items()
        )
    if isinstance(value, list):
        return all(fits(item, shape and shape[0], shapes, depth + 1) for item in value)
    return True
