"""Seeded random schemas and values, judged by `jsonschema`, which the runtime does not use."""

import json
import os
import random

import pytest
from jsonschema import Draft202012Validator

from tests.contracts.importing.converting import compact, contracts_of, received, tool
from tests.contracts.providers import DIALECTS, assert_accepted
from toolcell.v1.runtime_pb2 import DIALECT_MCP
from toolcell_runtime.contracts import Invalid

SCHEMAS = int(os.environ.get("GENERATED_SCHEMAS", 150))
# No two differ only in letter case, which Toolcell refuses though JSON Schema does not.
NAMES = ["a", "b", "userId", "user_id", "user-id", "from", "option", "größe", "名", "2x", "$ref"]
NAMES += ["other_fields", "google", "toolcell", "a/b~", 'it\'s "x"\\', "type", "logEntry", "Clear"]
SCALARS = {
    "string": ["", "a", "ab", "5", "null", "é\n\u202e😀"],
    "integer": [0, 1, -3, 7, 2**53 + 1, -(2**70)],
    "number": [0, 2, 0.5, -1.25, 1e-300, 2**63],
    "boolean": [True, False],
    "null": [None],
}
BOUNDS = {
    "string": [{"minLength": 1}, {"maxLength": 1}, {"pattern": "^a"}, {"format": "date"}],
    "integer": [{"minimum": 1}, {"exclusiveMaximum": 7}, {"multipleOf": 7}],
    "number": [{"maximum": 1}, {"exclusiveMinimum": 0}],
    "array": [{"minItems": 1}, {"maxItems": 1}, {"uniqueItems": True}],
    "object": [{"minProperties": 1}, {"maxProperties": 1}, {"propertyNames": {"maxLength": 4}}],
}
ANYTHING = [*(value for values in SCALARS.values() for value in values), [], [None], {}, {"a": 1}]


def schema_from(rng, depth):
    kinds = [*SCALARS, "string", "enum", "types", "any"]
    if depth:
        kinds += ["array", "object", "object", "map", "tuple", "nullable", "union", "ref", "all"]
    kind = rng.choice(kinds)

    def inner():
        return schema_from(rng, depth - 1)

    match kind:
        case "enum":
            pool = rng.choice([SCALARS["string"], SCALARS["integer"], ANYTHING])
            schema = {"enum": rng.sample(pool, 3)}
        case "types":
            schema = {"type": rng.sample([*SCALARS, "null"][rng.randrange(2) : 5], 2)}
        case "any":
            schema = {}
        case "array":
            schema = {"type": kind, "items": inner()}
        case "object":
            schema = object_from(rng, depth - 1)
        case "map":
            schema = {"type": "object", "additionalProperties": inner()}
        case "tuple":
            schema = {"type": "array", "prefixItems": [inner(), inner()], "items": False}
        case "nullable":
            schema = {"anyOf": [inner(), {"type": "null"}]}
        case "union":
            schema = {rng.choice(["anyOf", "oneOf"]): [inner() for _ in range(rng.randint(1, 3))]}
        case "all":
            schema = {"allOf": [object_from(rng, depth - 1), object_from(rng, depth - 1)]}
        case "ref":
            schema = {"$ref": f"#/$defs/{rng.choice(['Node', 'Other'])}"}
        case _:
            schema = {"type": kind}
    if rng.random() < 0.3 and isinstance(schema.get("type"), str):
        schema |= rng.choice(BOUNDS.get(schema["type"], [{}]))
    if rng.random() < 0.2:
        schema |= rng.choice([{"description": "One */\n// two\0"}, {"default": 1}])
    return schema


def object_from(rng, depth):
    names = rng.sample(NAMES, rng.randint(1, 3))
    schema = {
        "type": "object",
        "properties": {name: schema_from(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.3],
    }
    others = rng.choice([None, None, False, True, {"type": "integer"}])
    return schema if others is None else schema | {"additionalProperties": others}


def value_from(rng, schema, root, depth=5):
    """Usually a value that fits."""
    if not isinstance(schema, dict) or not depth or rng.random() < 0.04:
        return rng.choice(ANYTHING)

    def inner(each):
        return value_from(rng, each, root, depth - 1)

    if "$ref" in schema:
        return inner(root["$defs"][schema["$ref"].rpartition("/")[2]])
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if "allOf" in schema:
        parts = [each for each in map(inner, schema["allOf"]) if isinstance(each, dict)]
        return {name: value for part in parts for name, value in part.items()}
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return inner(rng.choice(branches))
    kind = schema.get("type")
    kind = rng.choice(kind) if isinstance(kind, list) else kind
    if "prefixItems" in schema:
        return [inner(each) for each in schema["prefixItems"]]
    if kind == "array":
        return [inner(schema["items"]) for _ in range(rng.randrange(3))]
    if kind == "object":
        fields = schema.get("properties", {})
        names = [name for name in fields if name in schema["required"] or rng.random() < 0.6]
        names += rng.sample(NAMES, rng.random() < (0.2 if fields else 0.8))
        rng.shuffle(names)
        return {name: inner(fields.get(name, schema.get("additionalProperties"))) for name in names}
    return rng.choice(SCALARS.get(kind, ANYTHING))


@pytest.fixture(scope="module")
def cases(tmp_path_factory, cache):
    """Each schema with its contract, in which it describes both the arguments and the result."""
    schemas = []
    for seed in range(SCHEMAS):
        rng = random.Random(seed)
        schema = {"additionalProperties": False} | object_from(rng, 3)
        other = {"type": "array", "items": schema_from(rng, 1)} if seed % 2 else schema_from(rng, 0)
        schemas.append(schema | {"$defs": {"Node": object_from(rng, 1), "Other": other}})
    tools = [tool(schema, f"t{seed}", schema) for seed, schema in enumerate(schemas)]
    contracts = contracts_of(tools, tmp_path_factory.mktemp("generated"), cache)
    return [(random.Random(n), schema, contracts[f"t{n}"]) for n, schema in enumerate(schemas)]


def test_the_tool_gets_exactly_what_was_sent_if_and_only_if_its_schema_allows_it(cases):
    verdicts = []
    for rng, schema, contract in cases:
        original = Draft202012Validator(schema)
        shown = Draft202012Validator(json.loads(contract.input_schema()))
        for _ in range(20):
            value = value_from(rng, schema, schema)
            if value is None:  # No arguments at all.
                continue
            case = contract.name, value
            verdicts.append(original.is_valid(value))
            assert shown.is_valid(value) == verdicts[-1], case
            if verdicts[-1]:
                assert received(contract, value) == compact(value), case
                assert received(contract, value, DIALECT_MCP) == compact(value), case
                result = contract.check_result(json.dumps(value).encode())
                assert compact(json.loads(result.json)) == compact(value), case
            else:
                with pytest.raises(Invalid):
                    pytest.fail(f"{case} became {received(contract, value)}")
    assert 0.3 < sum(verdicts) / len(verdicts) < 0.8


def test_every_dialect_has_a_schema_that_its_provider_accepts(cases):
    for _, _, contract in cases:
        for dialect in DIALECTS:
            schema = json.loads(contract.input_schema(dialect))
            Draft202012Validator.check_schema(schema)
            assert_accepted(schema, dialect)


def without_empty(value):
    """A message cannot tell these from absent."""
    if isinstance(value, dict):
        inner = {name: without_empty(each) for name, each in value.items()}
        return {name: each for name, each in inner.items() if each not in (None, [], {})}
    return [without_empty(each) for each in value] if isinstance(value, list) else value


def test_a_typed_request_carries_the_same_values(cases):
    compared = 0
    for rng, schema, contract in cases:
        for _ in range(10):
            value = value_from(rng, schema, schema)
            try:
                message = contract.decode_arguments(json.dumps(value)).message
                wire = contract.request_class.FromString(message.SerializeToString())
                again = contract.arguments_from(wire).plain
            except Invalid:
                continue
            assert without_empty(again) == without_empty(value or {}), contract.name
            compared += 1
    assert compared > 2 * SCHEMAS
