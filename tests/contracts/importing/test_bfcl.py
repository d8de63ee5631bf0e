"""The 1,000 cases of the Berkeley Function Calling Leaderboard (Apache-2.0), imported."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.contracts import bfcl
from tests.contracts.importing.converting import compact, contracts_of, received, tool
from tests.contracts.providers import DIALECTS, assert_accepted, written_to
from toolcell_runtime.contracts import Invalid

pytestmark = pytest.mark.conformance


def as_json_schema(schema):
    """The source's schema, with only its type names changed."""
    result = dict(schema, type=bfcl.JSON_TYPES.get(schema["type"], schema["type"]))
    if "items" in schema:
        result["items"] = as_json_schema(schema["items"])
    if "properties" in schema:
        result["properties"] = {k: as_json_schema(v) for k, v in schema["properties"].items()}
    return {key: value for key, value in result.items() if (key, value) != ("type", "any")}


def test_each_answer_reaches_the_tool_as_it_was_written_in_every_dialect(tmp_path, cache):
    cases, tools = bfcl.rows(), {}
    for case_id, case in cases.items():
        for number, function in enumerate(case["function"]):
            schema, name = as_json_schema(function["parameters"]), f"{case_id}_{number}"
            tools[case_id, function["name"]] = tool(schema, name), function["parameters"]
    contracts = contracts_of([each for each, _ in tools.values()], tmp_path, cache)
    passed, refused = set(), set()
    for case_id, row in bfcl.rows("possible_answer").items():
        for ((function, truth),) in map(dict.items, row["ground_truth"]):
            imported, source = tools[case_id, function]
            contract = contracts[imported.name]
            judge = Draft202012Validator(imported.arguments | {"additionalProperties": False})
            for answer in bfcl.answers(truth, source):
                if not judge.is_valid(answer):
                    refused.add(case_id)
                    with pytest.raises(Invalid):
                        received(contract, answer)
                    continue
                passed.add(case_id)
                assert received(contract, answer) == compact(answer), case_id
                for dialect in DIALECTS:
                    schema = json.loads(contract.input_schema(dialect))
                    assert_accepted(schema, dialect)
                    written = written_to(schema, answer, dialect)
                    Draft202012Validator(schema).validate(written)
                    assert json.loads(received(contract, written, dialect)) == answer, case_id
    assert (len(cases), passed | refused) == (1000, cases.keys())
    assert refused == bfcl.BREAK_THEIR_OWN_SCHEMA.keys()
