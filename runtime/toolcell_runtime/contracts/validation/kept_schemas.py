"""Gathers the JSON Schemas in a message type's options into the one schema that is enforced."""

import json
import re
from typing import NamedTuple

from toolcell_runtime.contracts.shapes import (
    Field,
    ListOf,
    MapOf,
    Record,
    element,
    holds_null,
    records_in,
)
from toolcell_runtime.contracts.subschemas import Schema, definitions_used, without_annotations

_MAX_CHEAP_CHARACTERS = 1024
# Keywords whose cost can grow faster than the value does. All references start with "$".
_COSTLY = re.compile(r'"(\$|pattern|uniqueItems|unevaluated|multipleOf)')


class KeptSchema(NamedTuple):
    text: str
    may_be_costly: bool


def kept_schema(root: Record) -> KeptSchema | None:
    """None if the options refuse nothing. The decoder has already checked the fields' types."""
    records = list(records_in(root))
    holders: list[Record | Field] = [*records, *(f for r in records for f in r.fields.values())]
    kept = {each: schema for each in holders if (schema := without_annotations(each.schema))}
    if not kept:
        return None
    references = {record: {"$ref": f"#/messages/{at}"} for at, record in enumerate(records)}

    def of_field(field: Field) -> Schema:
        parts = [kept[field]] if field in kept else []
        if isinstance(held := element(field.shape), Record):
            keyword = {ListOf: "items", MapOf: "additionalProperties"}.get(type(field.shape))
            parts.append({keyword: references[held]} if keyword else references[held])
        schema = {"allOf": parts} if parts else {}
        if parts and field.nullable and not holds_null(field.shape):
            return {"if": {"type": "null"}, "else": schema}
        return schema

    definitions = definitions_used(kept.values(), root.definitions)
    document = references[root] | {
        "messages": [
            kept.get(record, {})
            | {"properties": {name: of_field(field) for name, field in record.fields.items()}}
            for record in records
        ],
        "$defs": {name: without_annotations(each) for name, each in definitions.items()},
    }
    texts = map(json.dumps, kept.values())
    costly = any(len(text) > _MAX_CHEAP_CHARACTERS or _COSTLY.search(text) for text in texts)
    return KeptSchema(json.dumps(document), costly)
