"""JSON with very many values is checked in a worker process, with the same results as here."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.contracts.authoring import proto, write
from tests.contracts.importing.converting import contracts_of, tool
from toolcell.v1.record_pb2 import EFFECT_DENY
from toolcell_runtime.contracts import Invalid, load
from toolcell_runtime.contracts.validation import decoder
from toolcell_runtime.core import offload
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules.evaluation import Rulebook

FIELDS = """
repeated int32 numbers = 1 [(buf.validate.field).repeated.items.int32.gte = 0];
string pin = 2 [(toolcell.v1.sensitive) = true, (buf.validate.field).string.pattern = "^[0-9]*$"];
double share = 3;
"""
NUMBERS = [7] * (offload.MANY_VALUES + 1)


@pytest.fixture(scope="module")
def contract(tmp_path_factory, cache):
    write(root := tmp_path_factory.mktemp("many"), proto("Total", FIELDS))
    [contract] = load([root], cache).contracts
    return contract


async def outcome_of(checking):
    try:
        values = await checking
    except Invalid as invalid:
        return str(invalid)
    return values.json, values.sensitive


@pytest.mark.parametrize(
    "more", [{"pin": "12", "share": 2}, {"pin": "secret"}, {"numbers": [*NUMBERS, -1]}, {"x": 1}]
)
async def test_the_worker_gives_what_this_process_would(contract, more, monkeypatch):
    text = json.dumps({"numbers": NUMBERS} | more)

    async def here():
        return contract.decode_arguments(text)

    expected = await outcome_of(here())
    monkeypatch.delattr(decoder.Decoder, "read")
    assert (
        await outcome_of(contract.checked(len(text), contract.decode_arguments, text)) == expected
    )
    assert "secret" not in str(expected)


@pytest.fixture(scope="module")
def other_contracts(tmp_path_factory, cache):
    fields = """
    repeated int32 numbers = 1;
    required string name = 2;
    optional double share = 3 [default = 0.5];
    """
    write(
        root := tmp_path_factory.mktemp("proto2"), proto("Old", fields).replace("proto3", "proto2")
    )
    name = {"$ref": "#/$defs/name"}
    schema = {
        "type": "object",
        "properties": {"numbers": {"type": "array"}, "name": name, "share": {"type": "number"}},
        "required": ["name"],
        "$defs": {"name": {"type": "string", "not": {"const": "no"}}},
    }
    imported = contracts_of([tool(schema)], tmp_path_factory.mktemp("imported"), cache)
    return {"proto2": load([root], cache).contracts[0], "imported": imported["it"]}


@pytest.mark.parametrize("kind", ["proto2", "imported"])
async def test_so_it_does_for_proto2_and_imported_tools(other_contracts, kind):
    contract, valid = other_contracts[kind], []

    async def here(text):
        return contract.decode_arguments(text)

    for more in [{"name": "a"}, {"name": "a", "share": 1}, {"name": "no", "x": None}, {}]:
        text = json.dumps({"numbers": [1]} | more)
        there = offload.run_if(True, contract.decode_arguments, text)
        expected = await outcome_of(here(text))
        assert await outcome_of(there) == expected
        valid.append(not isinstance(expected, str))
    assert valid == [True, True, False, False]


async def test_a_typed_message_goes_there_and_back(contract, monkeypatch):
    monkeypatch.delattr(decoder.Decoder, "read")
    message = contract.request_class(numbers=NUMBERS, share=0.5)
    values = await contract.checked(message.ByteSize(), contract.arguments_from, message)
    assert values.plain == {"numbers": NUMBERS, "pin": "", "share": 0.5}
    data = await offload.run_if(True, values.serialized_message)
    assert contract.request_class.FromString(data) == message


@pytest.mark.parametrize(("count", "denied"), [(len(NUMBERS), True), (0, False)])
def test_rules_read_them_in_the_worker(contract, count, denied, monkeypatch):
    values = contract.decode_arguments(json.dumps({"numbers": NUMBERS, "share": 1}))
    when = f"size(args.numbers) == {count} && args.share * 0.5 < 1.0 && caller.end_user == 'ana'"
    rules = Rulebook([Rule(name="long", when=when, effect="deny")])
    monkeypatch.delattr(type(values), "for_rules")
    matched = rules.first_match(Caller("svc", "Ana"), "total", values)
    assert (matched and (matched.decision.effect, matched.fault)) == (
        (EFFECT_DENY, "") if denied else None
    )


def test_a_worker_that_dies_fails_only_its_own_job():
    with pytest.raises(RuntimeError, match="without an answer"):
        offload.in_worker(os._exit, 1)
    assert offload.in_worker(os.getppid) == os.getpid()


def test_a_worker_is_replaced_when_it_has_grown_and_not_when_the_runtime_has():
    program = """
import os
from toolcell_runtime.core.offload import in_worker
large = b"x" * (200 << 20)
first = in_worker(os.getpid)
assert in_worker(os.getpid) == first
in_worker(exec, "b'x' * (200 << 20)")
assert in_worker(os.getpid) != first
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@given(st.lists(st.text('"\\,a', max_size=6), max_size=5))
def test_no_strings_hide_the_values_after_them(strings):
    assert offload.has_many_values(f"{json.dumps([*strings, 0])[:-1]}{',0' * len(NUMBERS)}]")


def test_a_long_text_stays_in_this_process():
    assert not offload.has_many_values(json.dumps({"text": '"a\\",' + "1,2" * 1_000_000}))
    assert offload.has_many_values(b"[" + b"{}," * 60_000 + b"0]")
