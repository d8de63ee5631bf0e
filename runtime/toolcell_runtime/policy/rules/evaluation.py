"""Rules on arguments. The first that matches decides, and one that cannot be evaluated denies."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import DecodeError

from toolcell.v1 import record_pb2
from toolcell.v1.record_pb2 import Decision
from toolcell_runtime.core.caller import Caller, ToolSet
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules import end_user
from toolcell_runtime.policy.rules.expressions import (
    TEXT_VARIABLES,
    compile_rule,
    edited,
    new_environment,
)

if TYPE_CHECKING:
    from cel_expr_python import cel

    from toolcell_runtime.contracts import Values

_EFFECTS = {
    "allow": record_pb2.EFFECT_ALLOW,
    "require_approval": record_pb2.EFFECT_REQUIRE_APPROVAL,
    "deny": record_pb2.EFFECT_DENY,
}
"""From the least strict to the most."""
_JSON_NUL = re.compile(rb"\\\\|(\\u0000)")


class PolicyResult(NamedTuple):
    decision: Decision
    fault: str = ""
    """Why a rule could not be evaluated. It can quote arguments, so only a dry run shows it."""


class _Compiled(NamedTuple):
    rule: Rule
    tools: ToolSet
    test: "cel.Expression"
    exact_test: "cel.Expression | None"
    """The second reading of a rule that has two. See `end_user`."""


class Rulebook:
    """The rules of one configuration, compiled."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules: list[_Compiled] = []
        self._by_tool: dict[str, list[_Compiled]] = {}
        if rules:
            self._cel = new_environment(*end_user.functions())
            self._rules = [self._compile(rule) for rule in rules]

    def first_match(self, caller: Caller, tool: str, arguments: "Values") -> PolicyResult | None:
        rules = self._by_tool.get(tool)
        if rules is None:
            rules = self._by_tool[tool] = [each for each in self._rules if tool in each.tools]
        if not rules:
            return None
        texts = (caller.name, caller.role, caller.service, caller.end_user, tool)
        variables: dict[str, Any] = dict(zip(TEXT_VARIABLES, texts, strict=True))
        # The CEL library cuts a string at its first NUL, which would hide the rest from a rule.
        # With `args` left unbound, any rule that reads it fails.
        readable = not _has_nul(arguments.json)
        if readable:
            variables["args"] = arguments.plain
        activation = self._cel.Activation(variables)
        verdict = _decide(((each.rule, each.test) for each in rules), activation, readable)
        if any(each.exact_test for each in rules):
            exact = ((each.rule, each.exact_test or each.test) for each in rules)
            return max(verdict, _decide(exact, activation, readable), key=_strictness)
        return verdict

    def _compile(self, rule: Rule) -> _Compiled:
        written = compile_rule(self._cel, rule)
        rewriter, exact_test = end_user.Rewriter(exact=False), None
        try:
            test = edited(self._cel, written, rewriter.rewrite)
            if rewriter.is_ambiguous:
                exact_test = edited(self._cel, written, end_user.Rewriter(exact=True).rewrite)
        except (DecodeError, RuntimeError):  # Protobuf reads at most 100 levels of the tree.
            raise SetupError(
                f"The rule {rule.name} has a `when` that is nested too deeply. Split it in two."
            ) from None
        return _Compiled(rule, ToolSet(rule.tools), test, exact_test)


def _decide(
    tests: Iterable[tuple[Rule, "cel.Expression"]], activation: "cel.Activation", readable: bool
) -> PolicyResult | None:
    for rule, test in tests:
        try:
            matched = test.eval(activation).value()
        except RuntimeError as error:
            matched = error
        if matched is True:
            effect = _EFFECTS[rule.effect]
            return PolicyResult(Decision(effect=effect, rule=rule.name, reason=_reason(rule)))
        if matched is not False:
            reason = f"The rule {rule.name} could not be evaluated on these arguments."
            if not readable:
                reason += " They hold a NUL character."
            denial = Decision(effect=record_pb2.EFFECT_DENY, rule=rule.name, reason=reason)
            return PolicyResult(denial, f"It gave neither true nor false, but: {matched}"[:1000])
    return None


def _strictness(verdict: PolicyResult | None) -> int:
    return list(_EFFECTS.values()).index(verdict.decision.effect) if verdict else 0


def _has_nul(json: bytes) -> bool:
    return b"\\u0000" in json and any(escape[1] for escape in _JSON_NUL.finditer(json))


def _reason(rule: Rule) -> str:
    return rule.reason or f"The rule {rule.name} says: {rule.effect.replace('_', ' ')}."
