"""A tool's request and response types, as plain data that the runtime can send to a sandbox.

An interface is {"request": NAME, "response": NAME, "messages": {NAME: {FIELD: Field}}}.
A Field is (Type, its camelCase name, its zero). The zero is what the runtime fills in for a caller
who leaves the field out, and is None if the field is required or can be absent.
A Type, which variables call `wire`, is (kind, detail):

    string, bool, bytes, int, float, timestamp, duration    None
    enum                                                    ({name: number}, the unspecified name)
    list                                                    the item's Type
    map                                                     (the key's Type, the item's Type)
    message                                                 its NAME
    json                                                    "object", "array", or "" for any value
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Type = tuple[str, Any]
    Fields = dict[str, tuple[Type, str, Any]]
    Messages = dict[str, Fields]

STRING = ("string", None)
JSON = ("json", "")


class Mismatch(Exception):
    """The handler does not fit its contract, so no call may be given to it."""


class BadValue(Exception):
    """One value cannot become the type that is wanted. The message never quotes the value."""

    def __init__(self, problem: str, *path: object) -> None:
        super().__init__(problem)
        self.path = list(path)

    def __str__(self) -> str:
        steps = (f".{step}" if str(step).isidentifier() else f"[{step!r}]" for step in self.path)
        return f"{''.join(steps).lstrip('.')}: {self.args[0]}".lstrip(": ")


def at(step: object, convert: Any, *values: Any) -> Any:
    """Converts one part of a value, and adds the part's name to the path of any error."""
    try:
        return convert(*values)
    except BadValue as error:
        error.path.insert(0, step)
        raise


def describe(wire: Type) -> str:
    kind, detail = wire
    if kind == "message":
        return f"the message {detail}"
    if kind == "json":
        return f"a JSON {detail or 'value'}"
    return f"an {kind}" if kind in ("int", "enum") else f"a {kind}".replace("a bytes", "bytes")


def enum_name(wire: Type, *spellings: object) -> str | None:
    """The one value of a protobuf enum that a Python enum's name or value, or a string, stands for.

    Letter case is ignored, as is the prefix that the values share: "miles" is UNIT_MILES.
    """
    numbers, unspecified = wire[1]
    names: list[str] = [*numbers, unspecified] if unspecified else [*numbers]
    prefix = names[0][: names[0].rfind("_") + 1]
    while not all(name.startswith(prefix) for name in names):
        prefix = prefix[: prefix.rfind("_", 0, -1) + 1]
    for spelling in spellings:
        if not isinstance(spelling, str):
            continue
        if spelling in names:
            return spelling
        wanted = spelling.upper().replace("-", "_").replace(" ", "_")
        found = [name for name in names if wanted in (name.upper(), name[len(prefix) :].upper())]
        if len(found) == 1:
            return found[0]
    return None
