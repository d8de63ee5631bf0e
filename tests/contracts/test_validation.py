import json

import pytest

from toolcell.v1 import runtime_pb2 as api
from toolcell_runtime.contracts import Invalid, nearest, redact
from toolcell_runtime.contracts.validation.redaction import replace, spellings

MIB = 1024 * 1024


def refusal(contract, arguments, dialect=api.DIALECT_UNSPECIFIED):
    with pytest.raises(Invalid) as raised:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        contract.decode_arguments(text, dialect)
    return raised.value


@pytest.mark.parametrize(
    ("field", "bad", "good", "plain"),
    [
        ("blob", '"hello world!"', '"aGk"', "aGk="),
        ("blob", '"!!!"', '"-_8="', "+/8="),
        ("blob", '"aGl="', '""', ""),
        ("colour", "1", '"RED"', "RED"),
        ("colour", '"red"', '"GREEN"', "GREEN"),
        ("colour", '"COLOUR_UNSPECIFIED"', '"RED"', "RED"),
        ("real", "true", "1", 1.0),
        ("real", "1e400", "1e300", 1e300),
        ("real", "1e-400", "5e-324", 5e-324),
        ("real", "9007199254740993", "1000000000000000000000000", 1e24),
        ("real", '"NaN"', "0.1", 0.1),
        ("single", "16777217", "0.1", 0.1),
        ("single", "1e39", "3.4028235e38", 3.4028235e38),
        ("small", "1.5", "2.0", 2),
        ("small", "1.0000000000000000000001", "1e2", 100),
        ("small", "2147483648", "2147483647", 2**31 - 1),
        ("small", "1e999999999", "0", 0),
        ("small", "true", "1", 1),
        ("big_n", '"1"', "9007199254740993.0", 2**53 + 1),
        ("huge", "-1", "18446744073709551615", 2**64 - 1),
        ("flag", "0", "false", False),
        ("text", "null", '""', ""),
        ("nothing", "[]", "{}", {}),
        ("nothing", '""', "{}", {}),
        ("reals", "[1, null]", "[1]", [1.0]),
        ("extra", '{"n": 9007199254740993}', '{"n": 9007199254740992}', {"n": 2**53}),
        ("row", "{}", "[1, 1.5, null]", [1, 1.5, None]),
        ("anything", "[1e999]", "null", None),
        ("at", '"2030-01-01T00:00:00"', '"2030-01-01T01:00:00+01:00"', "2030-01-01T00:00:00Z"),
        ("at", '"2030-02-30T00:00:00Z"', '"0001-01-01T00:00:00Z"', "0001-01-01T00:00:00Z"),
        (
            "at",
            '"0001-01-01T00:00:00+01:00"',
            '"1969-12-31T23:59:59.5Z"',
            "1969-12-31T23:59:59.500Z",
        ),
        ("waits", '["1.0000000001s"]', '["-0.5s"]', ["-0.500s"]),
        ("mask", '"a_b"', '"aB,c.d"', "aB,c.d"),
        ("switches", '{"yes": 1}', '{"true": 1}', {"true": 1}),
        ("nodes", '{"01": {}}', '{"-1": {}}', {"-1": {"label": "", "children": []}}),
    ],
)
def test_a_value_is_kept_exactly_or_refused(tools, field, bad, good, plain):
    error = refusal(tools["types"], f'{{"{field}": {bad}}}')
    assert error.violations[0].path.startswith(field)
    value = tools["types"].decode_arguments(f'{{"{field}": {good}}}').plain[field]
    assert repr(value) == repr(plain)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"text": "a", "text": "b"}', "duplicate key"),
        ('{"extra": {"a": 1, "a": 1}}', "duplicate key"),
        ('{"bigN": 1}', "Did you mean big_n?"),
        ('{"city": "Oslo", "zip": 1}', "at most one"),
        ('{"text": "\\ud800"}', "not valid JSON"),
        ('{"text": "\ud800"}', "not valid JSON"),
        ('{"text": "é",\n"real": NaN}', "no NaN or Infinity"),
        ('{"real": -Infinity}', "no NaN or Infinity"),
        ("```json\n{}\n```", "Markdown fence"),
        ("{'text': 'a'}", "double quotes"),
        ('{"real": 1e99999999999999999999999}', "not valid JSON"),
        ('{"text": "hel', "line 1 column"),
        ("[]", "expected an object"),
        ("[" * 100_000, "32 levels"),
        (" " * (8 * MIB + 1), "8 MiB"),
        ('{"nodes": {"1": {"children": [' + "{}," * 500_000 + "{}]}}}", "8 MiB"),
    ],
    ids=lambda value: value[:20].encode("ascii", "replace").decode(),
)
def test_bad_json_is_refused_with_its_cause(tools, text, words):
    assert words in str(refusal(tools["types"], text))


def test_the_deepest_value_allowed_survives_the_wire(tools):
    def nested(levels):
        return '{"extra":' + '{"a":' * (levels - 1) + "1" + "}" * levels

    message = tools["types"].decode_arguments(nested(32)).message
    assert type(message).FromString(message.SerializeToString()) == message
    assert "32 levels" in str(refusal(tools["types"], nested(33)))


def test_one_error_lists_every_bad_field(tools):
    items = [{"sku": "A", "price": "x"}, 7, {"sku": "a", "price": -1}]
    error = refusal(tools["rules"], {"custmer": "Ada", "items": items, "extras": {"a b": 11}})
    assert str(error).splitlines() == [
        "custmer: no such field. Did you mean customer?",
        "customer: is required, expected a string",
        'items[0].price: got "x", expected a number',
        "items[1]: got 7, expected an object",
        'items[0].sku: got "A", but does not match regex pattern `^[a-z]+$`',
        "items[2].price: got -1.0, but must be greater than 0",
        'extras["a b"]: got 11, but must be less than 10',
    ]


def test_an_error_stays_short_however_bad_the_input(tools):
    error = refusal(tools["types"], {"reals": ["x" * 1000] * 5000, "y" * 100_000: 1})
    assert len(error.violations) == 101
    assert len(str(error)) < 10_000


def test_a_default_fills_a_gap_but_never_replaces_a_zero(tools):
    order = {"customer": "Ada", "items": [{"sku": "a", "price": 1}]}
    assert tools["rules"].decode_arguments(json.dumps(order)).plain["priority"] == 2
    assert (
        tools["rules"].decode_arguments(json.dumps(order | {"priority": 0})).plain["priority"] == 0
    )


def test_a_models_null_means_left_out(tools):
    values = tools["types"].decode_arguments(
        '{"maybe": null, "city": null, "zip": 0}', api.DIALECT_MCP
    )
    assert {"maybe", "city", "zip"} & values.plain.keys() == {"zip"}


def test_strict_encodings_are_held_to_the_same_standard(tools):
    strict, types = api.DIALECT_ANTHROPIC_STRICT, tools["types"]
    pair = {"key": "a", "value": 1}
    assert "twice" in str(refusal(types, {"totals": [pair, pair]}, strict))
    assert "not valid JSON" in str(refusal(types, {"extra": "{"}, strict))
    values = types.decode_arguments(json.dumps({"totals": [pair], "colour": "Red"}), strict)
    assert (values.plain["totals"], values.plain["colour"]) == ({"a": 1}, "RED")


def test_results_keep_zeros_and_unescaped_text(tools):
    result = tools["types"].check_result(b'{"text": "Troms\\u00f8", "maybe": 0, "city": null}')
    assert result.json.startswith('{"text":"Tromsø","flag":false,"blob":"","small":0,'.encode())
    assert result.plain["maybe"] == 0
    assert "city" not in result.plain


def test_a_result_may_be_protojson_but_not_say_a_field_twice(tools):
    assert tools["types"].check_result(b'{"bigN": "9007199254740993"}').plain["big_n"] == 2**53 + 1
    with pytest.raises(Invalid, match="twice"):
        tools["types"].check_result(b'{"bigN": 1, "big_n": 2}')


def test_a_handler_may_return_none_only_for_an_empty_response(tools):
    assert tools["tree"].check_result(b"null").json == b"{}"
    with pytest.raises(Invalid, match="expected an object"):
        tools["types"].check_result(b"null")


@pytest.mark.parametrize(
    "fields",
    [{"colour": 99}, {"real": float("nan")}, {"single": float("inf")}, {"at": {"seconds": 2**60}}],
)
def test_a_typed_request_that_json_cannot_hold_is_refused(tools, fields):
    with pytest.raises(Invalid, match=next(iter(fields))):
        tools["types"].arguments_from(tools["types"].request_class(**fields))


def test_a_typed_request_with_an_unknown_field_is_refused(tools):
    message = tools["tree"].request_class(children=[{"label": "a"}])
    assert tools["tree"].arguments_from(message).plain["children"][0]["label"] == "a"
    message.children[0].MergeFromString(b"\xf8\x01\x01")
    with pytest.raises(Invalid, match="does not know"):
        tools["tree"].arguments_from(message)


@pytest.mark.parametrize(
    "text",
    [
        '{"password": "hunter2hunter2"}',
        '{"password": ["hunter2"]}',
        '{"pasword": "hunter2"}',
        '{"user": "hunter2", "password": "hunter2"}',
        '{"pins": {"hunter2": "hunter2"}}',
        '{"pins": {"hunter2": 1, "hunter2": 1}}',
        '{"others": {"a": {"password": "hunter2hunter2"}}}',
        '{"others": {"a": "{\\"password\\": \\"hunter2\\"}"}}',
        '"{\\"password\\": \\"hunter2\\"}"',
        '{"password": "hunter2',
    ],
)
def test_a_sensitive_value_is_never_echoed(tools, text):
    assert "hunter2" not in str(refusal(tools["log_in"], text))


def test_a_value_beside_a_sensitive_one_is_echoed(tools):
    assert "got 12345" in str(refusal(tools["log_in"], {"user": 12345}))


def test_sensitive_values_are_redacted_in_json_and_text(tools):
    arguments = {"user": "ada", "pins": {"x": 4321}, "others": {"a/~": {"password": 'hun"ter'}}}
    values = tools["log_in"].decode_arguments(json.dumps(arguments))
    shown = json.loads(redact(values.json, values.sensitive))
    assert shown["user"] == "ada"
    assert shown["pins"] == shown["others"]["a/~"]["password"] == "[redacted]"
    text = 'ada: hun"ter, "hun\\"ter", 4321'
    assert (
        replace(text, spellings(values.json, values.sensitive))
        == 'ada: [redacted], "[redacted]", [redacted]'
    )
    assert redact(b"{not json", [""]) == redact(b"{}", ["/gone"]) == b'"[redacted]"'


def test_nearest_names_come_best_first():
    assert nearest("RunPyton", ["calculate", "run_shell", "run_python"])[0] == "run_python"
    assert nearest("weather", ["get_current_weather_report"]) == ["get_current_weather_report"]
    assert nearest("zzz", ["calculate"]) == []
