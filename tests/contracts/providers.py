"""Stands in for a model: writes a value to a schema, and knows what each provider refuses.

It reads the published schema alone, so it shares no code with the decoder that it tests.
"""

import json

from toolcell.v1 import runtime_pb2 as api

DIALECTS = api.Dialect.values()
_EVERYWHERE = {"type", "description", "properties", "required", "additionalProperties", "items"}
_EVERYWHERE |= {"enum", "anyOf", "$ref", "$defs", "format", "minItems"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_STRICT_KEYWORDS = {
    api.DIALECT_OPENAI_STRICT: _EVERYWHERE | _BOUNDS | {"pattern", "maxItems"},
    api.DIALECT_ANTHROPIC_STRICT: _EVERYWHERE | {"const", "default"},
}


def written_to(schema, value, dialect, root=None):
    root = root or schema
    if "anyOf" in schema:
        return written_to(schema["anyOf"][0], value, dialect, root)
    if "$ref" in schema:
        return written_to(_target(schema, root), value, dialect, root)
    if "that holds" in schema.get("description", "") and "string" in schema["type"]:
        return json.dumps(value)
    if schema.get("type") == "array":
        if isinstance(value, dict):
            value = [{"key": key, "value": item} for key, item in value.items()]
        if isinstance(value, list):
            return [written_to(schema["items"], item, dialect, root) for item in value]
    if schema.get("type") == "object" and isinstance(value, dict):
        fields, rest = schema.get("properties", {}), schema.get("additionalProperties") or {}
        nulls = dict.fromkeys(fields) if dialect == api.DIALECT_OPENAI_STRICT else {}
        return nulls | {
            k: written_to(fields.get(k, rest), v, dialect, root) for k, v in value.items()
        }
    return value


def assert_accepted(root, dialect):
    assert root["type"] == "object"
    assert not {"oneOf", "anyOf", "allOf"} & root.keys()
    if dialect in _STRICT_KEYWORDS:
        _assert_strict(root, root, dialect, (), 1)


def _assert_strict(schema, root, dialect, references, level):
    assert schema.keys() <= _STRICT_KEYWORDS[dialect]
    assert {"type", "anyOf", "$ref"} & schema.keys()
    is_openai = dialect == api.DIALECT_OPENAI_STRICT
    if "$ref" in schema:
        assert len(schema) == 1
        if schema["$ref"] in references:
            assert is_openai, "Anthropic refuses recursion"
        else:
            _assert_strict(
                _target(schema, root), root, dialect, (*references, schema["$ref"]), level
            )
    if schema.get("type") in ("object", "array") and is_openai and not references:
        assert level <= 10
    if schema.get("type") == "object":
        assert schema["additionalProperties"] is False
        assert not is_openai or schema["required"] == list(schema["properties"])
    assert is_openai or schema.get("minItems", 0) <= 1
    for option in schema.get("anyOf", ()):
        _assert_strict(option, root, dialect, references, level)
    children = list(schema.get("properties", {}).values())
    for child in children + ([schema["items"]] if schema.get("type") == "array" else []):
        _assert_strict(child, root, dialect, references, level + 1)


def _target(schema, root):
    return root["$defs"][schema["$ref"].removeprefix("#/$defs/")]
