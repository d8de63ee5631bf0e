"""One row in VARIABLES is enough for a rule to compile, be checked and be evaluated."""

import pytest

from tests.contracts.authoring import proto, write
from toolcell_runtime.contracts import load
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import PolicyConfig
from toolcell_runtime.policy.rules import evaluation, expressions, inference
from toolcell_runtime.policy.rules.checking import check_rules
from toolcell_runtime.policy.rules.variables import VARIABLES, Variable


def config(when):
    return PolicyConfig(rules=[{"name": "r", "tools": ["*"], "when": when, "effect": "deny"}])


def test_a_new_variable_needs_only_its_row(tmp_path, monkeypatch):
    (contract,) = load([write(tmp_path / "tool", proto())], tmp_path / "cache").contracts
    tools, one_token = {contract.name: contract}, config("caller.tokens == 1")
    with pytest.raises(SetupError, match="not valid CEL"):
        evaluation.Rulebook(one_token.rules)

    row = Variable("caller.tokens", int, lambda call: len(call.caller.token_ids), lambda *_: [0, 1])
    for module in (evaluation, expressions, inference):
        monkeypatch.setattr(module, "VARIABLES", (*VARIABLES, row))

    assert check_rules(one_token, tools).errors == []
    assert "caller.tokens is never 2" in check_rules(config("caller.tokens == 2"), tools).errors[0]
    rules, arguments = evaluation.Rulebook(one_token.rules), contract.decode_arguments("{}")
    matched = rules.first_match(Caller("svc", token_ids=("t",)), contract.name, arguments)
    assert (matched.decision.rule, matched.fault) == ("r", "")
    assert rules.first_match(Caller("svc"), contract.name, arguments) is None
