"""Rewrites a rule so that it gives one answer for every spelling of an end user's name.

Whatever is compared with `caller.end_user` is first put in the same form as the name, be it a
literal, a list, a map's keys, a regular expression or an argument.

Text that is built from the name, such as `'/home/' + caller.end_user`, is more than a name, and its
letter case may matter to the tool. Comparing it with an argument can therefore be read in two ways,
exactly or in any spelling. The Rulebook tries both, and the stricter decision stands.
"""

import itertools
import re
from collections.abc import Mapping
from copy import deepcopy
from enum import IntEnum
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from toolcell_runtime.core.people import person
from toolcell_runtime.policy.rules.expressions import Expr, kind_of, operands

if TYPE_CHECKING:
    from cel_expr_python import cel

# No rule can call these itself, as they are not identifiers.
_AS_PERSON, _AS_PATTERN = "@person", "@pattern"
_COMPARISONS = {
    *("_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "@in"),
    *("startsWith", "endsWith", "contains", "indexOf", "lastIndexOf", "matches"),
}
_SEARCHES = {"split", "replace"}
_BUILDERS = {"_+_", "join", "format", "replace"}


class _Content(IntEnum):
    """How much of an expression's value comes from the end user's name."""

    NO_NAME = 0
    NAME = 1
    """All of it: the value is the name, or a part of the name."""
    NAME_AND_MORE = 2


class Rewriter:
    """Edits one expression's tree in place."""

    def __init__(self, *, exact: bool) -> None:
        """`exact` leaves alone each comparison of built text with anything but a literal."""
        self._exact = exact
        self._ids = itertools.count(-1, -1)
        self.is_ambiguous = False
        """Whether the expression has such a comparison."""

    def rewrite(self, node: Expr, variables: Mapping[str, _Content] = {}) -> _Content:
        match kind_of(node):
            case "ident" if node.ident.name == "caller.end_user":
                self._wrap(node, _AS_PERSON)
                return _Content.NAME
            case "ident":
                return variables.get(node.ident.name, _Content.NO_NAME)
            case "select":
                held = self.rewrite(node.select.operand, variables)
                return _Content.NO_NAME if node.select.test_only else held
            case "call":
                return self._call(node, variables)
            case "list":
                return _combined([self.rewrite(each, variables) for each in node.list.elements])
            case "map":
                parts = [part for entry in node.map.entries for part in (entry.key, entry.value)]
                return _combined([self.rewrite(each, variables) for each in parts])
            case "comprehension":
                loop = node.comprehension
                items = self.rewrite(loop.iter_range, variables)
                return self.rewrite(loop.loop_step, {**variables, loop.iter_var: items})
        return _Content.NO_NAME

    def _call(self, node: Expr, variables: Mapping[str, _Content]) -> _Content:
        function, parts, as_written = node.call.function, operands(node), deepcopy(node)
        holds = [self.rewrite(part, variables) for part in parts]
        most = max(holds, default=_Content.NO_NAME)
        if not most or function == "size":
            return _Content.NO_NAME
        looks_up = function == "_[_]" and holds[1]
        if function in _COMPARISONS or function in _SEARCHES or looks_up:
            self._wrap(parts[0], _AS_PERSON)
            self._wrap(parts[1], _AS_PATTERN if function == "matches" else _AS_PERSON)
        if function in _COMPARISONS or looks_up:
            if most == _Content.NAME_AND_MORE and not any(
                map(_is_literal, operands(as_written)[:2])
            ):
                self.is_ambiguous = True
                if self._exact:
                    node.CopyFrom(as_written)
            return holds[0] if looks_up else _Content.NO_NAME
        return _Content.NAME_AND_MORE if function in _BUILDERS else most

    def _wrap(self, node: Expr, function: str) -> None:
        inner = deepcopy(node)
        node.Clear()
        node.id, node.call.function = next(self._ids), function
        node.call.args.append(inner)


def _combined(holds: list[_Content]) -> _Content:
    return _Content.NAME_AND_MORE if len(set(holds)) > 1 else max(holds, default=_Content.NO_NAME)


def _is_literal(node: Expr) -> bool:
    match kind_of(node):
        case "list":
            return all(map(_is_literal, node.list.elements))
        case "map":
            return all(_is_literal(entry.key) for entry in node.map.entries)
        case kind:
            return kind == "constant"


def functions() -> list["cel.FunctionDecl"]:
    """The functions that a rewritten expression calls."""
    from cel_expr_python import cel

    types = cel.Type
    kinds = [types.STRING, types.LIST, types.MAP, types.BYTES]
    kinds += [types.INT, types.UINT, types.DOUBLE, types.BOOL, types.NULL]
    as_person = [
        cel.Overload(f"person_{index}", types.DYN, [kind], impl=_as_person)
        for index, kind in enumerate(kinds)
    ]
    as_pattern = cel.Overload("pattern", types.STRING, [types.STRING], impl=_as_pattern)
    return [cel.FunctionDecl(_AS_PERSON, as_person), cel.FunctionDecl(_AS_PATTERN, [as_pattern])]


def _as_person(value: Any) -> Any:
    """A text, the texts in a list, or the keys of a map, each as a person's name."""
    if isinstance(value, str):
        return person(value)
    if isinstance(value, list):
        return list(map(_as_person, value))
    if not isinstance(value, dict):
        return value
    entries: dict[Any, Any] = {}
    for key, item in value.items():
        if entries.setdefault(_as_person(key), item) != item:
            raise ValueError("a map has different values for two spellings of one name")
    return entries


def _as_pattern(pattern: str) -> str:
    """Case-insensitive. ASCII is left to `(?i)`, since lowering \\D would change its meaning."""
    composed = normalize("NFC", pattern)
    return "(?i)" + re.sub(r"[^\x00-\x7f]", lambda found: re.escape(person(found[0])), composed)
