"""Schemas and the validator agree, on generated messages and on damaged ones."""

import contextlib
import copy
import json
from functools import cache

import pytest
from google.protobuf import message_factory, struct_pb2
from google.protobuf.descriptor import FieldDescriptor as F
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.contracts.providers import DIALECTS, assert_accepted, written_to
from toolcell_runtime.contracts import Invalid

TEXT = st.text(max_size=5)
FINITE = {"allow_nan": False, "allow_infinity": False}
SCALARS = {
    F.CPPTYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    F.CPPTYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    F.CPPTYPE_UINT32: st.integers(0, 2**32 - 1),
    F.CPPTYPE_UINT64: st.integers(0, 2**64 - 1),
    F.CPPTYPE_DOUBLE: st.floats(**FINITE),
    F.CPPTYPE_FLOAT: st.floats(width=32, **FINITE),
    F.CPPTYPE_BOOL: st.booleans(),
    F.CPPTYPE_STRING: TEXT,
}
LEAVES = st.none() | st.booleans() | st.integers(-20, 20) | st.floats(**FINITE) | TEXT
JSON = st.recursive(
    LEAVES, lambda j: st.lists(j, max_size=4) | st.dictionaries(TEXT, j, max_size=3), max_leaves=5
)
NANOS = st.integers(0, 999_999_999)


def draw_scalar(draw, field):
    if field.enum_type:
        values = [v.number for v in field.enum_type.values if "UNSPECIFIED" not in v.name]
        return draw(st.sampled_from(values))
    return draw(st.binary(max_size=5) if field.type == F.TYPE_BYTES else SCALARS[field.cpp_type])


def draw_into(draw, message, depth=0):
    message.SetInParent()
    match message.DESCRIPTOR.name:
        case "Timestamp":
            message.seconds = draw(st.integers(-62_135_596_800, 253_402_300_799))
            message.nanos = draw(NANOS)
        case "Duration":
            sign = draw(st.sampled_from([1, -1]))
            message.seconds = sign * draw(st.integers(0, 315_576_000_000))
            message.nanos = sign * draw(NANOS)
        case "FieldMask":
            message.paths.extend(draw(st.lists(st.sampled_from(["a", "b.c_d"]), max_size=2)))
        case "Value":
            holder = struct_pb2.ListValue()
            holder.append(draw(JSON))
            message.ParseFromString(holder.values[0].SerializeToString())
        case _ if depth < 4 and message.DESCRIPTOR.fields:
            fields = st.lists(
                st.sampled_from(list(message.DESCRIPTOR.fields)), max_size=12 >> depth
            )
            for field in draw(fields):
                draw_field(draw, message, field, depth + 1)
    return message


def draw_field(draw, message, field, depth):
    target = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, value = field.message_type.fields
        if value.message_type:
            draw_into(draw, target[draw_scalar(draw, key)], depth)
        else:
            target[draw_scalar(draw, key)] = draw_scalar(draw, value)
    elif field.message_type:
        item = message_factory.GetMessageClass(field.message_type)()
        (target.add() if field.is_repeated else target).CopyFrom(draw_into(draw, item, depth))
    elif field.is_repeated:
        target.append(draw_scalar(draw, field))
    else:
        setattr(message, field.name, draw_scalar(draw, field))


ORDERS = st.fixed_dictionaries(
    {
        "customer": st.text(min_size=1, max_size=5),
        "priority": st.integers(0, 5),
        "items": st.lists(
            st.fixed_dictionaries(
                {"sku": st.text("abc", min_size=1), "price": st.floats(0, 9, exclude_min=True)}
            ),
            min_size=1,
            max_size=3,
        ),
    },
    optional={
        "coupon": st.sampled_from(["", "SAVE", "日本語版"]),
        "speed": st.sampled_from(["slow", "fast"]),
        "extras": st.dictionaries(st.text(max_size=3), st.integers(0, 9), max_size=2),
        "shelves": st.lists(st.integers(0, 3), unique=True),
        "wrap": st.just("RED"),
        "outside": st.sampled_from([4, 11]),
    },
)


def draw_message(draw, contract):
    if contract.name == "rules":
        return contract.request_class(**draw(ORDERS))
    return draw_into(draw, contract.request_class())


@cache
def schema_validator(schema):
    return Draft202012Validator(json.loads(schema))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_schema_is_valid_and_within_its_providers_subset(tools, dialect):
    for contract in tools.values():
        schema = json.loads(contract.input_schema(dialect))
        Draft202012Validator.check_schema(schema)
        assert_accepted(schema, dialect)


@pytest.mark.parametrize("name", ["types", "rules", "tree"])
@given(data=st.data())
def test_a_valid_message_comes_back_equal_in_every_dialect(tools, name, data):
    contract = tools[name]
    message = draw_message(data.draw, contract)
    values = contract.arguments_from(message)
    for dialect in DIALECTS:
        validator = schema_validator(contract.input_schema(dialect))
        written = written_to(validator.schema, json.loads(values.json), dialect)
        validator.validate(written)
        decoded = contract.decode_arguments(json.dumps(written), dialect)
        assert decoded.message == message
        assert decoded.json == values.json
    if contract.response_class is contract.request_class:
        assert contract.check_result(values.json).json == values.json
        schema_validator(contract.output_schema()).validate(values.plain)


def damage(draw, value, names):
    """Changes one place: sets it to any JSON, removes it, or repeats it."""
    parent = value
    while True:
        steps = list(parent) if isinstance(parent, dict) else list(range(len(parent)))
        step = draw(st.sampled_from(steps)) if steps else None
        if step is None or not isinstance(parent[step], dict | list) or draw(st.booleans()):
            break
        parent = parent[step]
    how = draw(st.sampled_from(["set", "set", "add", "remove"])) if steps else "add"
    if how == "set":
        parent[step] = draw(LEAVES | JSON)
    elif how == "remove":
        del parent[step]
    elif isinstance(parent, dict):
        parent[draw(st.sampled_from(names) | TEXT)] = draw(LEAVES | JSON)
    else:
        parent.append(copy.deepcopy(parent[step]) if steps else draw(JSON))


@pytest.mark.parametrize("name", ["types", "rules"])
def test_the_validator_refuses_what_the_plain_schema_refuses(tools, name):
    contract = tools[name]
    validator = schema_validator(contract.input_schema())
    verdicts = []

    @settings(max_examples=250)
    @given(st.data())
    def check(data):
        value = json.loads(contract.arguments_from(draw_message(data.draw, contract)).json)
        damage(data.draw, value, list(validator.schema["properties"]))
        verdicts.append(validator.is_valid(value))
        if not verdicts[-1]:
            with pytest.raises(Invalid):
                contract.decode_arguments(json.dumps(value))

    check()
    assert verdicts.count(False) > 60
    assert verdicts.count(True) > 6


@settings(max_examples=300)
@given(st.data())
def test_any_input_is_refused_or_decodes_to_a_fixed_point(tools, data):
    contract = tools[data.draw(st.sampled_from(sorted(tools)))]
    names = st.sampled_from(list(contract.request.fields))
    objects = st.dictionaries(names, JSON | JSON.map(json.dumps), max_size=2).map(json.dumps)
    text = data.draw(objects | st.text('{}[]":,\\u0d8e-.1 \ud800', max_size=20))
    values = None
    with contextlib.suppress(Invalid):
        values = contract.decode_arguments(text, data.draw(st.sampled_from(DIALECTS)))
    if values:
        again = contract.decode_arguments(values.json.decode())
        assert (again.json, again.message) == (values.json, values.message)
