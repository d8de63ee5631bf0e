"""An upstream's `operations`: pairs of a method and a path template, as in "GET /users/{id}"."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import unquote

from toolcell_runtime.egress.paths import check_path

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_VARIABLE = re.compile(r"\{[^{}/]+\}")


def check_operation(operation: str) -> str:
    """Returns the operation with its method in upper case, or raises ValueError."""
    method, _, template = operation.strip().partition(" ")
    method, template = method.upper(), template.strip()
    if method not in METHODS:
        raise ValueError('an operation is a method and a path, such as "GET /users/{id}"')
    if re.search(r"[*{}]|/:\w", check_path(_VARIABLE.sub("x", template))):
        raise ValueError('write a part of the path that varies as "{name}"')
    return f"{method} {template}"


class Operations:
    """Finds the operation that a request is for. A variable stands for part of one segment."""

    def __init__(self, operations: Iterable[str], base_path: str) -> None:
        self._candidates: dict[tuple[str, int], list[tuple[str, list[str]]]] = defaultdict(list)
        # "/users/me" is tried before "/users/{id}".
        for operation in sorted(operations, key=lambda each: each.count("{")):
            method, _, template = operation.partition(" ")
            patterns = [_pattern(segment) for segment in (base_path + template).split("/")]
            self._candidates[method, len(patterns)].append((template, patterns))

    def template_of(self, method: str, path: str) -> str | None:
        """None if no operation allows the request."""
        segments = [unquote(segment) for segment in path.split("/")]
        for template, patterns in self._candidates.get((method, len(segments)), ()):
            if all(map(fnmatchcase, segments, patterns)):
                return template
        return None


def _pattern(segment: str) -> str:
    return "?*".join(glob.escape(unquote(literal)) for literal in _VARIABLE.split(segment))
