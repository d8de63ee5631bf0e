"""The rules by which a handler's parameters, or a class's attributes, fit a message's fields.

`toolcell check` applies them to a handler's source, and a sandbox to what it has imported.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .interface import Fields

UNANNOTATED: Any = object


class Parameter:
    """A function's parameter, or a class's attribute, that one field fills."""

    def __init__(
        self, name: str, hint: Any = UNANNOTATED, default: Callable[[], Any] | None = None
    ) -> None:
        self.name = name
        self.hint = hint
        self.default = default
        self.keyword = name
        """The name to pass it by."""
        self.fill: Callable[[], Any] | None = None if default else lambda: None
        """Makes what to pass when the field is absent. If None, nothing is passed."""

    @property
    def is_required(self) -> bool:
        return bool(self.fill) and not self.default


class Signature:
    """The parameters of a function or class. `takes_others` means that it has **kwargs."""

    def __init__(self, owner: str, parameters: list[Parameter], *, takes_others: bool) -> None:
        self.owner = owner
        self.parameters = {each.name: each for each in parameters}
        self.takes_others = takes_others

    def unmatched_names(self, fields: Fields) -> Iterator[str]:
        """Each required parameter that no field fills, and each field that would be lost."""
        spare_fields = [name for name in fields if name not in self.parameters]
        spare = [each for each in self.parameters.values() if each.name not in fields]
        for each in spare:
            if each.is_required:
                hint = suggestion(each.name, spare_fields) or "Add the field, or give it a default."
                yield f"{self.owner} needs `{each.name}`, but no field has that name. {hint}"
        for name in () if self.takes_others else spare_fields:
            hint = suggestion(name, [each.name for each in spare]) or f"Add `{name}` to it."
            yield f"{self.owner} does not take the field `{name}`. {hint}"

    def lost_default(self, name: str, fields: Fields, default: Any, zero: Any) -> str:
        """Why this default could never apply, or "". `zero` is the field's, as it is passed."""
        (kind, _), _, _ = fields[name]
        if kind in ("list", "map"):
            # None is how Python spells a default that is an empty list.
            if default is None or (hasattr(default, "__len__") and not len(default)):
                return ""
            remedy = "Put it in a message of its own, which can be absent"
        elif default is not None and default == zero:
            return ""
        else:
            remedy = "Mark the field `optional`"
        return (
            f"{self.owner} has a default for `{name}` that would never be used: a caller who "
            f"leaves that field out cannot be told from one who sends {fields[name][2]!r}. "
            f"{remedy}, or remove the default."
        )


def suggestion(name: str, names: list[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, names, 1, cutoff=0)
    return f"The nearest is `{close[0]}`." if close else ""
