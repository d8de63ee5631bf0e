"""One author's rules must not hold up the runtime."""

import asyncio
import json

import pytest

from tests.contracts.authoring import proto, write
from tests.contracts.test_loading import ENDLESS
from toolcell_runtime.contracts import Invalid, load, shape_builder
from toolcell_runtime.contracts.validation import decoder, validator

PREDEFINED = """extend buf.validate.StringRules {
  optional bool short = 50000 [(buf.validate.predefined).cel = {expression: "size(this) < 3"}];
}"""


def rule(text, kind="string"):
    return f"{kind} a = 1 [(buf.validate.field).{text}];"


CONTRACTS = {
    "Plain": proto("Plain", rule("string.max_len = 2")),
    "Pattern": proto("Pattern", rule('string.pattern = "^.{0,2}$"')),
    "Listed": proto("Listed", rule(f"string = {{in: {[*map(str, range(400)), 'ok']}}}")),
    "Predefined": proto(
        "Predefined", rule("string.(short) = true", "optional string"), more=PREDEFINED
    ).replace("proto3", "proto2"),
    "Items": proto("Items", rule('repeated.items.string.pattern = "a"', "repeated string")),
    "Trap": proto("Trap", rule(f"cel_expression = \"this != 'spring' || {ENDLESS}\"")),
    "Wide": proto(
        "Wide",
        "repeated Row rows = 1;",
        more="message Row {" + "".join(f"optional bool f{n} = {n};" for n in range(1, 201)) + "}",
    ),
}


@pytest.fixture(scope="module")
def costly(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("costly")
    for name, text in CONTRACTS.items():
        write(root / name, text)
    loaded = load([root], cache)
    assert loaded.problems == {}
    return {contract.name: contract for contract in loaded.contracts}


def check(contract, value):
    return contract.checked(0, contract.decode_arguments, json.dumps({"a": value}))


def test_only_plain_rules_run_in_the_runtime(costly):
    assert [name for name in costly if not costly[name].definitions.validator.in_subprocess] == [
        "plain"
    ]


@pytest.mark.parametrize("name", ["plain", "pattern", "listed", "predefined"])
async def test_a_rule_holds_wherever_it_runs(costly, name):
    assert (await check(costly[name], "ok")).plain == {"a": "ok"}
    with pytest.raises(Invalid, match=r'^a: got "long", but '):
        await check(costly[name], "long")


async def test_an_endless_rule_fails_its_own_call_and_holds_up_no_other(costly):
    sprung = asyncio.create_task(check(costly["trap"], "spring"))
    await asyncio.sleep(0)
    await check(costly["plain"], "ok")
    assert not sprung.done()
    await check(costly["pattern"], "ok")
    with pytest.raises(Invalid, match="more than 1 s of CPU time"):
        await sprung
    assert (await check(costly["trap"], "ok")).plain == {"a": "ok"}


async def test_a_child_that_died_while_idle_fails_no_call(costly):
    await check(costly["pattern"], "ok")
    validator._workers.idle[-1].process.kill()
    validator._workers.idle[-1].process.wait()
    assert (await check(costly["pattern"], "ok")).plain == {"a": "ok"}


def test_a_folder_has_one_budget_for_all_its_tools(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(shape_builder, "_FOLDER_CPU_SECONDS", 0)
    for name in "AB":
        write(tmp_path, proto(name, rule('string.pattern = "a"')), f"{name}.proto")
    loaded = load([tmp_path], cache)
    assert [contract.name for contract in loaded.contracts] == ["a"]
    assert "CPU time to load" in loaded.problems["b"]


def test_fields_that_are_left_out_count_as_work(costly, monkeypatch):
    monkeypatch.setattr(decoder, "_MAX_FIELD_VISITS", 1000)
    assert costly["wide"].decode_arguments('{"rows": [{}, {}]}').plain == {"rows": [{}, {}]}
    with pytest.raises(Invalid, match="with those left out"):
        costly["wide"].decode_arguments(json.dumps({"rows": [{}] * 6}))
