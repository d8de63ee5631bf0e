"""Tools' names, and suggestions for a name that was mistyped."""

import difflib
import re
from collections.abc import Iterable

from toolcell.v1 import tool_pb2

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_COMPARED = 80


def tool_name(method: str, options: tool_pb2.ToolOptions) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", method)
    return options.name or words.lower()


def normalized_name(name: str) -> str:
    """A tool's name without its letter case and separators."""
    return name.lower().replace("_", "").replace("-", "")


def nearest(name: str, names: Iterable[str]) -> list[str]:
    """Up to three of the names that this one may be a typo of, best first."""
    folded: dict[str, list[str]] = {}
    for each in names:
        folded.setdefault(each.casefold(), []).append(each)
    given = name[:_MAX_COMPARED].casefold()
    close = difflib.get_close_matches(given, folded)
    close += [each for each in folded if len(given) > 2 and given in each and each not in close]
    return [each for match in close for each in folded[match]][:3]
