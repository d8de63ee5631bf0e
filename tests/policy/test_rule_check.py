"""Rules are held to their tools' contracts and to the configured names."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.contracts.authoring import proto, write
from toolcell_runtime.contracts import load
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy import PolicyConfig
from toolcell_runtime.policy.rules.checking import check_rules, unmatched_in_roles
from toolcell_runtime.policy.rules.evaluation import Rulebook

FIELDS = """
  double amount = 1; string note = 2; optional int32 count = 3; Speed speed = 4; Payee payee = 5;
  repeated Payee others = 6; map<string, Payee> by_name = 7; google.protobuf.Struct extra = 8;
  google.protobuf.Timestamp at = 9; bytes blob = 10; bool urgent = 11; map<int32, string> ids = 12;
"""
TYPES = """
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
message Payee { string country = 1; Speed speed = 2; repeated string tags = 3; }
enum Speed { option allow_alias = true; SPEED_UNSPECIFIED = 0; SLOW = 1; FAST = 2; QUICK = 2; }
"""
VERSIONS = {
    "first": FIELDS,
    "renamed": FIELDS.replace("amount", "sum"),
    "retyped": FIELDS.replace("double amount", "string amount"),
    "extended": f"{FIELDS} string memo = 13;",
}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The contracts of refund, wire and lookup, for each version of refund."""
    root = tmp_path_factory.mktemp("tools")

    def contract(folder, *parts, **options):
        loaded = load([write(root / folder, proto(*parts, **options))], root / "cache")
        assert loaded.problems == {}
        return loaded.contracts[0]

    others = {
        "wire": contract("wire", "Wire", "double amount = 1; string iban = 2;"),
        "lookup": contract("lookup", "Lookup", "string query = 1; repeated string note = 2;"),
    }
    return {
        name: {"refund": contract(name, "Refund", fields, more=TYPES), **others}
        for name, fields in VERSIONS.items()
    }


@pytest.fixture
def tools(versions):
    return versions["first"]


def config(when="true", tools=("refund",), caller="svc"):
    return PolicyConfig(
        roles={"app": {"tools": ["refund"]}, "customer": {"tools": ["lookpu"]}},
        callers={caller: {"role": "app"}},
        end_users={"*": "customer"},
        rules=[{"name": "review", "tools": tools, "when": when, "effect": "deny"}],
    )


def findings(check):
    return check.errors, check.withheld, check.warnings


CLEAN = ([], {}, {})


@pytest.mark.parametrize(
    ("template", "bad", "good", "said"),
    [
        ("has(args.{0}) && args.{0} > 50", "amout", "amount", "The nearest is 'amount'"),
        ("args.{} > 50", "amout", "amount", "no field 'amout'"),
        ("'{0}' in args && args['{0}'] > 50", "amout", "amount", "no field 'amout'"),
        ("args.urgent || has(args.{})", "cuont", "count", "no field 'cuont'"),
        ("has(args.{})", "byName", "by_name", "'by_name'"),
        ("has(args.payee.{})", "contry", "country", "args.payee has no field"),
        ("args.others.exists(p, has(p.{}))", "sped", "speed", "no field 'sped'"),
        ("has(args.others[0].{})", "sped", "speed", "no field 'sped'"),
        ("args.by_name.all(k, has(args.by_name[k].{}))", "sped", "speed", "no field"),
        ("args.others.filter(p, true).exists(p, has(p.{}))", "sped", "speed", "no field"),
        ("args.others.map(p, p.speed).exists(s, s == '{}')", "fast", "FAST", "never 'fast'"),
        ("args.amount == {}", "'70'", "70", "args.amount (a number) never equals '70' (a string)"),
        ("args.amount != {}", "'70'", "70.5", "never equals"),
        ("args.amount in [1, {}]", "'70'", "70u", "never equals"),
        ("args.amount > {}", "'70'", "70", "fails on"),
        ("args.amount * {} > args.count", "2", "2.0", "fails on"),
        ("args.urgent == {}", "'true'", "true", "never equals"),
        ("args.{}", "note", "urgent", "true or false"),
        ("args.{} && true", "note", "urgent", "true or false"),
        ("args.blob == {}", "b'a'", "'YQ=='", "never equals"),
        (
            "{} == timestamp('2030-01-01T00:00:00Z')",
            "args.at",
            "timestamp(args.at)",
            "never equals",
        ),
        ("{} in args.ids", "1", "'1'", "never equals"),
        ("{} in args.payee.tags", "1", "'a'", "never equals"),
        ("args.payee.tags == {}", "'a'", "['a']", "never equals"),
        ("args.payee.tags == [{}]", "1", "'a'", "never equals"),
        ("args.{}.startsWith('a')", "payee.tags", "note", "fails on"),
        ("args.note.matches('{}')", "(", "[(]", "fails on"),
        ("args.speed == {}", "2", "'FAST'", "never equals"),
        ("args.speed == '{}'", "fast", "FAST", "The nearest is 'FAST'"),
        ("args.speed == '{}'", "QUICK", "FAST", "never 'QUICK'"),
        ("args.speed != '{}'", "SPEED_UNSPECIFIED", "SLOW", "is never"),
        ("args.payee.speed in ['SLOW', '{}']", "FATS", "FAST", "never 'FATS'"),
        ("args.speed.lowerAscii() == '{}'", "FAST", "fast", "never 'FAST'"),
        ("args.speed.startsWith('{}')", "SPEED_", "FA", "has no value"),
        ("!has(args.{})", "note", "count", "args.note is always there"),
        ("args.{} == null", "note", "extra.any", "Test with has()"),
        ("caller.role == '{}'", "ap", "app", "The nearest is 'app'"),
        ("caller.role != '{}'", "customer", "", "never 'customer'"),
        ("['app', '{}'].exists(r, r == caller.role)", "ap", "", "never 'ap'"),
        ("caller.role in {{'{}': 1}}", "App", "app", "never 'App'"),
        ("caller.name in ['local', '{}']", "Svc", "svc", "never 'Svc'"),
        ("caller.name.startsWith('{}')", "x", "s", "has no value"),
        ("caller.service == '{}'", "scv", "svc", "never 'scv'"),
        ("tool.name == '{}'", "refunds", "refund", "never 'refunds'"),
        ("tool.name == '{}'", "wire", "refund", "never 'wire'"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(tools, template, bad, good, said):
    errors = check_rules(config(template.format(bad)), tools).errors
    assert "The rule review" in errors[0] and said in errors[0]
    assert findings(check_rules(config(template.format(good)), tools)) == CLEAN


@pytest.mark.parametrize(
    ("patterns", "when"),
    [
        (["*"], "has(args.amount) && args.amount > 50"),
        (["*"], "args.amount > 50 && has(args.amount)"),
        (["*"], "has(args.iban) ? args.iban.startsWith('X') : false"),
        (["*"], "tool.name == 'refund' && args.note == 'x'"),
        (["*"], "has(args.note) && type(args.note) == string && args.note == 'x'"),
        (["*"], "tool.name.startsWith('look') && 'x' in args.note"),
        (["refund", "wire"], "has(args.iban) || has(args.payee)"),
        (["refund", "wire"], "tool.name == 'wire' && args.iban == 'x'"),
        (["refund"], "false"),
        (["refund"], "args.extra.anything.at[0].all == 1"),
        (["refund"], "args.count != null && int(args.note) > args.count"),
        (["refund"], "!has(args.note) || args.note == ''"),
        (["refund"], "timestamp(args.at) - duration('1h') < timestamp('2030-01-01T00:00:00Z')"),
        (["refund"], "'%s'.format([args.note]).split('/').exists(part, part == '..')"),
        (["refund"], "args.by_name.exists_one(name, name == caller.end_user)"),
        (["refund"], "(args.urgent ? ['a'] : args.payee.tags + ['b']).size() > -args.count"),
    ],
)
def test_a_sound_rule_is_accepted_and_stays_so(tools, patterns, when):
    first = check_rules(config(when, patterns), tools)
    assert findings(first) == CLEAN
    assert findings(check_rules(config(when, patterns), tools, (), first)) == CLEAN


@pytest.mark.parametrize(
    ("patterns", "when", "said"),
    [
        (["refunds"], "true", "no such tool. The nearest is 'refund'"),
        (["wire", "zzz"], "true", "names zzz"),
        (["Ref*"], "true", "matches no tool"),
        (["*"], "has(args.amout) && args.amout > 50", "The nearest is 'amount'"),
        (["*"], "has(args.note) && args.note == 'x'", "does not fit lookup"),
        (["refund", "lookup"], "has(args.amount) && args.amount > 50", "does not fit lookup"),
    ],
)
def test_a_rule_that_misses_its_tools_is_refused(tools, patterns, when, said):
    [error] = check_rules(config(when, patterns), tools).errors
    assert said in error


def test_what_may_be_meant_for_a_later_tool_is_only_reported(tools):
    check = check_rules(config(tools=["refunds*"]), tools)
    assert not check.errors and "matches no tool" in check.warnings["refunds*"]
    [slip] = unmatched_in_roles(config(), tools)
    assert "[roles.customer] names lookpu" in slip and "'lookup'" in slip


def test_a_folder_that_does_not_load_excuses_an_unknown_tool_until_it_loads(tools):
    rest, broken = {"wire": tools["wire"]}, ["/tools/refund"]
    assert check_rules(config(tools=["wier"]), rest, broken).errors
    for when, withheld in [("has(args.amout)", {"refund"}), ("has(args.count)", set())]:
        first = check_rules(config(when), rest, broken)
        assert not first.errors and "refund" in first.warnings
        assert check_rules(config(when), tools, (), first).withheld.keys() == withheld


@pytest.mark.parametrize("patterns", [["refund"], ["refund", "wire"], ["ref*"], ["*"]])
@pytest.mark.parametrize("change", ["renamed", "retyped"])
def test_a_tool_that_stops_fitting_a_rule_is_withheld(versions, patterns, change):
    rules = config("has(args.amount) && args.amount == 70", patterns)
    check = check_rules(rules, versions["first"])
    for _ in range(2):
        check = check_rules(rules, versions[change], (), check)
        assert not check.errors and list(check.withheld) == ["refund"]
    assert findings(check_rules(rules, versions["extended"], (), check)) == CLEAN


def test_removing_a_tool_is_reported_and_renaming_a_caller_is_refused(tools):
    first = check_rules(config("caller.name == 'svc'"), tools)
    gone = check_rules(config("caller.name == 'svc'"), {}, (), first)
    assert not gone.errors and list(gone.warnings) == ["refund"]
    assert check_rules(config("caller.name == 'svc'", caller="new"), tools, (), first).errors


def test_a_rule_sees_an_enum_value_by_one_name(tools):
    rules = Rulebook(config("args.speed == 'FAST'").rules)
    for speed, matches in [("FAST", True), ("QUICK", True), ("SLOW", False)]:
        arguments = tools["refund"].decode_arguments(json.dumps({"speed": speed}))
        assert bool(rules.first_match(Caller("svc"), "refund", arguments)) == matches


LEAVES = [
    *(
        "args",
        "args.amount",
        "args.note",
        "args.speed",
        "args.others",
        "args.by_name",
        "args.extra",
    ),
    *("args.nope", "caller.role", "caller.end_user", "tool.name", "has(args.count)", "string"),
    *("1", "2u", "0.5", "'a'", "b'a'", "null", "true", "[]", "{}", "duration('1s')"),
]
FORMS = [
    *(f"(dyn(A) {sign} dyn(B))" for sign in ("==", "<", "+", "/", "in", "&&", "||")),
    *("dyn(A)[B]", "[A, B]", "{A: B}", "dyn(A).exists(x, x == dyn(B))", "dyn(A).map(x, B)"),
    *("(args.urgent ? dyn(A) : B)", "dyn(A).matches(dyn(B))", "dyn(A).split(dyn(B))"),
    *("dyn(A).country", "has(dyn(A).speed)", "size(dyn(A))", "type(A)", "!dyn(A)", "-dyn(A)"),
]
EXPRESSIONS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda form, a, b: form.replace("A", a).replace("B", b),
        st.sampled_from(FORMS),
        inner,
        inner,
    ),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(when=EXPRESSIONS)
def test_any_expression_is_checked_and_evaluated_without_a_crash(versions, when):
    tools, rules = versions["first"], config(f"dyn({when})")
    with suppress(SetupError):
        assert all("review" in error for error in check_rules(rules, tools).errors)
        arguments = tools["refund"].decode_arguments("{}")
        verdict = Rulebook(rules.rules).first_match(Caller("svc", "Ana"), "refund", arguments)
        assert verdict is None or verdict.decision.rule == "review"
