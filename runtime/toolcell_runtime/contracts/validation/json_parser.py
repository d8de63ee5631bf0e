"""Parses JSON text with no duplicate key lost and no number rounded."""

import io
import re
from itertools import islice
from typing import Any

import jiter
import msgspec

from toolcell_runtime.contracts.scalars import BadValue
from toolcell_runtime.contracts.shapes import MAX_DEPTH

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_HINTS = {
    (b"NaN", b"Infinity"): "JSON has no NaN or Infinity",
    (b"```",): "leave out the Markdown fence",
    (b"//", b"/*", b"#"): "JSON has no comments",
    (b"'",): "strings take double quotes",
    (b"True", b"False", b"None"): "write true, false or null",
}


def parse(data: bytes, *, has_secrets: bool) -> Any:
    try:
        return jiter.from_json(
            data, allow_inf_nan=False, catch_duplicate_keys=True, float_mode="decimal"
        )
    except (ValueError, ArithmeticError) as error:
        problem = str(error)
    if problem.startswith("recursion limit"):
        raise BadValue(TOO_DEEP)
    if "duplicate key" in problem and (has_secrets or len(problem) > 150):
        problem = "duplicate key at line" + problem.rpartition(" at line")[2]
    raise BadValue(f"is not valid JSON: {problem}{_hint(data, problem)}")


def sorted_json(text: str) -> bytes:
    """The same for any spacing and order of keys. Text that is not JSON is left as it is."""
    try:
        return msgspec.json.encode(msgspec.json.decode(text or "{}"), order="sorted")
    except (msgspec.MsgspecError, RecursionError):
        return text.encode()


def _hint(data: bytes, problem: str) -> str:
    """Names the usual mistakes. The text itself is never quoted, since it may be a secret."""
    if not (place := re.search(r"line ([1-9]\d*) column ([1-9]\d*)$", problem)):
        return ""
    rest = next(islice(io.BytesIO(data), int(place[1]) - 1, None), b"")[int(place[2]) - 1 :]
    return next((f"; {hint}" for starts, hint in _HINTS.items() if rest.startswith(starts)), "")
