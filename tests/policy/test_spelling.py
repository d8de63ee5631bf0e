"""A rule gives one answer for every spelling of an end user's name."""

import json
from types import SimpleNamespace
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell.v1.record_pb2 import EFFECT_ALLOW, EFFECT_DENY
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.people import person
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules.evaluation import Rulebook

SPELLINGS = [
    "José@Example.com",
    "josé@example.com",
    "JOSE\u0301@EXAMPLE.COM",
    "\uff4aosé@example.com",
]
OTHER = "jose@example.org"


def effect(rules, end_user, **arguments):
    text = json.dumps(arguments).encode()
    values = SimpleNamespace(for_rules=arguments, json=text, has_many_values=False)
    verdict = rules.first_match(Caller("svc", end_user=end_user), "refund", values)
    return (verdict.fault or verdict.decision.effect) if verdict else EFFECT_ALLOW


def denying(when):
    return Rulebook([Rule(name="no", when=when, effect="deny")])


def only_allowing(when):
    return Rulebook([Rule(name="yes", when=when, effect="allow"), Rule(name="no", effect="deny")])


@pytest.mark.parametrize(
    "when",
    [
        "caller.end_user == 'josé@example.com'",
        "'JOSE\u0301@Example.com' == caller.end_user",
        "!(caller.end_user != 'José@Example.com')",
        "caller.end_user in ['Bo', 'José@Example.com']",
        "['Bo', 'José@Example.com'].exists(name, name == caller.end_user)",
        "[caller.end_user].exists(name, name == 'José@Example.com')",
        "caller.end_user in {'José@Example.com': 1, 'josé@example.com': 1}",
        "{'José@Example.com': 'Gold', 'jose@example.org': 'gold'}[caller.end_user] == 'Gold'",
        "caller.end_user.startsWith('José')",
        "caller.end_user.endsWith('@Example.COM')",
        "caller.end_user.contains('É@')",
        "caller.end_user.indexOf('.COM') == 12",
        r"caller.end_user.matches(r'^JOSÉ@\D+\.Com$')",
        "matches(caller.end_user, 'JOSE\u0301')",
        "caller.end_user.lowerAscii() == 'josé@example.com'",
        "caller.end_user.upperAscii() == 'JOSÉ@EXAMPLE.COM'",
        "caller.end_user.split('@')[1] == 'Example.com'",
        "caller.end_user.replace('@Example.com', '') == 'José'",
        "caller.end_user + ':' + tool.name == 'José@Example.com:refund'",
        "(caller.end_user == '' ? caller.name : caller.end_user) == 'José@Example.com'",
        "args.owner == caller.end_user",
        "caller.end_user in args.owners",
        "args.owners.exists(name, name == caller.end_user)",
        "caller.end_user in args.limits && args.limits[caller.end_user].Most == 5",
    ],
)
def test_a_rule_matches_every_spelling_and_nobody_else(when):
    owner = "JOSÉ@example.com"
    arguments = {"owner": owner, "owners": [1, None, owner], "limits": {owner: {"Most": 5}}}
    deny, allow = denying(when), only_allowing(when)
    for spelling in SPELLINGS:
        assert effect(deny, spelling, **arguments) == EFFECT_DENY
        assert effect(allow, spelling, **arguments) == EFFECT_ALLOW
    assert effect(deny, OTHER, **arguments) == EFFECT_ALLOW
    assert effect(allow, OTHER, **arguments) == EFFECT_DENY


def test_other_text_in_the_same_rule_keeps_its_case():
    rules = only_allowing("caller.end_user == 'Ana' && args.mode == 'Read'")
    assert effect(rules, "ana", mode="Read") == EFFECT_ALLOW
    assert effect(rules, "ana", mode="read") == EFFECT_DENY


def test_text_built_from_the_name_is_held_to_the_stricter_reading():
    inside = "args.path.startsWith('/home/' + caller.end_user + '/')"
    for rules in (only_allowing(inside), denying(f"!{inside}")):
        assert effect(rules, "Ana", path="/home/Ana/notes") == EFFECT_ALLOW
        assert effect(rules, "Ana", path="/HOME/Ana/notes") == EFFECT_DENY
    own_account = denying("args.payee == caller.end_user + '@example.com'")
    assert effect(own_account, "Ana", payee="ANA@example.com") == EFFECT_DENY
    assert effect(own_account, "Ana", payee="bo@example.com") == EFFECT_ALLOW


def test_a_map_that_disagrees_about_one_person_denies():
    rules = only_allowing("args.limits[caller.end_user] > 5")
    assert effect(rules, "ana", limits={"Ana": 9}) == EFFECT_ALLOW
    assert "two spellings" in effect(rules, "ana", limits={"Ana": 1, "ana": 9})


@given(st.text(st.characters(categories=["L", "M", "N"])))
def test_a_person_is_the_same_in_every_normal_form(name):
    forms = [normalize(form, name) for form in ("NFC", "NFD")]
    assert {person(each) for each in (*forms, person(name))} == {person(name)}


def test_a_rule_that_is_too_deep_to_rewrite_is_refused_by_name():
    def nested(depth):
        return denying("caller.end_user" + ".replace('a', 'b')" * depth + " == 'b'")

    assert effect(nested(10), "A") == EFFECT_DENY
    for depth in range(24, 31):
        with pytest.raises(SetupError, match="The rule no"):
            nested(depth)
