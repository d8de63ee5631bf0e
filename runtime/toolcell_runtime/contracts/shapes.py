"""Shapes describe the JSON form of a message type. Schemas and the decoder both follow them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from toolcell_runtime.contracts.protos.options import Rules
from toolcell_runtime.contracts.subschemas import Schema

MAX_DEPTH = 32
"""Levels of JSON. A level of Struct is three messages deep, and protobuf parsers stop at 100."""

ABSENT: Any = object()


@dataclass(eq=False)
class Scalar:
    kind: str
    rules: Rules
    wrapped: bool = False


@dataclass(eq=False)
class EnumShape:
    """An enum. A zero named *_UNSPECIFIED cannot be chosen: it means that the field is omitted."""

    numbers: dict[str, int]
    names: dict[int, str]
    unspecified: str
    comments: dict[str, str]
    rules: Rules

    @cached_property
    def canonical(self) -> dict[str, str]:
        """For each name, the first with the same number, so that no alias can pass a rule."""
        first = {number: name for name, number in reversed(self.numbers.items())}
        return {name: first[number] for name, number in self.numbers.items()}


@dataclass(eq=False)
class AnyJson:
    """Struct, ListValue or Value."""

    json_type: Literal["object", "array", ""]
    rules: Rules


@dataclass(eq=False)
class ListOf:
    item: "Shape"
    rules: Rules


@dataclass(eq=False)
class MapOf:
    key: Scalar
    item: "Shape"
    rules: Rules
    as_pairs: bool = False


@dataclass(eq=False)
class JsonText:
    """A string that holds the plain JSON of what a dialect cannot express."""

    item: "Shape"


@dataclass(eq=False)
class Field:
    name: str
    """Its name in JSON, which in a verbatim tool may differ from `proto_name`."""
    proto_name: str
    json_name: str
    shape: "Shape"
    description: str
    rules: Rules
    has_presence: bool
    sensitive: bool
    required: bool = False
    # What the field holds when it is left out: its default, or its zero if it has no presence.
    when_omitted: Any = ABSENT
    nullable: bool = False
    schema: Schema = field(default_factory=dict)
    """JSON Schema keywords that apply besides the shape."""


@dataclass(eq=False)
class OneOf:
    names: list[str]
    required: bool
    # protovalidate's message-level kind counts a zero as unset, and is checked there.
    is_declared: bool = True


@dataclass(eq=False)
class Record:
    """A message: in JSON, an object with named fields."""

    name: str
    description: str
    rules: Rules
    fields: dict[str, Field] = field(default_factory=dict)
    oneofs: list[OneOf] = field(default_factory=list)
    verbatim: bool = False
    """Whether it belongs to a tool whose JSON passes as written. Only then is the rest set."""
    others: str = ""
    """The Struct field that holds the properties with no field, if such are allowed."""
    schema: Schema = field(default_factory=dict)
    """JSON Schema keywords that apply besides the fields."""
    definitions: Mapping[str, Schema] = field(default_factory=dict)
    """What this tool's schemas refer to."""

    @cached_property
    def by_proto_name(self) -> dict[str, Field]:
        return {each.proto_name: each for each in self.fields.values()}

    @property
    def expects_others(self) -> bool:
        """Whether its schema speaks of other properties, rather than just not forbidding them."""
        keywords = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf"}
        return bool(self.others and (not self.fields or keywords & self.schema.keys()))


Shape: TypeAlias = Scalar | EnumShape | AnyJson | ListOf | MapOf | JsonText | Record


def element(shape: Shape) -> Shape:
    """What a list or map holds; any other shape itself."""
    return shape.item if isinstance(shape, ListOf | MapOf) else shape


def holds_null(shape: Shape) -> bool:
    """Whether the shape is a Value, the one type that has a null of its own."""
    return isinstance(shape, AnyJson) and not shape.json_type


def records_in(shape: Shape) -> Iterator[Record]:
    """Each record that the shape is or holds, once."""
    seen: set[Record] = set()
    pending = [shape]
    while pending:
        record = element(pending.pop())
        if isinstance(record, Record) and record not in seen:
            seen.add(record)
            yield record
            pending += (each.shape for each in record.fields.values())
