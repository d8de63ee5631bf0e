"""Writes a shape as JSON Schema."""

import json
from collections import Counter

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
    holds_null,
    records_in,
)
from toolcell_runtime.contracts.subschemas import Schema, definitions_used
from toolcell_runtime.contracts.validation.decoder import expected
from toolcell_runtime.contracts.validation.violations import quote

PLAIN = runtime_pb2.DIALECT_UNSPECIFIED
# Types that all hold each other would otherwise each repeat the lot.
_MAX_EXPLAINED_CHARACTERS = 100_000
_COMBINATORS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "enum", "const", "$ref"}


def schema_of(root: Record, dialect: int, *, is_result: bool = False) -> str:
    """The schema as compact JSON. `root` must already be adapted to the dialect."""
    return _compact(_Writer(root, dialect, is_result).document())


def _compact(schema: Schema) -> str:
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
        self._definitions: dict[str, Schema] = {}
        taken = Counter(root.definitions.keys())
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
        if self._definitions and self._dialect not in STRICT:
            schema["$defs"] = schema.get("$defs", {}) | self._definitions
        return schema

    def _add_kept(self, schema: Schema, kept: Schema, annotations: Annotations) -> Schema:
        """Adds the keywords that an option keeps: as they are, or in words for a strict mode."""
        used = definitions_used([kept], self._root.definitions)
        new = {name: each for name, each in used.items() if name not in self._definitions}
        self._definitions |= new
        if self._dialect not in STRICT:
            return schema | kept
        rest = annotations.add_keywords(kept, in_words=schema.get("type") == "object")
        if rest:
            rest |= {"$defs": new} if new else {}
            earlier = " Its other $defs were given earlier." if len(new) < len(used) else ""
            annotations.notes.append(f"It follows this JSON Schema: {_compact(rest)}{earlier}")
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
        }
        if not record.others or self._dialect in STRICT:
            schema["additionalProperties"] = False
        schema = self._add_kept(schema, record.schema, annotations)
        # Providers refuse combinators at the root.
        if record is self._root and self._dialect != PLAIN and not self._is_result:
            moved = {
                key: schema.pop(key) for key in record.schema if key in _COMBINATORS & {*schema}
            }
            if moved:
                annotations.notes.append(f"The arguments also follow: {_compact(moved)}")
        return _annotated(schema, description, annotations)

    def _is_listed(self, field: Field) -> bool:
        is_filled_in = self._is_result and field.when_omitted is not ABSENT
        return field.required or is_filled_in or self._dialect == OPENAI_STRICT

    def _field(self, field: Field) -> Schema:
        shape = field.shape
        schema = self._schema(shape, field.schema)
        annotations = Annotations(self._dialect)
        if isinstance(shape, Record):
            annotations.add_custom(field.rules)
        if field.required and field.rules.get("required") and not field.has_presence:
            _forbid_zero(shape, schema, annotations)
        if field.has_presence and field.when_omitted is not ABSENT and not field.sensitive:
            annotations.add("default", field.when_omitted, in_words=isinstance(shape, JsonText))
        is_left_out_by_null = self._dialect == OPENAI_STRICT and not field.required
        if is_left_out_by_null or (field.nullable and not holds_null(shape)):
            schema = _nullable(schema)
        return _annotated(schema, field.description, annotations)

    def _schema(self, shape: Shape, kept: Schema | None = None) -> Schema:
        annotations, kept = Annotations(self._dialect), dict(kept or {})
        schema: Schema
        match shape:
            case Record() if shape in self._names:
                schema = {"$ref": f"#/$defs/{self._names[shape]}"}
                if self._dialect in STRICT:  # Strict modes allow no keyword beside a $ref.
                    kept = {}
            case Record():
                schema = self._record(shape, shape.description)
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
                schema = {"type": "array", "items": self._schema(shape.item, _take(kept, "items"))}
                annotations.add_rules("repeated", shape.rules)
            case MapOf():
                schema = self._map(shape, _take(kept, "additionalProperties"), annotations)
            case JsonText():
                schema = {"type": "string"}
                annotations.notes.append(f"A string that holds {expected(shape.item)} as JSON.")
                if isinstance(shape.item, Record):
                    annotations.notes.append(self._explain(shape.item))
                if kept and self._dialect in STRICT:  # They apply to the JSON, not to its text.
                    kept = annotations.add_keywords(kept, in_words=True)
        return _annotated(self._add_kept(schema, kept, annotations), "", annotations)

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

    def _map(self, shape: MapOf, kept: Schema, annotations: Annotations) -> Schema:
        key: Schema = {"type": "string"}
        if shape.key.kind == "string":
            key = self._schema(shape.key)
        else:
            spelling = '"true" or "false"' if shape.key.kind == "bool" else "an integer in decimal"
            annotations.notes.append(f"Each key is {spelling}.")
        item = self._schema(shape.item, kept)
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


def _take(kept: Schema, keyword: str) -> Schema:
    return kept.pop(keyword) if isinstance(kept.get(keyword), dict) else {}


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
    if schema.get("type") in (None, "object", "array") or _COMBINATORS & schema.keys():
        outer: Schema = {
            key: schema.pop(key) for key in ("default", "description") if key in schema
        }
        return {"anyOf": [schema, {"type": "null"}], **outer}
    return schema | {"type": [schema["type"], "null"]}


def _annotated(schema: Schema, description: str, annotations: Annotations) -> Schema:
    text = "\n".join(filter(None, [description, schema.get("description"), *annotations.notes]))
    return schema | annotations.keywords | ({"description": text} if text else {})
