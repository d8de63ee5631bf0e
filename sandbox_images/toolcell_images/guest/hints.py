"""Plans how a field's JSON becomes the type that an annotation names, at any depth.

The standard library's types need nothing installed. pydantic, where the handler's image has it,
validates its own models and constraints, and makes any type that is not known here.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import types
import typing
from collections import abc
from datetime import timedelta
from typing import Any, get_args, get_origin

from . import classes, scalars
from .arguments import PLAIN_TYPES, check_names, keywords_reader, plain_reader, unchanged
from .interface import JSON, STRING, BadValue, Mismatch, at, describe, enum_name

if typing.TYPE_CHECKING:
    from .arguments import Reader
    from .interface import Fields, Messages, Type
    from .signatures import Signature

_UNIONS = (typing.Union, types.UnionType)
_KEY_MARKERS = (".Required", ".NotRequired", ".ReadOnly", ".Final")
_SCALARS = ("string", "int", "float", "bool")
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_JSON_TYPES: dict[type, Type] = {
    **{cls: (cls.__name__, None) for cls in (bool, int, float)},
    str: STRING,
    list: ("list", JSON),
    dict: ("map", (STRING, JSON)),
}


def unwrap(hint: Any) -> Any:
    """The type behind a NewType, an alias, a type variable or a marker such as NotRequired."""
    if hint is None:
        return type(None)
    if str(get_origin(hint)).endswith(_KEY_MARKERS):
        return unwrap(get_args(hint)[0])
    if isinstance(hint, dataclasses.InitVar):
        return unwrap(hint.type)
    if isinstance(hint, typing.TypeVar):
        return unwrap(hint.__bound__ or object)
    if type(hint).__name__ == "TypeAliasType":
        return object if hint.__name__ == "JsonValue" else unwrap(hint.__value__)
    if hint is typing.LiteralString:
        return str
    if hasattr(hint, "__supertype__"):
        return unwrap(hint.__supertype__)
    # A name that is still in quotes is where an alias refers to itself.
    return object if hint is Any or isinstance(hint, (str, typing.ForwardRef)) else hint


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, without None; for any other type, itself."""
    members = get_args(hint) if get_origin(hint) in _UNIONS else [hint]
    return [each for each in members if each is not type(None)]


class Planner:
    """Makes and caches one tool's readers: functions from a field's JSON to a Python value.

    Each method raises Mismatch if no value of the field could ever fit the annotation.
    """

    def __init__(self, messages: Messages, *, under_pydantic: bool = False) -> None:
        self._messages = messages
        self._under_pydantic = under_pydantic
        """Whether pydantic validates what is read, so that text and free JSON are left to it."""
        self._for_pydantic: Planner = (
            self if under_pydantic else Planner(messages, under_pydantic=True)
        )
        self._planned: dict[tuple[int, int], tuple[list[Reader], Type, Any]] = {}

    def reader(self, wire: Type, hint: Any) -> Reader:
        hint = unwrap(hint)
        if (key := (id(wire), id(hint))) not in self._planned:
            self._plan_and_cache(key, wire, hint, lambda: self._plan(wire, hint))
        return self._cached(key)

    def _plan_and_cache(
        self, key: tuple[int, int], wire: Type, hint: Any, plan: abc.Callable[[], Reader]
    ) -> None:
        made: list[Reader] = []
        self._planned[key] = made, wire, hint  # Holding both keeps their ids from being reused.
        try:
            made.append(plan())
        except Mismatch as mismatch:
            made.append(_rejecting_reader(str(mismatch)))
            del self._planned[key]
            raise

    def _cached(self, key: tuple[int, int]) -> Reader:
        made = self._planned[key][0]
        # A recursive type asks for its own reader before that is made.
        return made[0] if made else lambda value: made[0](value)

    def _plan(self, wire: Type, hint: Any) -> Reader:
        kind, origin = wire[0], get_origin(hint)
        cls = origin or hint
        if hint is object or (self._under_pydantic and kind in ("string", "json")):
            return plain_reader(wire, self._messages)
        if origin is typing.Annotated:
            return self._annotated(wire, hint)
        if kind == "json":
            return self._json(wire, hint)
        if origin in _UNIONS:
            return self._union(wire, alternatives(hint))
        if origin is typing.Literal:
            return _choice(wire, hint, get_args(hint))
        if isinstance(cls, type) and (reader := self._instance(wire, hint, cls)):
            return reader
        if kind == "message" and len(fields := self._messages[wire[1]]) == 1:
            return self._only_field(fields, hint)
        is_standard = getattr(cls, "__module__", "") in ("builtins", "datetime", "decimal", "uuid")
        if not is_standard and (validate := _pydantic_validator(hint)):
            read = self._reader_before_pydantic(wire)
            return read if self._under_pydantic else lambda value: validate(read(value))
        raise _mismatch(wire, hint)

    def _instance(self, wire: Type, hint: Any, cls: type) -> Reader | None:
        kind, detail = wire
        if issubclass(cls, enum.Enum):
            return _choice(wire, cls, list(cls))
        if getattr(cls, "__pydantic_root_model__", False):
            root = self._for_pydantic.reader(wire, cls.model_fields["root"].annotation)  # type: ignore[attr-defined]
            validate = _pydantic_validator(cls) or unchanged
            return lambda value: validate(root(value))
        fields = self._messages[detail] if kind == "message" else {}
        if signature := classes.signature_of_class(cls, fields):
            _fill_in_type_variables(signature, cls, get_args(hint))
            if kind == "map":
                return self._record_from_map(detail[1], cls, signature)
            if kind != "message":
                raise _mismatch(wire, hint)
            return self._record(fields, cls, signature)
        if kind == "enum" and cls is int:
            numbers: dict[str, int] = detail[0]
            return numbers.__getitem__
        if reader := scalars.reader_for(wire, cls) if cls is not str else None:
            return reader
        if kind == "list" and (cls in _COLLECTIONS or cls.__module__ == abc.__name__):
            return self._collection(detail, hint, cls)
        if kind in ("map", "message") and issubclass(cls, abc.Mapping):
            return self._mapping(wire, hint, cls)
        if cls is PLAIN_TYPES[kind] or (kind in ("int", "float") and cls.__module__ == "numbers"):
            return plain_reader(wire, self._messages)
        return None

    def _reader_before_pydantic(self, wire: Type) -> Reader:
        """pydantic does not read a Duration's "1.5s"."""
        read = scalars.reader_for(wire, timedelta) if wire[0] == "duration" else None
        return read or plain_reader(wire, self._messages)

    def _annotated(self, wire: Type, hint: Any) -> Reader:
        inner, *metadata = get_args(hint)
        is_checked = any(
            type(each).__module__.startswith(("pydantic", "annotated_types")) for each in metadata
        )
        validate = _pydantic_validator(hint) if is_checked else None
        if not validate:
            return self.reader(wire, inner)
        try:
            read = self._for_pydantic.reader(wire, inner)
        except Mismatch:
            if not any(hasattr(each, "func") for each in metadata):
                raise
            read = plain_reader(wire, self._messages)  # A validator of the handler's converts it.
        return read if self._under_pydantic else lambda value: validate(read(value))

    def _json(self, wire: Type, hint: Any) -> Reader:
        """Struct, ListValue or Value: the reader is chosen by what each call brings."""
        readers: dict[type, Reader] = {}
        possible: Any = {"object": [dict], "array": [list]}.get(wire[1], [*_JSON_TYPES])
        for cls in possible:
            try:
                readers[cls] = self.reader(_JSON_TYPES[cls], hint)
            except Mismatch:
                if len(possible) == 1:
                    raise
        members = get_args(hint) if get_origin(hint) in (*_UNIONS, typing.Literal) else [hint]
        if any(unwrap(each) in (type(None), object) for each in members):
            readers[type(None)] = unchanged
        if not readers:
            raise _mismatch(wire, hint)
        refuse = _rejecting_reader(f"is not a valid {_type_name(hint)}")
        return lambda value: readers.get(type(value), refuse)(value)

    def _union(self, wire: Type, members: list[Any]) -> Reader:
        if all(get_origin(each) is typing.Literal for each in members):
            options = [option for each in members for option in get_args(each)]
            return _choice(wire, members[0], options)
        if len(members) == 1:
            return self.reader(wire, members[0])
        if wire[0] in ("string", "int", "float") and PLAIN_TYPES[wire[0]] in members:
            return unchanged
        planned, problems = [], []
        for member in members:
            try:
                planned.append(self._member(wire, member))
            except Mismatch as mismatch:
                problems.append(str(mismatch))
        if not planned:
            raise Mismatch(" ".join(problems))

        def read(value: Any) -> Any:
            for reader in planned[:-1]:
                try:
                    return reader(value)
                except BadValue:
                    continue
            return planned[-1](value)

        return read

    def _member(self, wire: Type, hint: Any) -> Reader:
        """Each class in a union may have only some of a message's fields."""
        if wire[0] != "message":
            return self.reader(wire, hint)
        fields = self._messages[wire[1]]
        signature = classes.signature_of_class(hint, fields)
        if not signature or signature.takes_others:
            return self.reader(wire, hint)
        own = {name: each for name, each in fields.items() if name in signature.parameters}
        if (key := (id(wire), -id(hint))) not in self._planned:
            self._plan_and_cache(key, wire, hint, lambda: self._record(own, hint, signature))
        read = self._cached(key)
        zeros = {name: each[2] for name, each in fields.items() if name not in own}
        return lambda values: read(
            {name: each for name, each in values.items() if name in own or each != zeros[name]}
        )

    def _only_field(self, fields: Fields, hint: Any) -> Reader:
        """A message with one field stands for that field, as the wrapper of a list does."""
        ((name, (wire, _, _)),) = fields.items()
        read = self.reader(wire, hint)
        return lambda values: at(name, read, values[name]) if name in values else None

    def _collection(self, item: Type, hint: Any, cls: type) -> Reader | None:
        items = get_args(hint)
        if cls is tuple and items and items[-1] is not ...:
            readers = [self.reader(item, each) for each in items]

            def read_exactly(values: list[Any]) -> tuple[Any, ...]:
                if len(values) != len(readers):
                    raise BadValue(f"has {len(values)} items, and must have {len(readers)}")
                return tuple(at(n, readers[n], each) for n, each in enumerate(values))

            return read_exactly
        makers: list[Any] = [*_COLLECTIONS, iter]
        make = next((each for each in makers if isinstance(each([]), cls)), None)
        if not make:
            return None
        read = self.reader(item, items[0] if items else object)
        if read is unchanged:
            return unchanged if make is list else make
        return lambda values: make([at(n, read, each) for n, each in enumerate(values)])

    def _mapping(self, wire: Type, hint: Any, cls: type) -> Reader:
        key_hint, item_hint = (*get_args(hint), object, object)[:2]
        make = unchanged if issubclass(dict, cls) else cls
        if cls is collections.defaultdict:
            raise _mismatch(wire, hint)
        if wire[0] == "message":
            fields = self._messages[wire[1]]
            try:
                readers = {name: self.reader(each[0], item_hint) for name, each in fields.items()}
            except Mismatch:
                if len(fields) != 1:
                    raise
                return self._only_field(fields, hint)
            return lambda values: make({n: at(n, readers[n], each) for n, each in values.items()})
        key_wire, item_wire = wire[1]
        read_item = self.reader(item_wire, item_hint)
        # JSON's keys are text, whatever the map's own are.
        parse: Any = {"int": int, "bool": "true".__eq__}.get(key_wire[0], unchanged)
        if unwrap(key_hint) in (str, object):
            parse, key_wire = unchanged, STRING
        read_key = self.reader(key_wire, key_hint)

        def read(values: dict[str, Any]) -> Any:
            entries = {at(k, read_key, parse(k)): at(k, read_item, v) for k, v in values.items()}
            if len(entries) < len(values):
                raise BadValue(f"has two keys that are the same {_type_name(key_hint)}")
            return make(entries)

        return read

    def _record(self, fields: Fields, cls: Any, signature: Signature) -> Reader:
        check_names(signature, fields)
        validate = _pydantic_validator(cls) if classes.is_model(cls) else None
        plan = (self._for_pydantic if validate else self).reader
        read = keywords_reader(signature, fields, plan, self._messages)

        def make(values: dict[str, Any]) -> Any:
            keywords = read(values)
            try:
                return validate(keywords) if validate else cls(**keywords)
            except ValueError as error:
                raise _bad_value(error) from None

        return make

    def _record_from_map(self, item: Type, cls: Any, signature: Signature) -> Reader:
        """The keys of a map or a Struct are not in the contract, so each call's are checked."""
        keywords = {each.keyword for each in signature.parameters.values()}
        if classes.is_model(cls):  # Its keys are its aliases.
            signature = classes.signature_of_class(cls, keywords) or signature
        read = self._record(dict.fromkeys(signature.parameters, (item, "", None)), cls, signature)
        needed = [each.name for each in signature.parameters.values() if each.is_required]

        def check(values: dict[str, Any]) -> Any:
            for name in needed:
                if name not in values:
                    raise BadValue("is required", name)
            return read(values)

        return check


def _fill_in_type_variables(signature: Signature, cls: type, given: tuple[Any, ...]) -> None:
    """For Page[Order], an attribute of type list[T] is a list[Order]."""
    types_of = {each: given[n] for n, each in enumerate(_variables(cls)[: len(given)])}
    for parameter in signature.parameters.values() if types_of else ():
        hint = parameter.hint
        if isinstance(hint, typing.TypeVar):
            parameter.hint = types_of.get(hint, hint)
        elif get_origin(hint) and _variables(hint):
            parameter.hint = hint[tuple(types_of.get(each, each) for each in _variables(hint))]


def _variables(hint: Any) -> tuple[Any, ...]:
    return getattr(hint, "__parameters__", ())


def _choice(wire: Type, hint: Any, options: abc.Sequence[Any]) -> Reader:
    """The members of an Enum or the values of a Literal, by what the field holds for each."""
    found: dict[Any, Any] = {}
    if wire[0] == "enum":
        members = hint.__members__.items() if isinstance(hint, type) else [("", o) for o in options]  # type: ignore[attr-defined]
        for name, option in members:
            spellings = name or getattr(option, "name", ""), getattr(option, "value", option)
            found.setdefault(enum_name(wire, *spellings), option)
        if missing := [name for name in wire[1][0] if name not in found]:
            raise Mismatch(f"{_type_name(hint)} has nothing for {', '.join(missing)}. Add it.")
    else:
        kinds = (int, float) if wire[0] == "float" else (PLAIN_TYPES[wire[0]],)
        for option in options:
            if type(value := getattr(option, "value", option)) in kinds and wire[0] in _SCALARS:
                found[value] = option
        for option in options if wire[0] == "string" else ():
            if isinstance(option, enum.Enum):
                found.setdefault(option.name, option)
        if not found:
            raise _mismatch(wire, hint)
    listed = ", ".join(repr(getattr(option, "value", option)) for option in options[:30])

    def read(value: Any) -> Any:
        if value not in found:
            raise BadValue(f"is not one of {listed}")
        return found[value]

    return read


def _pydantic_validator(hint: Any) -> Reader | None:
    """None if the image has no pydantic 2, or pydantic does not know the type."""
    try:
        from pydantic import PydanticUserError, TypeAdapter
    except ImportError:
        return None
    try:
        adapter = TypeAdapter(hint)
    except PydanticUserError:
        return None
    if not getattr(adapter, "pydantic_complete", True):
        raise Mismatch(f"{_type_name(hint)} names a type that is not defined. Import it.")

    def validate(value: Any) -> Any:
        try:
            # A strict model would refuse the text of a UUID, which is the only way to send one.
            return adapter.validate_python(value, strict=False)
        except ValueError as error:
            raise _bad_value(error) from None

    return validate


def _bad_value(error: Any) -> BadValue:
    if not hasattr(error, "errors"):
        return BadValue(str(error))
    # pydantic's own text quotes the value, which may be sensitive.
    first = error.errors()[0]
    return BadValue(first["msg"], *first["loc"])


def _rejecting_reader(problem: str) -> Reader:
    def refuse(value: Any) -> Any:
        raise BadValue(problem)

    return refuse


def _mismatch(wire: Type, hint: Any) -> Mismatch:
    remedy = "Change the annotation or the field."
    return Mismatch(f"{describe(wire)} cannot be passed as {_type_name(hint)}. {remedy}")


def _type_name(hint: Any) -> str:
    return hint.__name__ if isinstance(hint, type) and not get_args(hint) else str(hint)
