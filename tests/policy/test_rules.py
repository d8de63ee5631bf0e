import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell.v1.record_pb2 import EFFECT_ALLOW, EFFECT_DENY, EFFECT_REQUIRE_APPROVAL
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules.evaluation import Rulebook

CALLER = Caller("helpdesk", end_user="ana", service="agent", role="support")


def apply_rules(rules, tool="refund", **arguments):
    text = json.dumps(arguments).encode()
    values = SimpleNamespace(for_rules=arguments, json=text, has_many_values=False)
    return rules.first_match(CALLER, tool, values)


def allowing(when):
    return Rulebook([Rule(name="only", when=when, effect="allow")])


def test_the_first_rule_that_matches_the_tool_and_arguments_decides():
    rules = Rulebook(
        [
            Rule(name="large", tools=["ref*"], when="args.amount > 1000", effect="deny"),
            Rule(name="some", tools=["refund"], when="args.amount > 50", effect="require_approval"),
        ]
    )
    large, some = (apply_rules(rules, amount=amount).decision for amount in (1000.5, 51))
    assert (large.effect, large.rule) == (EFFECT_DENY, "large")
    assert (some.effect, some.rule) == (EFFECT_REQUIRE_APPROVAL, "some")
    assert apply_rules(rules, amount=50) is None
    assert apply_rules(rules, tool="other", amount=5000) is None


def test_a_rule_sees_the_caller_and_the_tool():
    rules = allowing(
        "[caller.name, caller.role, caller.end_user, caller.service, tool.name].join(' ')"
        " == 'helpdesk support ana agent refund'"
    )
    assert apply_rules(rules).decision.effect == EFFECT_ALLOW


@pytest.mark.parametrize(
    ("when", "bad", "good"),
    [
        ("args.x > 0", {}, {"x": 1}),
        ("args.x > 0", {"x": "hunter2"}, {"x": 2**64 - 1}),
        ("args.x > 0", {"x": 10**30}, {"x": 1e30}),
        ("args.x", {"x": "hunter2"}, {"x": True}),
        ("args.x", {"x": 1}, {"x": True}),
        ("1 / args.x == 1", {"x": 0}, {"x": 1}),
        ("args.x.all(n, n == 0)", {"x": [0] * 10_001}, {"x": [0] * 9000}),
        ("args.x.endsWith('@a.com')", {"x": "b@a.com\0@c.com"}, {"x": "\\u0000@a.com"}),
        ("!('b' in args.x)", {"x": {"\\\0": 1}}, {"x": {"a": 1}}),
    ],
)
def test_a_rule_that_cannot_be_evaluated_denies_without_quoting_arguments(when, bad, good):
    assert apply_rules(allowing(when), **good).decision.effect == EFFECT_ALLOW
    decision, fault = apply_rules(allowing(when), **bad)
    assert (decision.effect, decision.rule) == (EFFECT_DENY, "only")
    assert fault and "hunter2" not in decision.reason


def test_a_nul_is_no_matter_to_a_rule_that_reads_no_argument():
    assert apply_rules(allowing("caller.name != ''"), x="\0").decision.effect == EFFECT_ALLOW


WHOLE = allowing("size(args.text) == args.length")


@given(st.text())
def test_a_rule_sees_the_whole_of_a_text_or_denies(text):
    effect = apply_rules(WHOLE, text=text, length=len(text)).decision.effect
    assert effect == (EFFECT_DENY if "\0" in text else EFFECT_ALLOW)


@pytest.mark.parametrize("when", ["args.x >", "caller.nam == 'a'", "amount > 1", "1 + 1", ""])
def test_a_rule_that_could_never_work_is_a_configuration_error(when):
    with pytest.raises(SetupError, match="The rule only"):
        allowing(when)


def test_cel_is_not_imported_without_rules():
    code = "from toolcell_runtime.policy.rules.evaluation import *; import sys; Rulebook([])"
    code += "; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (
        "toolcell_runtime.policy.rules.evaluation" in modules and "cel_expr_python" not in modules
    )
