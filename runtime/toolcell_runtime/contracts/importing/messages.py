"""Chooses protobuf messages and field types for JSON Schemas of draft 2020-12.

Each keyword ends up in exactly one place: a type, a comment, or the schema that an option keeps.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolcell_runtime.contracts.importing.drafts import BadSchema, Definitions
from toolcell_runtime.contracts.importing.naming import Names, camel_case, snake_case
from toolcell_runtime.contracts.subschemas import ANNOTATIONS, DEFINITIONS, Schema

VALUE = "google.protobuf.Value"
STRUCT = "google.protobuf.Struct"
LIST = "google.protobuf.ListValue"

_SCALARS = {"string": "string", "integer": "int64", "number": "double", "boolean": "bool"}
_TYPE_OF = {str: "string", int: "integer", bool: "boolean"}
_ALTERNATIVES = ("allOf", "anyOf", "oneOf")
_LOOKS_AT_NULL = {*_ALTERNATIVES, "not", "if", "$ref", "const"}
_MERGEABLE = ANNOTATIONS | {"type", "properties", "required"}
# Deeper objects are kept as schemas. JSON itself may be 32 levels deep.
_MAX_MESSAGE_DEPTH = 24
_MAX_REFERENCE_DEPTH = 32
# A few definitions that each refer to the next several times can stand for billions of schemas.
_MAX_VISITS = 100_000


@dataclass(eq=False)
class ProtoField:
    name: str
    type: str
    label: str = ""
    """Empty, "repeated" or "map"."""
    json_name: str = ""
    description: str = ""
    required: bool = False
    nullable: bool = False
    sensitive: bool = False
    others: bool = False
    schema: Schema = field(default_factory=dict)
    number: int = 0
    message: "ProtoMessage | None" = None


@dataclass(eq=False)
class ProtoMessage:
    name: str
    description: str = ""
    fields: list[ProtoField] = field(default_factory=list)
    schema: Schema = field(default_factory=dict)
    reserved: list[int] = field(default_factory=list)


class _Type(NamedTuple):
    name: str
    kept: Schema
    label: str = ""
    message: ProtoMessage | None = None


class MessageBuilder:
    """Builds the messages of one file. A definition of an object is one shared message."""

    def __init__(self, definitions: Definitions, names: Names) -> None:
        self._definitions = definitions
        self._names = names
        self.shared: dict[str, ProtoMessage] = {}
        self._inlining: list[str] = []
        self._depth = self._visits = 0

    def root(self, schema: Schema, name: str, *, is_closed: bool) -> ProtoMessage:
        """With `is_closed`, unknown properties are refused unless the schema speaks of them."""
        self._inlining, self._depth, self._visits = [], 0, 0
        schema = self._expanded(_without_null(schema)[0])
        if _type_of(schema) not in ("object", ""):
            raise BadSchema("its arguments and its result must each be a JSON object")
        is_silent = not schema.keys() - _MERGEABLE
        # Rules and strict modes can reach only what has a field.
        if further := self._properties_of_alternatives(schema):
            schema["properties"] = schema.get("properties", {}) | {each: {} for each in further}
        if is_closed and is_silent and "properties" in schema:
            undeclared = [
                each for each in schema.get("required", ()) if each not in schema["properties"]
            ]
            schema["properties"] = schema["properties"] | {each: {} for each in undeclared}
            schema["additionalProperties"] = False
        schema.pop("description", None)
        return self._fill(ProtoMessage(self._names.take(name)), schema)

    def _properties_of_alternatives(self, schema: Schema) -> list[str]:
        if {"additionalProperties", "unevaluatedProperties"} & schema.keys():
            return []
        branches = [self._expanded(each) for key in _ALTERNATIVES for each in schema.get(key, ())]
        names = (name for branch in branches for name in branch.get("properties", ()))
        return [name for name in names if name not in schema.get("properties", ())]

    def _fill(self, message: ProtoMessage, schema: Schema) -> ProtoMessage:
        kept = {key: value for key, value in schema.items() if key != "type"}
        message.description = kept.pop("description", "")
        properties, required = dict(kept.pop("properties", {})), kept.pop("required", [])
        if "additionalProperties" not in kept and "unevaluatedProperties" not in kept:
            properties |= {name: {} for name in required if name not in properties}
        if missing := [name for name in required if name not in properties]:
            kept["required"] = missing
        if "" in properties:
            raise BadSchema("a property has an empty name")
        if re.search("[\ud800-\udfff]", "".join(properties)):
            raise BadSchema("a property's name is not valid Unicode")
        # protoc refuses two names that differ only in their underscores.
        names = Names(lambda name: name.replace("_", ""))
        own = {name: names.take(name) for name in properties if name == snake_case(name)}
        self._depth += 1
        for name, each in properties.items():
            made = self._field(own.get(name) or names.take(snake_case(name)), each, message.name)
            made.json_name, made.required = name, name in required
            message.fields.append(made)
        self._depth -= 1
        if kept.get("additionalProperties") is False and "patternProperties" not in kept:
            del kept["additionalProperties"]
        else:
            message.fields.append(ProtoField(names.take("other_fields"), STRUCT, others=True))
        message.schema = kept
        return message

    def _field(self, name: str, given: Schema, owner: str) -> ProtoField:
        schema, nullable = _without_null(given)
        description = schema.pop("description", "")
        hint = owner.removesuffix("Request") + camel_case(name)
        chosen = self._type(schema, hint)
        if chosen.name == VALUE and not chosen.label:
            # A Value has a null of its own, so the schema stays whole.
            chosen, nullable = _Type(VALUE, dict(given)), self._may_be_null(given)
        kept = dict(chosen.kept)
        inherited = kept.pop("description", "")
        return ProtoField(
            name,
            chosen.name,
            chosen.label,
            description="\n".join(dict.fromkeys(filter(None, [description, inherited]))),
            nullable=nullable,
            sensitive=kept.get("format") == "password",
            schema=kept,
            message=chosen.message,
        )

    def _type(self, given: Schema, hint: str, *, is_item: bool = False) -> _Type:
        """An item of a list or a map cannot itself be repeated."""
        self._count_visit()
        schema = _unwrapped(given)
        if "$ref" in schema and not schema.keys() - ANNOTATIONS - {"$ref"}:
            return self._referred(schema, is_item)
        schema = self._merged(schema)
        kind = _type_of(schema)
        kept = {key: value for key, value in schema.items() if key != "type"}
        if kind in _SCALARS:
            return _Type(_SCALARS[kind], kept)
        if kind == "array":
            if is_item or "prefixItems" in kept or not isinstance(kept.get("items"), dict):
                return _Type(LIST, kept)
            return self._container("repeated", "items", kept, hint)
        if kind != "object":
            return _Type(VALUE, given)
        if self._is_message(schema):
            return _message_type(self._fill(ProtoMessage(self._names.take(hint)), schema), {})
        values = kept.get("additionalProperties")
        if is_item or not values or values is True or {"properties", "patternProperties"} & {*kept}:
            if values in (True, {}):
                del kept["additionalProperties"]
            return _Type(STRUCT, kept)
        return self._container("map", "additionalProperties", kept, hint)

    def _container(self, label: str, keyword: str, kept: Schema, hint: str) -> _Type:
        item = self._type(kept.pop(keyword), f"{hint}Item", is_item=True)
        return item._replace(label=label, kept=kept | ({keyword: item.kept} if item.kept else {}))

    def _referred(self, schema: Schema, is_item: bool) -> _Type:
        name = schema["$ref"].removeprefix(DEFINITIONS)
        notes = {key: value for key, value in schema.items() if key != "$ref"}
        if name in self.shared:
            return _message_type(self.shared[name], notes)
        if name in self._inlining or len(self._inlining) > _MAX_REFERENCE_DEPTH:
            return _Type(VALUE, schema)
        target = self._merged(self._definitions[name])
        if self._is_message(target):
            self.shared[name] = message = ProtoMessage(self._names.take(name))
            return _message_type(self._fill(message, target), notes)
        self._inlining.append(name)
        inlined = self._type(target | notes, name, is_item=is_item)
        self._inlining.pop()
        return _Type(VALUE, schema) if inlined.name == VALUE and not inlined.label else inlined

    def _count_visit(self) -> None:
        self._visits += 1
        if self._visits > _MAX_VISITS:
            raise BadSchema(
                f"its schema has over {_MAX_VISITS:,} parts once its $refs are followed"
            )

    def _is_message(self, schema: Schema) -> bool:
        has_fields = bool(schema.get("properties")) and self._depth < _MAX_MESSAGE_DEPTH
        return has_fields and _type_of(schema) == "object"

    def _expanded(self, schema: Schema, depth: int = 0) -> Schema:
        """The schema, with a lone $ref replaced by its target."""
        self._count_visit()
        schema = _unwrapped(schema)
        if depth > _MAX_REFERENCE_DEPTH:
            return schema
        if "$ref" in schema and not schema.keys() - ANNOTATIONS - {"$ref"}:
            target = self._definitions[schema.pop("$ref").removeprefix(DEFINITIONS)]
            return self._expanded(target | schema, depth + 1)
        return self._merged(schema, depth)

    def _merged(self, schema: Schema, depth: int = 0) -> Schema:
        """An allOf of plain objects, which is how OpenAPI spells inheritance, as one object."""
        if "allOf" not in schema:
            return schema
        own = {key: value for key, value in schema.items() if key != "allOf"}
        parts = [*(self._expanded(each, depth + 4) for each in schema["allOf"]), own]
        types = {_type_of(each) for each in parts} - {""}
        if types != {"object"} or any(each.keys() - _MERGEABLE for each in parts):
            return schema
        properties: dict[str, Schema] = {}
        for part in parts:
            for name, each in part.get("properties", {}).items():
                earlier = properties.get(name, each)
                properties[name] = each if earlier == each else {"allOf": [earlier, each]}
        required = dict.fromkeys(name for each in parts for name in each.get("required", ()))
        return own | {"type": "object", "properties": properties, "required": [*required]}

    def _may_be_null(self, schema: Schema, depth: int = 0) -> bool:
        """False only if null is surely refused."""
        self._count_visit()
        if depth > 4:
            return True
        if "null" not in _types(schema.get("type", "null")):
            return False
        if None not in schema.get("enum", [None]) or schema.get("const") is not None:
            return False
        needed = list(schema.get("allOf", ()))
        if "$ref" in schema:
            needed.append(self._definitions[schema["$ref"].removeprefix(DEFINITIONS)])
        groups = [[each] for each in needed] + [
            schema[k] for k in ("anyOf", "oneOf") if k in schema
        ]
        return all(any(self._may_be_null(each, depth + 1) for each in group) for group in groups)


def _message_type(message: ProtoMessage, kept: Schema) -> _Type:
    return _Type(message.name, kept, message=message)


def _types(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value]


def _type_of(schema: Schema) -> str:
    """Its one type, "several", or "" if it names none. Many schemas only imply theirs."""
    if "type" in schema:
        return "several" if isinstance(schema["type"], list) else schema["type"]
    choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
    if len(types := {type(each) for each in choices}) == 1:
        return _TYPE_OF.get(types.pop(), "")
    return "object" if "properties" in schema and not choices else ""


def _unwrapped(schema: Schema) -> Schema:
    """A copy without any allOf, anyOf or oneOf that has a single member and nothing beside it."""
    for keyword in _ALTERNATIVES:
        if len(schema.get(keyword, ())) == 1 and not schema.keys() - ANNOTATIONS - {keyword}:
            notes = {key: value for key, value in schema.items() if key != keyword}
            return _unwrapped(schema[keyword][0] | notes)
    return dict(schema)


def _without_null(given: Schema) -> tuple[Schema, bool]:
    """Splits "X or null" into X and True. Any other schema comes back with False."""
    schema = _unwrapped(given)
    for keyword in ("anyOf", "oneOf"):
        branches = schema.get(keyword, ())
        others = [each for each in branches if each.get("type") != "null"]
        if len(branches) == 2 and len(others) == 1 and not schema.keys() - ANNOTATIONS - {keyword}:
            del schema[keyword]
            return _without_null(others[0] | schema)[0], True
    types = _types(schema.get("type"))
    if len(types) == 2 and "null" in types and not schema.keys() & _LOOKS_AT_NULL:
        schema["type"] = next(each for each in types if each != "null")
        nullable = None in schema.get("enum", [None])
        if "enum" in schema:
            schema["enum"] = [each for each in schema["enum"] if each is not None]
        return schema, nullable
    return schema, False
