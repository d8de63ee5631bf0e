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
    AnyJson,
    EnumShape,
    Field,
    JsonText,
    ListOf,
    MapOf,
    Record,
    Scalar,
    Shape,
    element,
    records_in,
)
from toolcell_runtime.contracts.validation.decoder import expected
from toolcell_runtime.contracts.validation.violations import quote

Schema = dict[str, Any]

PLAIN = runtime_pb2.DIALECT_UNSPECIFIED
# Types that all hold each other would otherwise each repeat the lot.
_MAX_EXPLAINED_CHARACTERS = 100_000


def schema_of(root: Record, dialect: int, *, is_result: bool = False) -> str:
    """The schema as compact JSON. `root` must already be adapted to the dialect."""
    schema = _Writer(root, dialect, is_result).document()
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


class _Writer:
    """Writes one schema document for a shape, in one dialect."""

    def __init__(self, root: Record, dialect: int, is_result: bool) -> None:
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
        # The request's comment is for programmers; the tool's own description covers it.
        schema = self._record(self._root, "")
        if self._names:
            schema["$defs"] = {
                name: self._record(record, record.description)
                for record, name in self._names.items()
            }
        return schema

    def _record(self, record: Record, description: str) -> Schema:
        annotations = Annotations(self._dialect)
        annotations.add_custom(record.rules)
        properties = {}
        for name, field in record.fields.items():
            schema = self._field(field)
            # Strict modes allow nothing beside a $ref.
            if self._dialect in STRICT and "$ref" in schema and "description" in schema:
                annotations.notes.append(f"{name}: {schema.pop('description')}")
            properties[name] = schema
        for oneof in record.oneofs:
            amount = "exactly" if oneof.required else "at most"
            annotations.notes.append(f"Set {amount} one of: {', '.join(oneof.names)}.")
            # Providers refuse combinators at the root, so only the plain dialect has this.
            if oneof.is_declared and self._dialect == PLAIN:
                for name in oneof.names:
                    others = {other: False for other in oneof.names if other != name}
                    annotations.keywords.setdefault("dependentSchemas", {})[name] = {
                        "properties": others
                    }
        schema = {
            "type": "object",
            "properties": properties,
            "required": [name for name, field in record.fields.items() if self._is_listed(field)],
            "additionalProperties": False,
        }
        return _annotated(schema, description, annotations)

    def _is_listed(self, field: Field) -> bool:
        is_filled_in = self._is_result and field.when_omitted is not ABSENT
        return field.required or is_filled_in or self._dialect == OPENAI_STRICT

    def _field(self, field: Field) -> Schema:
        shape = field.shape
        schema = self._schema(shape)
        annotations = Annotations(self._dialect)
        if isinstance(shape, Record):
            annotations.add_custom(field.rules)
        if field.required and field.rules.get("required") and not field.has_presence:
            _forbid_zero(shape, schema, annotations)
        if field.has_presence and field.when_omitted is not ABSENT and not field.sensitive:
            annotations.add("default", field.when_omitted, in_words=isinstance(shape, JsonText))
        if self._dialect == OPENAI_STRICT and not field.required:
            schema = _nullable(schema)
        return _annotated(schema, field.description, annotations)

    def _schema(self, shape: Shape) -> Schema:
        annotations = Annotations(self._dialect)
        schema: Schema
        match shape:
            case Record() if shape in self._names:
                return {"$ref": f"#/$defs/{self._names[shape]}"}
            case Record():
                return self._record(shape, shape.description)
            case Scalar():
                schema = self._scalar(shape, annotations)
            case EnumShape():
                schema = _enum(shape, annotations)
            case AnyJson():
                schema = {"type": shape.json_type} if shape.json_type else {}
                if shape.json_type == "array":
                    schema["items"] = {}
                annotations.add_custom(shape.rules)
            case ListOf():
                schema = {"type": "array", "items": self._schema(shape.item)}
                annotations.add_rules("repeated", shape.rules)
            case MapOf():
                schema = self._map(shape, annotations)
            case JsonText():
                schema = {"type": "string"}
                annotations.notes.append(f"A string that holds {expected(shape.item)} as JSON.")
                if isinstance(shape.item, Record):
                    annotations.notes.append(self._explain(shape.item))
        return _annotated(schema, "", annotations)

    def _explain(self, record: Record) -> str:
        name = record.name.rpartition(".")[2]
        if record in self._explained:
            return f"It follows the schema of {name}, given earlier."
        if sum(self._explained.values()) > _MAX_EXPLAINED_CHARACTERS:
            return f"It is a {name}."
        schema = schema_of(record, PLAIN)
        self._explained[record] = len(schema)
        return f"It follows the schema of {name}: {schema}"

    def _scalar(self, shape: Scalar, annotations: Annotations) -> Schema:
        kind = shape.kind
        schema: Schema = {"type": KINDS[kind].json_type}
        if kind == "timestamp":
            annotations.add("format", "date-time")
        elif kind in ("bytes", "duration", "field_mask"):
            annotations.notes.append(f"Written as {KINDS[kind].expected}.")
        if kind == "duration" and self._dialect not in STRICT:
            annotations.add("pattern", DURATION)
        if kind == "bytes" and self._dialect not in STRICT:
            schema["contentEncoding"] = "base64"
        if kind.startswith(("uint", "fixed")) and not {"gt", "gte"} & {*shape.rules.get(kind, ())}:
            annotations.add("gte", 0)
        annotations.add_rules(kind, shape.rules)
        return schema

    def _map(self, shape: MapOf, annotations: Annotations) -> Schema:
        key: Schema = {"type": "string"}
        if shape.key.kind == "string":
            key = self._schema(shape.key)
        else:
            spelling = '"true" or "false"' if shape.key.kind == "bool" else "an integer in decimal"
            annotations.notes.append(f"Each key is {spelling}.")
        item = self._schema(shape.item)
        annotations.add_rules("map", shape.rules)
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


def _enum(shape: EnumShape, annotations: Annotations) -> Schema:
    rules = shape.rules.get("enum", {})
    allowed = [rules["const"]] if "const" in rules else rules.get("in", shape.names)
    # The rules pass a zero, so it stays a choice.
    exempt = [0] if "ignore" in shape.rules else []
    names = [
        name
        for name, number in shape.numbers.items()
        if number in exempt or (number in allowed and number not in rules.get("not_in", ()))
    ]
    annotations.notes += [
        f"{name}: {shape.comments[name]}" for name in names if shape.comments[name]
    ]
    if examples := [shape.names[each] for each in rules.get("example", ()) if each in shape.names]:
        annotations.add("example", examples)
    annotations.add_custom(shape.rules)
    return {"type": "string", "enum": names}


def _forbid_zero(shape: Shape, schema: Schema, annotations: Annotations) -> None:
    """On a field without presence, protovalidate's `required` refuses the zero value."""
    match shape:
        case ListOf() if "minItems" not in schema:
            annotations.add("min_items", 1)
        case MapOf() if "minProperties" not in schema:
            annotations.add("min_pairs", 1)
        case Scalar(kind="string" | "bytes"):
            if "minLength" not in schema:
                annotations.add("not_empty", 1)
        case Scalar():
            annotations.notes.append(f"Not {quote(KINDS[shape.kind].zero)}.")
        case EnumShape() if not shape.unspecified:
            schema["enum"] = [name for name in schema["enum"] if shape.numbers[name]]


def _nullable(schema: Schema) -> Schema:
    if schema.get("type") in (None, "object", "array") or "enum" in schema:
        description = {"description": schema.pop("description")} if "description" in schema else {}
        return {"anyOf": [schema, {"type": "null"}], **description}
    return schema | {"type": [schema["type"], "null"]}


def _annotated(schema: Schema, description: str, annotations: Annotations) -> Schema:
    text = "\n".join(filter(None, [description, schema.get("description"), *annotations.notes]))
    return schema | annotations.keywords | ({"description": text} if text else {})
