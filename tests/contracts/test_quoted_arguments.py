"""Arguments that a model or an MCP client has put in quotes, and text that it has escaped."""

import json

import pytest

from toolcell.requests import execute_request
from toolcell.v1 import runtime_pb2 as api
from toolcell_runtime.contracts import Invalid

MIB = 1024 * 1024


def decoded(tools, arguments, dialect=api.DIALECT_MCP):
    return tools["types"].decode_arguments(json.dumps(arguments), dialect).plain


@pytest.mark.parametrize("dialect", [api.DIALECT_MCP, api.DIALECT_OPENAI, api.DIALECT_ANTHROPIC])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("small", 3),
        ("huge", 2**64 - 1),
        ("real", 0.1),
        ("flag", True),
        ("boxed", 7),
        ("colours", ["RED"]),
        ("totals", {"a": 1}),
        ("day", {"year": 2030, "month": 1, "day": 2}),
        ("extra", {"a": "1"}),
        ("row", ["[1]"]),
    ],
)
def test_a_quoted_value_is_that_value_except_in_the_plain_dialect(tools, dialect, field, value):
    assert decoded(tools, {field: json.dumps(value)}, dialect)[field] == value
    with pytest.raises(Invalid):
        decoded(tools, {field: json.dumps(value)}, api.DIALECT_UNSPECIFIED)


def test_quotes_are_taken_off_at_any_depth_and_never_off_text(tools):
    given = {"reals": '["1.5", 2]', "totals": {"a": "1"}, "text": '"3"', "anything": "[1]"}
    wanted = given | {"reals": [1.5, 2.0], "totals": {"a": 1}}
    assert decoded(tools, given).items() >= wanted.items()
    assert decoded(tools, json.dumps(given)).items() >= wanted.items()


@pytest.mark.parametrize(
    ("field", "text"),
    [
        *[("small", text) for text in ("", "1.5", "007", "1,000", "true", "null", '"3"', "3 4")],
        ("flag", "1"),
        ("flag", "yes"),
        ("real", "NaN"),
        ("reals", "1"),
        ("totals", '{"a": 1, "a": 2}'),
        ("extra", "[]"),
    ],
)
def test_a_quoted_value_of_another_type_is_refused(tools, field, text):
    with pytest.raises(Invalid, match=f"{field}: got .*, expected"):
        decoded(tools, {field: text})


def test_rules_and_redaction_apply_to_what_was_in_the_quotes(tools):
    order = {"customer": "Ada", "items": '[{"sku": "a", "price": "-1"}]'}
    with pytest.raises(Invalid, match=r"items\[0\].price: got -1.0"):
        tools["rules"].decode_arguments(json.dumps(order), api.DIALECT_MCP)
    login = json.dumps({"others": json.dumps({"a": {"password": "x"}})})
    values = tools["log_in"].decode_arguments(login, api.DIALECT_MCP)
    assert "/others/a/password" in values.sensitive


def test_null_means_no_arguments(tools):
    assert decoded(tools, None) == decoded(tools, {})
    with pytest.raises(Invalid, match="customer: is required"):
        tools["rules"].decode_arguments("null")


@pytest.mark.parametrize("letter", ["я", "語", "😀"])
def test_the_limit_counts_utf8_bytes_however_the_text_is_escaped(tools, letter):
    fits = letter * (7 * MIB // len(letter.encode()))
    assert decoded(tools, {"text": fits})["text"] == fits
    with pytest.raises(Invalid, match="8 MiB"):
        decoded(tools, {"text": letter * (9 * MIB // len(letter.encode()))})


def test_the_client_sends_text_unescaped_but_for_a_lone_surrogate():
    request = execute_request("t", {"a": "я😀", "b": "\ud800"}, {})
    assert request.arguments_json == '{"a":"я😀","b":"\\ud800"}'
