"""JSON with very many values is checked in a worker process, with the same results as here."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.contracts.authoring import proto, write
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


@given(st.lists(st.text('"\\,a', max_size=6), max_size=5))
def test_no_strings_hide_the_values_after_them(strings):
    assert offload.has_many_values(f"{json.dumps([*strings, 0])[:-1]}{',0' * len(NUMBERS)}]")


def test_a_long_text_stays_in_this_process():
    assert not offload.has_many_values(json.dumps({"text": '"a\\",' + "1,2" * 1_000_000}))
    assert offload.has_many_values(b"[" + b"{}," * 60_000 + b"0]")
