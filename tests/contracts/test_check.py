import json

import pytest

from tests.contracts.authoring import FIELDS, proto, write
from tests.harness import Site
from toolcell_runtime.contracts import load
from toolcell_runtime.contracts.lint.breaking import breaking_changes, load_baseline
from toolcell_runtime.contracts.lint.quality import review
from toolcell_runtime.contracts.loading import BUILT_IN


def string(comment, name="unit", options=""):
    return {"fields": f"// {comment}\n  string {name} = 1 {options};"}


LISTED = '[(buf.validate.field).string = {in: ["celsius", "kelvin"]}]'
MANY = "enum Many {" + "".join(f"V{n} = {n};" for n in range(1001)) + "}"
CASES = [
    ({}, []),
    ({"comment": "預測某個城市明天的天氣和溫度"}, []),
    ({"comment": ""}, ["missing-description"]),
    ({"fields": "string city = 1;"}, ["missing-description"]),
    ({"comment": "A helper tool that processes weather data."}, ["vague-description"]),
    (string("TODO"), ["vague-description"]),
    (string("Either celsius or kelvin."), ["free-string"]),
    (string("The unit: celsius, fahrenheit or kelvin."), ["free-string"]),
    (string('May be "celsius" or "kelvin".'), ["free-string"]),
    (string("Either celsius or kelvin.", options=LISTED), []),
    (string('A city, such as "Oslo" or "Lima".'), []),
    (string("The name or address of a place."), []),
    (string("What to do.", "action"), ["catch-all"]),
    ({"fields": "// Which.\n  Many many = 1;", "more": MANY}, ["provider-limit"]),
    ({"comment": "Predicts weather. " * 60}, ["provider-limit"]),
]


@pytest.fixture(scope="module")
def cases(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("cases")
    for number, (parts, _) in enumerate(CASES):
        write(root / f"{number:02}", proto(f"Case{number}", **parts))
    return load([root], cache).contracts


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_fault_is_found_and_its_sound_twin_passes(cases, number):
    assert [finding.rule for finding in review([cases[number]])] == CASES[number][1]


def test_look_alikes_and_crowds_are_found(cases):
    plain, chinese, twin = cases[0], cases[1], cases[9]
    assert review([plain, chinese], max_tools=2) == []
    assert [each.rule for each in review([plain, chinese], max_tools=1)] == ["too-many-tools"]
    assert [(each.rule, each.tool) for each in review([twin], [plain])] == [("look-alike", "case9")]


def test_names_that_differ_only_in_form_look_alike(tmp_path, cache):
    comments = {
        "GetOrder": "Finds a purchase.",
        "Orders": "Lists sales.",
        "OrderData": "Dumps rows.",
    }
    for rpc, comment in comments.items():
        write(tmp_path / rpc, proto(rpc, comment=comment))
    findings = review(load([tmp_path], cache).contracts)
    assert [(each.rule, each.tool) for each in findings] == [("look-alike", "orders")]


def test_the_built_in_tools_pass(cache):
    loaded = load([BUILT_IN, BUILT_IN.with_name("optional")], cache)
    assert loaded.contracts
    assert (loaded.problems, review(loaded.contracts)) == ({}, [])


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"fields": FIELDS + " optional int32 days = 2;", "comment": "Reworded."}, None),
        ({"fields": "int32 city = 1;"}, "changed type"),
        ({"fields": "string town = 1;"}, "changed name"),
        ({"fields": 'reserved 1; reserved "city";'}, "was deleted"),
        ({"fields": "string city = 1 [(buf.validate.field).required = true];"}, "newly required"),
        ({"options": 'name: "predict" handler: "a:b"'}, "gone or renamed"),
        ({"package": "forecast.v2"}, "typed callers"),
    ],
)
def test_a_change_that_breaks_clients_is_found(tmp_path, cache, parts, words):
    (before,) = load([write(tmp_path / "before", proto())], cache).contracts
    write(tmp_path / "export", before.descriptor_set, "descriptors.binpb")
    now = load([write(tmp_path / "now", proto(**parts))], cache).contracts
    found = [
        each.message for each in breaking_changes(now, load_baseline(tmp_path / "export", cache))
    ]
    assert any(words in message for message in found) if words else found == []


RULE_CHANGES = [
    ("int32", "int32.lte = 14", "int32.lte = 7", ["int32.lte"]),
    ("int32", "int32.lte = 7", "int32.lte = 14", []),
    ("int32", "int32.gte = 1", "int32.gt = 1", ["int32.gt"]),
    ("int32", "int32.gt = 1", "int32.gte = 1", []),
    ("int32", "int32.gt = 1", "int32 = {gt: 1, lt: 9, example: 2}", ["int32.lt"]),
    ("int32", "int32 = {in: [1, 2]}", "int32 = {in: [1]}", ["int32.in"]),
    ("int32", "int32 = {in: [1]}", "int32 = {in: [1, 2]}", []),
    ("int32", "int32 = {not_in: [1]}", "int32 = {not_in: [1, 2]}", ["int32.not_in"]),
    ("string", "string.min_len = 1", "string.min_len = 2", ["string.min_len"]),
    ("string", "string.min_len = 1", "string.email = true", ["string.email"]),
    ("string", "string.max_len = 1", "cel_expression = 'this != \\'a\\''", ["cel"]),
    ("string", "string.pattern = 'a'", "string.example = 'b'", []),
]


def test_a_tightened_rule_is_found_and_a_loosened_one_is_not(tmp_path, cache):
    def version(side):
        fields = "".join(
            f"optional {each[0]} f{n} = {n} [(buf.validate.field).{each[side]}];"
            for n, each in enumerate(RULE_CHANGES, 1)
        )
        return load([write(tmp_path / str(side), proto(fields=fields))], cache).contracts

    found = [each.message.partition(" is ")[0] for each in breaking_changes(version(2), version(1))]
    assert found == [
        f"the rule {rule} of f{n}" for n, each in enumerate(RULE_CHANGES, 1) for rule in each[3]
    ]


def test_the_command_exits_non_zero_for_ci(tmp_path):
    site = Site(tmp_path, 'tool_folders = ["tools"]')
    write(tmp_path / "old", proto(fields="int32 city = 1;"))
    write(tmp_path / "tools" / "good", proto())
    write(tmp_path / "tools" / "good", "def run(city): pass", "handler.py")
    assert site.cli("check").returncode == 0
    changed = site.cli("check", "--against", "old")
    assert changed.returncode == 1
    assert "good/tool.proto:13: " in changed.stdout
    write(tmp_path / "tools" / "broken", "message {")
    broken = site.cli("check", "--json")
    assert broken.returncode == 1
    assert [each["rule"] for each in json.loads(broken.stdout)["findings"]] == ["broken"]
