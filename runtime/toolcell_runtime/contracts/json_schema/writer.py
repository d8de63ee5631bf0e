"""Writes a shape as JSON Schema."""

import json
from collections import Counter
from typing import Any

from toolcell.v1 import runtime_pb2
from toolcell_runtime.contracts.json_schema.dialects import OPENAI_STRICT, STRICT
from toolcell_runtime.contracts.json_schema.keywords import Annotations
from toolcell_runtime.contracts.scalars import DURATION, KINDS
from toolcell_runtime.contracts.shapes import (
    ABSENT,
    Choice,
    Field,
    Free,
    JsonText,
    ListOf,
    MapOf,
    Record,
    Scalar,
    Shape,
    element,
    records_in,
)
from toolcell_runtime.contracts.validation.decoder import wanted
from toolcell_runtime.contracts.validation.violations import quote

Schema = dict[str, Any]

PLAIN = runtime_pb2.DIALECT_UNSPECIFIED
# Types that all hold each other would otherwise each repeat the lot.
_MAX_EXPLAINED_CHARACTERS = 100_000


def schema_of(root: Shape, dialect: int, *, is_result: bool = False) -> Schema:
    """`root` must already be adapted to the dialect."""
    return _Writer(root, dialect, is_result).document()


def compact(schema: Schema) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


class _Writer:
    def __init__(self, root: Shape, dialect: int, is_result: bool) -> None:
        self._root = root
        self._dialect = dialect
        self._is_result = is_result
        self._explained: dict[Record, int] = {}
        # Models follow inline schemas best, so only shared and recursive records are referred to.
        uses = Counter(element(f.shape) for each in records_in(root) for f in each.fields.values())
        uses[root] += 1
        self._names: dict[Record, str] = {}
        taken: Counter[str] = Counter()
        for record in records_in(root):
            if uses[record] > 1:
                name = record.name.rpartition(".")[2]
                taken[name] += 1
                self._names[record] = name if taken[name] == 1 else f"{name}-{taken[name]}"

    def document(self) -> Schema:
        root = self._root
        if not isinstance(root, Record):
            return self._schema(root)
        # The request's comment is for programmers; the tool's own description covers it.
        schema = self._record(root, "")
        if self._names:
            schema["$defs"] = {
                name: self._record(record, record.description)
                for record, name in self._names.items()
            }
        return schema

    def _record(self, record: Record, description: str) -> Schema:
        said = Annotations(self._dialect)
        said.add_custom(record.rules)
        properties = {}
        for name, field in record.fields.items():
            schema = self._field(field)
            # Strict modes allow nothing beside a $ref.
            if self._dialect in STRICT and "$ref" in schema and "description" in schema:
                said.notes.append(f"{name}: {schema.pop('description')}")
            properties[name] = schema
        for oneof in record.oneofs:
            amount = "exactly" if oneof.required else "at most"
            said.notes.append(f"Set {amount} one of: {', '.join(oneof.names)}.")
            # Providers refuse combinators at the root, so only the plain dialect has this.
            if oneof.is_declared and self._dialect == PLAIN:
                for name in oneof.names:
                    others = {other: False for other in oneof.names if other != name}
                    said.keywords.setdefault("dependentSchemas", {})[name] = {"properties": others}
        schema = {
            "type": "object",
            "properties": properties,
            "required": [name for name, field in record.fields.items() if self._is_listed(field)],
            "additionalProperties": False,
        }
        return _annotated(schema, description, said)

    def _is_listed(self, field: Field) -> bool:
        is_filled_in = self._is_result and field.fallback is not ABSENT
        return field.required or is_filled_in or self._dialect == OPENAI_STRICT

    def _field(self, field: Field) -> Schema:
        shape = field.shape
        schema = self._schema(shape)
        said = Annotations(self._dialect)
        if isinstance(shape, Record):
            said.add_custom(field.rules)
        if field.required and field.rules.get("required") and not field.has_presence:
            _forbid_zero(shape, schema, said)
        if field.has_presence and field.fallback is not ABSENT and not field.sensitive:
            said.add("default", field.fallback, in_words=isinstance(shape, JsonText))
        if self._dialect == OPENAI_STRICT and not field.required:
            schema = _nullable(schema)
        return _annotated(schema, field.description, said)

    def _schema(self, shape: Shape) -> Schema:
        said = Annotations(self._dialect)
        schema: Schema
        match shape:
            case Record() if shape in self._names:
                return {"$ref": f"#/$defs/{self._names[shape]}"}
            case Record():
                return self._record(shape, shape.description)
            case Scalar():
                schema = self._scalar(shape, said)
            case Choice():
                schema = _choice(shape, said)
            case Free():
                schema = {"type": shape.json_type} if shape.json_type else {}
                if shape.json_type == "array":
                    schema["items"] = {}
                said.add_custom(shape.rules)
            case ListOf():
                schema = {"type": "array", "items": self._schema(shape.item)}
                said.add_rules("repeated", shape.rules)
            case MapOf():
                schema = self._map(shape, said)
            case JsonText():
                schema = {"type": "string"}
                said.notes.append(f"{wanted(shape)[0].upper()}{wanted(shape)[1:]}.")
                if isinstance(shape.item, Record):
                    said.notes.append(self._explain(shape.item))
        return _annotated(schema, "", said)

    def _explain(self, record: Record) -> str:
        name = record.name.rpartition(".")[2]
        if record in self._explained:
            return f"It follows the schema of {name}, given earlier."
        if sum(self._explained.values()) > _MAX_EXPLAINED_CHARACTERS:
            return f"It is a {name}."
        schema = compact(schema_of(record, PLAIN))
        self._explained[record] = len(schema)
        return f"It follows the schema of {name}: {schema}"

    def _scalar(self, shape: Scalar, said: Annotations) -> Schema:
        kind = shape.kind
        schema: Schema = {"type": KINDS[kind].json_type}
        if kind == "timestamp":
            said.add("format", "date-time")
        elif kind in ("bytes", "duration", "field_mask"):
            said.notes.append(f"Written as {KINDS[kind].wanted}.")
        if kind == "duration" and self._dialect not in STRICT:
            said.add("pattern", DURATION)
        if kind == "bytes" and self._dialect not in STRICT:
            schema["contentEncoding"] = "base64"
        if kind.startswith(("uint", "fixed")) and not {"gt", "gte"} & {*shape.rules.get(kind, ())}:
            said.add("gte", 0)
        said.add_rules(kind, shape.rules)
        return schema

    def _map(self, shape: MapOf, said: Annotations) -> Schema:
        key: Schema = {"type": "string"}
        if shape.key.kind == "string":
            key = self._schema(shape.key)
        else:
            spelling = '"true" or "false"' if shape.key.kind == "bool" else "an integer in decimal"
            said.notes.append(f"Each key is {spelling}.")
        item = self._schema(shape.item)
        said.add_rules("map", shape.rules)
        if shape.as_pairs:
            pair = {
                "type": "object",
                "properties": {"key": key, "value": item},
                "required": ["key", "value"],
                "additionalProperties": False,
            }
            return {"type": "array", "items": pair}
        names = {"propertyNames": key} if len(key) > 1 else {}
        return {"type": "object", "additionalProperties": item, **names}


def _choice(shape: Choice, said: Annotations) -> Schema:
    rules = shape.rules.get("enum", {})
    allowed = [rules["const"]] if "const" in rules else rules.get("in", shape.names)
    # The rules pass a zero, so it stays a choice.
    exempt = [0] if "ignore" in shape.rules else []
    names = [
        name
        for name, number in shape.numbers.items()
        if number in exempt or (number in allowed and number not in rules.get("not_in", ()))
    ]
    said.notes += [f"{name}: {shape.comments[name]}" for name in names if shape.comments[name]]
    if examples := [shape.names[each] for each in rules.get("example", ()) if each in shape.names]:
        said.add("example", examples)
    said.add_custom(shape.rules)
    return {"type": "string", "enum": names}


def _forbid_zero(shape: Shape, schema: Schema, said: Annotations) -> None:
    """On a field without presence, protovalidate's `required` refuses the zero value."""
    match shape:
        case ListOf() if "minItems" not in schema:
            said.add("min_items", 1)
        case MapOf() if "minProperties" not in schema:
            said.add("min_pairs", 1)
        case Scalar(kind="string" | "bytes"):
            if "minLength" not in schema:
                said.add("not_empty", 1)
        case Scalar():
            said.notes.append(f"Not {quote(KINDS[shape.kind].zero)}.")
        case Choice() if not shape.unspecified:
            schema["enum"] = [name for name in schema["enum"] if shape.numbers[name]]


def _nullable(schema: Schema) -> Schema:
    if schema.get("type") in (None, "object", "array") or "enum" in schema:
        description = {"description": schema.pop("description")} if "description" in schema else {}
        return {"anyOf": [schema, {"type": "null"}], **description}
    return schema | {"type": [schema["type"], "null"]}


def _annotated(schema: Schema, description: str, said: Annotations) -> Schema:
    text = "\n".join(filter(None, [description, schema.get("description"), *said.notes]))
    return schema | said.keywords | ({"description": text} if text else {})
