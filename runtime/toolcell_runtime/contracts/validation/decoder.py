"""Reads JSON against a shape, in one pass, into plain values.

Nothing is rounded and nothing is ignored. A value that does not fit is noted and replaced by
ABSENT, so that one error can list every fault.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from toolcell_runtime.contracts.names import nearest
from toolcell_runtime.contracts.scalars import (
    KINDS,
    SAFE_INTEGER,
    VERBATIM_READERS,
    BadValue,
    read_double,
)
from toolcell_runtime.contracts.shapes import (
    ABSENT,
    MAX_DEPTH,
    AnyJson,
    EnumShape,
    Field,
    JsonText,
    ListOf,
    MapOf,
    Record,
    Scalar,
    Shape,
    holds_null,
)
from toolcell_runtime.contracts.validation.json_parser import TOO_DEEP, parse
from toolcell_runtime.contracts.validation.violations import MAX_VIOLATIONS, Path, describe, quote
from toolcell_runtime.core.limits import MAX_ARGUMENT_BYTES

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_MAX_LISTED = 30
_MAX_FIELD_VISITS = 20_000_000


class LimitExceeded(Exception):
    """Decoding stopped at a limit, which the message names."""


class Decoder:
    """Decodes one JSON value, collecting its faults and the paths of its sensitive fields."""

    def __init__(
        self,
        *,
        null_is_absent: bool = False,
        any_case: bool = False,
        unquote: bool = False,
        proto_json: bool = False,
        has_secrets: bool = False,
        verbatim: bool = False,
        keep_null: bool = True,
        is_result: bool = False,
    ) -> None:
        self._verbatim = verbatim
        self._keep_null = keep_null
        self._is_result = is_result
        self._null_is_absent = null_is_absent
        self._any_case = any_case
        self._unquote = unquote
        self._proto_json = proto_json
        self._has_secrets = has_secrets
        self._path: list[str | int] = []
        self._in_secret = False
        # Filling in omitted fields must not turn a small input into a huge one.
        self._bytes_left = MAX_ARGUMENT_BYTES
        # Nor must a type with thousands of fields turn a list of `{}` into hours of work.
        self._visits = 0
        self.faults: list[tuple[Path, str]] = []
        self.sensitive: list[Path] = []

    def read(self, shape: Shape, value: Any) -> Any:
        try:
            if self._unquote and type(value) is str and not takes_text(shape):
                return _READERS[type(shape)](self, shape, _unquoted(value))
            return _READERS[type(shape)](self, shape, value)
        except BadValue as error:
            # Text given in place of a message may well hold that message's secrets.
            hidden = self._in_secret or (
                self._has_secrets and not isinstance(shape, Scalar | EnumShape)
            )
            given = describe(value, hidden=hidden)
            return self._fault(f"got {given}, expected {str(error) or expected(shape)}")

    def _at(self, step: str | int, shape: Shape, value: Any) -> Any:
        self._path.append(step)
        result = self.read(shape, value)
        self._path.pop()
        return result

    def _fault(self, message: str, *steps: str | int) -> Any:
        if len(self.faults) >= MAX_VIOLATIONS:
            raise LimitExceeded(f"Only the first {MAX_VIOLATIONS} faults are listed.")
        self.faults.append(((*self._path, *steps), message))
        return ABSENT

    def _enter(self, value: Any, python_type: type) -> None:
        if type(value) is not python_type:
            raise BadValue
        if len(self._path) >= MAX_DEPTH:
            raise LimitExceeded(f"The JSON {TOO_DEEP}.")

    def _scalar(self, shape: Scalar, value: Any) -> Any:
        kind = shape.kind
        if type(value) is str and self._proto_json and kind.endswith("64"):
            value = int(value) if _INTEGER.fullmatch(value) else value
        return self._scalar_reader(kind)(value)

    def _scalar_reader(self, kind: str) -> Callable[[Any], Any]:
        return (self._verbatim and VERBATIM_READERS.get(kind)) or KINDS[kind].read

    def _enum(self, shape: EnumShape, value: Any) -> str:
        if type(value) is not str:
            raise BadValue
        if value in shape.numbers:
            return shape.canonical[value]
        alike = [name for name in shape.numbers if self._any_case and name.lower() == value.lower()]
        if len(alike) != 1:
            raise BadValue
        return shape.canonical[alike[0]]

    def _any_json(self, shape: AnyJson, value: Any) -> Any:
        kind = type(value)
        if shape.json_type and kind is not (dict if shape.json_type == "object" else list):
            raise BadValue
        if kind is dict:
            self._enter(value, dict)
            return {key: self._at(key, _ANY, item) for key, item in value.items()}
        if kind is list:
            self._enter(value, list)
            return [self._at(position, _ANY, item) for position, item in enumerate(value)]
        if kind is Decimal or kind is float:
            return read_double(value)
        if kind is int and abs(value) > SAFE_INTEGER and not self._verbatim:
            try:
                read_double(value)
            except BadValue:
                raise BadValue("a string, as a Struct would round an integer this large") from None
        return value

    def _list(self, shape: ListOf, value: Any) -> list[Any]:
        self._enter(value, list)
        item = shape.item
        if isinstance(item, Scalar) and item.kind != "bytes":
            try:
                return list(map(self._scalar_reader(item.kind), value))
            except BadValue:
                pass  # The slower loop below reports which item it is.
        return [self._at(position, item, each) for position, each in enumerate(value)]

    def _map(self, shape: MapOf, value: Any) -> dict[str, Any]:
        self._enter(value, list if shape.as_pairs else dict)
        entries = {}
        for key, item in map(_pair, value) if shape.as_pairs else value.items():
            if key in entries:
                self._fault("this key is given twice", key)
            elif not _is_key(shape.key.kind, key):
                self._fault(f"expected a key that spells a valid {shape.key.kind}", key)
            else:
                entries[key] = self._at(key, shape.item, item)
        return entries if self._verbatim else dict(sorted(entries.items()))

    def _json_text(self, shape: JsonText, value: Any) -> Any:
        if type(value) is not str:
            raise BadValue
        try:
            inner = parse(value.encode(), has_secrets=self._has_secrets)
        except BadValue as error:
            return self._fault(f"the text in this string {error}")
        return self.read(shape.item, inner)

    def _record(self, shape: Record, value: Any) -> dict[str, Any]:
        self._enter(value, dict)
        self._visits += len(shape.fields)
        if self._visits > _MAX_FIELD_VISITS:
            raise LimitExceeded(
                "The JSON's objects have over 20 million fields, with those left out."
            )
        plain = {}
        if not value.keys() <= shape.fields.keys():
            if shape.others:
                plain = self._others(shape, value)
            else:
                value = self._known_fields(shape, value)
        for name, field in shape.fields.items():
            given = value.get(name, ABSENT)
            if given is ABSENT or (self._null_is_absent and self._means_absent(field, given)):
                if field.required:
                    self._fault(f"is required, expected {expected(field.shape)}", name)
                elif field.when_omitted is not ABSENT:
                    plain[name] = self._fill_omitted(field)
            elif given is None and field.nullable:
                plain[name] = None
            elif field.sensitive and not self._in_secret:
                self.sensitive.append((*self._path, name))
                self._in_secret = True
                plain[name] = self._at(name, field.shape, given)
                self._in_secret = False
            else:
                plain[name] = self._at(name, field.shape, given)
        for oneof in shape.oneofs:
            self._visits += len(oneof.names) + 1
            count = sum(name in plain for name in oneof.names)
            if oneof.is_declared and (count > 1 or (oneof.required and not count)):
                amount = "exactly" if oneof.required else "at most"
                self._fault(f"got {count} of {', '.join(oneof.names)}, expected {amount} one")
        if self._verbatim:
            return {name: plain[name] for name in value if name in plain} | plain
        return plain

    def _others(self, shape: Record, value: dict[str, Any]) -> dict[str, Any]:
        """The properties that have no field.

        Some JSON readers ignore letter case, so an argument that is a field's name in another case
        could reach the field without passing its rules.
        """
        folded = {} if self._is_result else {_fold(name): name for name in shape.fields}
        others = {}
        for key, item in value.items():
            if key in shape.fields:
                continue
            if meant := folded.get(_fold(key)):
                self._fault(f"no such field. Did you mean {meant}?", key)
            else:
                others[key] = self._at(key, _ANY, item)
        return others

    def _means_absent(self, field: Field, given: Any) -> bool:
        shape = field.shape
        if given is None and field.nullable:
            return not (self._keep_null or field.required)
        if given is None:
            return self._verbatim or not holds_null(shape)
        return isinstance(shape, EnumShape) and bool(given) and given == shape.unspecified

    def _fill_omitted(self, field: Field) -> Any:
        when_omitted = field.when_omitted
        self._bytes_left -= len(field.name) + 4 + len(str(when_omitted))
        if self._bytes_left < 0:
            raise LimitExceeded("The JSON is over 8 MiB once the fields left out are filled in.")
        # A zero that nobody gave is no secret, but a default that the contract declares may be.
        if field.sensitive and when_omitted and not self._in_secret:
            self.sensitive.append((*self._path, field.name))
        return when_omitted.copy() if isinstance(when_omitted, list | dict) else when_omitted

    def _known_fields(self, shape: Record, value: dict[str, Any]) -> dict[str, Any]:
        aliases = {each.json_name: each.name for each in shape.fields.values() if self._proto_json}
        known = {}
        for key, item in value.items():
            name = key if key in shape.fields else aliases.get(key)
            if name is None:
                self._fault(f"no such field. {_suggestion(key, list(shape.fields))}", key)
            elif name in known:
                self._fault("is given twice", name)
            else:
                known[name] = item
        return known


_ANY = AnyJson("", {})
_READERS: dict[type, Any] = {
    Scalar: Decoder._scalar,
    EnumShape: Decoder._enum,
    AnyJson: Decoder._any_json,
    ListOf: Decoder._list,
    MapOf: Decoder._map,
    JsonText: Decoder._json_text,
    Record: Decoder._record,
}


def takes_text(shape: Shape) -> bool:
    """Whether a string is itself a value of this shape, and so must never be parsed."""
    if isinstance(shape, Scalar):
        return KINDS[shape.kind].json_type == "string"
    return isinstance(shape, EnumShape | JsonText) or holds_null(shape)


def _fold(name: str) -> str:
    return name.upper().casefold()


def _unquoted(text: str) -> Any:
    try:
        return parse(text.encode(), has_secrets=True)
    except BadValue:
        # The caller is told what type the field wants, since the text may not be meant as JSON.
        raise BadValue from None


def expected(shape: Shape) -> str:
    match shape:
        case Scalar():
            return KINDS[shape.kind].expected
        case EnumShape():
            return f"one of {_listed([quote(name) for name in shape.numbers])}"
        case JsonText():
            return f"a string that holds {expected(shape.item)} as JSON"
        case MapOf(as_pairs=True):
            return 'a list of {"key": string, "value": ...} objects'
        case ListOf() | AnyJson(json_type="array"):
            return "a list"
        case AnyJson(json_type=""):
            return "any value"
    return "an object"


def _listed(names: list[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def _suggestion(key: str, names: list[str]) -> str:
    if close := nearest(key, names):
        return f"Did you mean {' or '.join(close)}?"
    return f"The fields are {_listed(names)}." if names else "There are no fields."


def _pair(entry: Any) -> tuple[str, Any]:
    if type(entry) is dict and entry.keys() == {"key", "value"} and type(entry["key"]) is str:
        return entry["key"], entry["value"]
    raise BadValue


def _is_key(kind: str, key: str) -> bool:
    if kind in ("string", "bool"):
        return kind == "string" or key in ("true", "false")
    try:
        KINDS[kind].read(int(key) if _INTEGER.fullmatch(key) else key)
    except BadValue:
        return False
    return True
