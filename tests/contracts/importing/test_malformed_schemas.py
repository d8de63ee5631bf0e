"""An importer is given whatever a server or a document calls a schema."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.contracts.importing.converting import tool
from toolcell_runtime.contracts.importing import messages, to_proto

KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "additionalItems", "additionalProperties"),
        *("allOf", "anyOf", "oneOf", "not", "enum", "const", "$ref", "$dynamicRef", "nullable"),
        *("dependencies", "dependentRequired", "dependentSchemas", "pattern", "description"),
        *("minimum", "exclusiveMinimum", "default", "example", "format", "a", "", "\ud800"),
    ]
)
WORDS = st.sampled_from(
    [
        *(None, True, False, 1, float("inf"), "", "a", "(", "\ud800", "object", "array", "null"),
        *("string", "#", "#/properties/a", "#/allOf/0", "#/type"),
    ]
)
VALUES = st.recursive(
    WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYWORDS, VALUES, max_size=3))
@example({"dependencies": {"a": []}, "dependentRequired": []})
@example({"properties": {"\ud800": {}}})
def test_any_schema_is_converted_or_skipped_without_harm_to_other_tools(schema):
    tools = [tool(schema, "root"), tool({"properties": {"a": schema}}, "inner"), tool({}, "good")]
    conversion = to_proto("imported.test.v1", tools)
    for each in tools:
        is_written = f'\n      name: "{each.name}"'.encode() in conversion.text.encode()
        assert is_written != (each.name in conversion.skipped)
    assert "good" not in conversion.skipped


def list_of_objects(level):
    properties = {name: {"$ref": f"#/$defs/{level + 1}"} for name in "abcd"}
    return {"type": "array", "items": {"properties": properties}}


LEVELS = {str(level): list_of_objects(level) for level in range(20)} | {"20": {}}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"$ref": "#"}] * 20},
        {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": LEVELS},
    ],
)
def test_references_that_multiply_are_refused(schema, monkeypatch):
    monkeypatch.setattr(messages, "_MAX_VISITS", 1000)
    skipped = to_proto("imported.test.v1", [tool(schema, "huge"), tool({}, "good")]).skipped
    assert skipped == {"huge": "its schema has over 1,000 parts once its $refs are followed"}
