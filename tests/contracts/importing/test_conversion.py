"""What the converter writes for particular schemas, and what their contracts then accept."""

import asyncio
import json
import threading

import pytest

from tests.contracts.authoring import write
from tests.contracts.importing.converting import contracts_of, received, tool
from tests.contracts.providers import DIALECTS
from toolcell.v1.runtime_pb2 import DIALECT_MCP, DIALECT_OPENAI_STRICT
from toolcell_runtime.app.config import Config
from toolcell_runtime.contracts import Invalid, load
from toolcell_runtime.contracts.importing import to_proto
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules.checking import check_rules
from toolcell_runtime.policy.rules.evaluation import Rulebook

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": [*required]}


@pytest.fixture
def convert(tmp_path, cache):
    def convert(schema, previous=None, **more):
        file = previous and next(iter(previous.definitions.files.values()))
        return contracts_of([tool(schema, **more)], tmp_path, cache, file)["it"]

    return convert


def text_of(contract):
    (text,) = contract.sources.values()
    return text


DRAFTS = {
    "nullable": ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
    "swagger": ({"type": "integer", "x-nullable": True}, None, "1"),
    "exclusive": ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
    "tuple": ({"type": "array", "items": [TEXT], "additionalItems": False}, ["a"], ["a", "b"]),
    "dependencies": (having(a=TEXT) | {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": ""}),
    "inherited": ({"allOf": [having(["a"], a=TEXT), having(b=NUMBER)]}, {"a": ""}, {"b": 1}),
    "read_only": (having(["a", "b"], a=TEXT | {"readOnly": True}, b=TEXT), {"b": ""}, {}),
    "old_reference": ({"$ref": "#/definitions/a~1b"}, 1, ""),
    "unicode_pattern": (TEXT | {"pattern": r"^(?!x)\p{L}+$"}, "é", "xé"),
    "other_case": (having(admin=TEXT), {"more": 1}, {"ADMIN": "x"}),
}


def test_other_drafts_and_openapi_mean_what_they_should(convert):
    schema = having(**{name: each for name, (each, _, _) in DRAFTS.items()})
    contract = convert(schema | {"definitions": {"a/b": NUMBER}})
    for name, (_, good, bad) in DRAFTS.items():
        assert json.loads(received(contract, {name: good})) == {name: good}
        with pytest.raises(Invalid, match=name):
            received(contract, {name: bad})


def test_what_protobuf_cannot_say_is_shown_in_every_dialect(convert):
    union = {"anyOf": [{"$ref": "#/$defs/Cat"}, TEXT | {"pattern": "^dog"}]}
    schema = having(pet=union, step=NUMBER | {"multipleOf": 15})
    contract = convert(schema | {"$defs": {"Cat": having(whiskers=NUMBER)}, "not": {"const": {}}})
    for dialect in DIALECTS:
        shown = contract.input_schema(dialect)
        assert all(word in shown for word in ("whiskers", "^dog", "multipleOf", "const")), shown
    with pytest.raises(Invalid, match=r'pet.whiskers: got "x", but it must satisfy type'):
        received(contract, {"pet": {"whiskers": "x"}})


def test_a_models_null_stays_only_where_the_schema_allows_it(convert):
    maybe = {"type": ["string", "null"]}
    contract = convert(having(["b"], a=maybe, b=maybe, c=TEXT))
    nulls = dict.fromkeys("abc")
    assert received(contract, nulls, DIALECT_MCP) == '{"a":null,"b":null}'
    assert received(contract, nulls, DIALECT_OPENAI_STRICT) == '{"b":null}'
    assert contract.arguments_from(contract.request_class()).json == b'{"b":null}'


def test_a_bad_tool_is_skipped_with_its_reason_and_the_rest_are_kept(tmp_path, cache):
    deep = TEXT
    for _ in range(2000):
        deep = {"not": deep}
    document = {"Shared": having(a={"$ref": "#/Broken"}), "Broken": {"type": "text"}}
    tools = [
        tool(having(a={"$ref": "https://example.com/a.json"}), "remote"),
        tool(having(a={"$ref": "#/Shared"}), "first", document=document),
        tool(having(a={"$ref": "#/Shared"}), "second", document=document),
        tool(having(a=deep), "deep"),
        tool(TEXT, "scalar"),
        tool(having(), "two words"),
        tool(having(a=TEXT | {"pattern": "(?P<"}), "fine"),
    ]
    conversion = to_proto("p", tools)
    assert [*conversion.skipped] == ["remote", "first", "second", "deep", "scalar", "two words"]
    assert "'text' is not a type" in conversion.skipped["second"]
    (contract,) = load([write(tmp_path, conversion.text)], cache).contracts
    assert "is not checked against: (?P<" in contract.input_schema()


def test_an_authors_text_stays_text_and_can_be_seen(convert):
    evil = "a\r}\u2028 rpc */ \"' \\\0 \U000e0041\u202e"
    schema = having(**{evil: {"enum": [evil], "description": evil}})
    contract = convert(schema, description=evil)
    assert text_of(contract).replace("\n", "").isprintable()
    assert json.loads(received(contract, {evil: evil})) == {evil: evil}


def test_importing_again_keeps_numbers_and_sensitive_marks(convert, tmp_path, cache):
    first = convert(having(a=TEXT, gone=TEXT, keyName=TEXT, changed=TEXT))
    marked = text_of(first).replace("= 3 [", "= 3 [(toolcell.v1.sensitive) = true, ")
    (first,) = load([write(tmp_path, marked)], cache).contracts
    schema = having(new=TEXT, changed=NUMBER, keyName=TEXT, a=TEXT)
    second = convert(schema, first)
    numbers = {field.name: field.number for field in second.method.input_type.fields}
    assert numbers == {"a": 1, "key_name": 3, "new": 5, "changed": 6}
    assert "reserved 2, 4;" in text_of(second)
    assert second.decode_arguments('{"keyName": "x"}').sensitive == ["/keyName"]
    assert text_of(convert(schema, second)) == text_of(second)


def test_a_definition_is_part_of_the_digest(convert):
    schema = having(a={"anyOf": [{"$ref": "#/$defs/A"}, TEXT]})
    digests = {convert(schema | {"$defs": {"A": each}}).digest for each in (NUMBER, {})}
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("when", "problem"),
    [
        ("args.userId > 3 && args.unit == 'km' && args.note != null", ""),
        ("args.tags.exists(t, t == 'x') || args.options.depth > 1", ""),
        ("args.user_id > 3", "The nearest is 'userId'"),
        ("args.userId == 'x'", "never equals"),
        ("args.unit == 'kn'", "is never 'kn'"),
    ],
)
def test_rules_are_checked_against_the_fields(convert, when, problem):
    fields = having(
        userId=NUMBER,
        unit={"enum": ["km", "mi"]},
        note={"type": ["string", "null"]},
        tags={"type": "array", "items": TEXT},
        options=having(depth=NUMBER),
    )
    rule = {"name": "r", "tools": ["it"], "when": when, "effect": "deny"}
    found = check_rules(Config.model_validate({"rules": [rule]}), {"it": convert(fields)}, {})
    said = " ".join([*found.errors, *found.warnings.values(), *found.withheld.values()])
    assert problem in said and bool(said) == bool(problem)


@pytest.mark.parametrize(
    ("arguments", "is_denied"),
    [
        ({"n": [1]}, False),
        ({"n": [4]}, True),
        ({"n": [4.5]}, True),
        ({"n": [2**70]}, True),
        ({}, True),
    ],
)
def test_a_rule_reads_any_number_as_a_double_and_denies_what_it_cannot_read(
    convert, arguments, is_denied
):
    contract = convert(having(n={"type": "array", "items": {"type": "number"}}))
    rules = Rulebook([Rule(name="r", tools=["it"], when="args.n[0] * 1.5 > 3.0", effect="deny")])
    values = contract.decode_arguments(json.dumps(arguments))
    assert bool(rules.first_match(Caller("me"), "it", values)) == is_denied


def test_rules_added_by_hand_apply_and_use_the_names_in_json(convert, tmp_path, cache):
    text = text_of(convert(having(userId=NUMBER)))
    text = text.replace("= 1 [", "= 1 [(buf.validate.field).int64.lt = 5, ", 1)
    text = text.replace("import ", 'import "buf/validate/validate.proto";\nimport ', 1)
    (contract,) = load([write(tmp_path, text)], cache).contracts
    assert received(contract, {"userId": 4}) == '{"userId":4}'
    with pytest.raises(Invalid, match="userId: got 5"):
        received(contract, {"userId": 5})


async def test_a_schema_that_takes_for_ever_is_stopped_off_the_event_loop(convert):
    # Each level refers twice to the next, so a value that fits is checked 2**60 times.
    levels = {f"L{n}": {"oneOf": [{"$ref": f"#/$defs/L{n + 1}"}] * 2} for n in range(60)}
    schema = having(slow={"$ref": "#/$defs/L0"}, quick=TEXT)
    contract = convert(schema | {"$defs": levels | {"L60": {}}})
    threads = []

    def decode(text):
        threads.append(threading.current_thread())
        return contract.decode_arguments(text)

    with pytest.raises(Invalid, match="need more than 1 s of CPU time"):
        await asyncio.wait_for(contract.checked(10, decode, '{"slow": 1}'), 60)
    assert (await contract.checked(10, decode, '{"quick": ""}')).plain == {"quick": ""}
    assert threading.current_thread() not in threads


def test_a_schema_written_by_hand_cannot_refer_outside_its_file(convert, tmp_path, cache):
    text = text_of(convert(having(a=NUMBER | {"minimum": 1})))
    outside = text.replace('"minimum": 1', '"$ref": "file:///schema.json"')
    assert "no `json_definition`" in load([write(tmp_path, outside)], cache).problems["it"]
    (invalid,) = load([write(tmp_path, text.replace(": 1}", ': "x"}'))], cache).contracts
    assert "a schema is invalid" in invalid.schema_problems()[0]
    with pytest.raises(Invalid):
        received(invalid, {"a": 1})
