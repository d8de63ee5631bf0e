import json

import pytest

from tests.contracts.authoring import proto, write
from tests.contracts.providers import DIALECTS, assert_accepted, written_to
from toolcell.v1 import runtime_pb2 as api
from toolcell_runtime.contracts import load


def properties(contract, dialect=api.DIALECT_UNSPECIFIED):
    return json.loads(contract.input_schema(dialect))["properties"]


def test_comments_rules_defaults_and_examples_reach_the_schema(tools):
    assert tools["rules"].description == "Places an order, with rules."
    schema = json.loads(tools["rules"].input_schema())
    fields = schema["properties"]
    assert schema["required"] == ["customer", "items"]
    assert fields["customer"] == {
        "type": "string",
        "description": "Who orders.",
        "examples": ["Ada"],
        "minLength": 1,
    }
    assert fields["priority"] == {"type": "integer", "minimum": 0, "maximum": 5, "default": 2}
    assert fields["wrap"] == {
        "type": "string",
        "enum": ["RED"],
        "description": "RED: Like a tomato.",
    }


def test_a_rule_that_a_dialect_has_no_keyword_for_is_said_in_words(tools):
    anthropic = properties(tools["rules"], api.DIALECT_ANTHROPIC_STRICT)["priority"]
    assert set(anthropic["description"].splitlines()) == {"At least 0.", "At most 5."}
    openai = properties(tools["rules"], api.DIALECT_OPENAI_STRICT)["priority"]
    assert (openai["type"], openai["description"]) == (["integer", "null"], "Default: 2.")
    assert "Set at most one of: city, zip, edge." in tools["types"].input_schema(api.DIALECT_MCP)


def test_a_pattern_that_only_re2_reads_is_not_a_keyword(tmp_path, cache):
    fields = 'string word = 1 [(buf.validate.field).string.pattern = "(?i)^ab$"];'
    (contract,) = load([write(tmp_path, proto(fields=fields))], cache).contracts
    assert properties(contract)["word"] == {
        "type": "string",
        "description": "Matches the pattern (?i)^ab$.",
    }


@pytest.mark.parametrize("dialect", DIALECTS)
def test_deep_and_much_shared_types_stay_small_and_acceptable(tmp_path, cache, dialect):
    more = "".join(f"message L{n} {{ L{n + 1} a = 1; L{n + 1} b = 2; }}\n" for n in range(25))
    more += "".join(f"message C{n} {{ repeated C{n + 1} c = 1; }}\n" for n in range(12))
    more += "message L25 {} message C12 {}"
    text = proto(fields="L0 a = 1; repeated C0 c = 2;", more=more)
    (contract,) = load([write(tmp_path, text)], cache).contracts
    assert len(contract.input_schema(dialect)) < 20_000
    schema = json.loads(contract.input_schema(dialect))
    value = {}
    for _ in range(13):
        value = {"c": [value]}
    written = json.dumps(written_to(schema, value, dialect))
    assert contract.decode_arguments(written, dialect).plain == value
    # Followed through every reference, `a` has 2**25 paths.
    del schema["properties"]["a"], schema["required"][:1]
    assert_accepted(schema, dialect)
