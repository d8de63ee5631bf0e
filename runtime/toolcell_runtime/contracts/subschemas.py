"""Walks the JSON Schemas (draft 2020-12) that a contract keeps in its options."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

Schema: TypeAlias = dict[str, Any]

DEFINITIONS = "#/$defs/"
ANNOTATIONS = frozenset(
    {
        *("$comment", "title", "description", "default", "examples", "deprecated"),
        *("readOnly", "writeOnly", "format", "contentEncoding", "contentMediaType"),
    }
)
"""Keywords that describe a value and refuse none."""

HOLDS_ONE = frozenset(
    {
        *("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then"),
        *("else", "unevaluatedItems", "unevaluatedProperties"),
    }
)
HOLDS_LIST = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
HOLDS_NAMED = frozenset({"properties", "patternProperties", "dependentSchemas"})


def map_subschemas(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy of the schema, with `change` applied to each schema directly inside it."""

    def one(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLDS_ONE:
            copy[keyword] = one(value)
        elif keyword in HOLDS_LIST and isinstance(value, list):
            copy[keyword] = [one(each) for each in value]
        elif keyword in HOLDS_NAMED and isinstance(value, dict):
            copy[keyword] = {name: one(each) for name, each in value.items()}
    return copy


def without_annotations(schema: Schema) -> Schema:
    kept = {keyword: value for keyword, value in schema.items() if keyword not in ANNOTATIONS}
    return map_subschemas(kept, without_annotations)


class SchemasByName(Protocol):
    def __getitem__(self, name: str, /) -> Schema: ...


def definitions_used(schemas: Iterable[Schema], known: SchemasByName) -> dict[str, Schema]:
    """The definitions that the schemas refer to, directly or not. KeyError names a missing one."""
    used: dict[str, Schema] = {}
    pending = list(schemas)

    def visit_later(schema: Schema) -> Schema:
        pending.append(schema)
        return schema

    for schema in pending:
        if "$ref" in schema and (name := str(schema["$ref"]).removeprefix(DEFINITIONS)) not in used:
            used[name] = visit_later(known[name])
        map_subschemas(schema, visit_later)
    return used
