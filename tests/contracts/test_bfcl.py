"""1,000 cases of the Berkeley Function Calling Leaderboard (Apache-2.0), with its answers."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.contracts import bfcl
from tests.contracts.authoring import write
from tests.contracts.providers import DIALECTS, assert_accepted, written_to
from toolcell_runtime.contracts import Invalid, load

pytestmark = pytest.mark.conformance


@pytest.fixture(scope="module")
def calls(tmp_path_factory, cache):
    """Each answer, as (case id, contract, source schema, arguments)."""
    root = tmp_path_factory.mktemp("bfcl")
    cases, functions = bfcl.rows(), {}
    for case_id, case in cases.items():
        for number, function in enumerate(case["function"]):
            name = f"{case_id}_{number}"
            write(root / name, bfcl.to_proto(name, name, function))
            functions[case_id, function["name"]] = name, function["parameters"]
    loaded = load([root], cache)
    assert (len(cases), loaded.problems) == (1000, {})
    contracts = {contract.name: contract for contract in loaded.contracts}
    assert len(contracts) == sum(len(case["function"]) for case in cases.values())
    for contract in loaded.contracts:
        for dialect in DIALECTS:
            assert_accepted(json.loads(contract.input_schema(dialect)), dialect)

    calls = []
    for case_id, row in bfcl.rows("possible_answer").items():
        for ((function, truth),) in map(dict.items, row["ground_truth"]):
            name, schema = functions[case_id, function]
            calls += [(case_id, contracts[name], schema, a) for a in bfcl.answers(truth, schema)]
    assert {call[0] for call in calls} == cases.keys()
    return calls


def keeps_own_schema(schema, answer):
    return Draft202012Validator(bfcl.to_json_schema(schema)).is_valid(answer)


def test_answers_survive_unchanged_in_every_dialect(calls):
    for case_id, contract, source, answer in calls:
        if not keeps_own_schema(source, answer):
            continue
        arguments = bfcl.in_contract(answer, source, filled=False)
        for dialect in DIALECTS:
            schema = json.loads(contract.input_schema(dialect))
            written = written_to(schema, arguments, dialect)
            Draft202012Validator(schema).validate(written)
            values = contract.decode_arguments(json.dumps(written), dialect)
            assert json.loads(values.json) == bfcl.in_contract(answer, source, filled=True), case_id
        assert contract.arguments_from(values.message).plain == values.plain, case_id


def test_answers_that_break_their_own_schema_are_refused(calls):
    broken = set()
    for case_id, contract, source, answer in calls:
        if not keeps_own_schema(source, answer):
            broken.add(case_id)
            with pytest.raises(Invalid):
                contract.decode_arguments(
                    json.dumps(bfcl.in_contract(answer, source, filled=False))
                )
    assert broken == bfcl.BREAK_THEIR_OWN_SCHEMA.keys()
