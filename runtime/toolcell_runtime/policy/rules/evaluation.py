"""Evaluates the rules on a call. The first that matches decides, and one that fails denies."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import DecodeError

from toolcell.v1 import record_pb2
from toolcell.v1.record_pb2 import Decision
from toolcell_runtime.contracts import Values
from toolcell_runtime.core import offload
from toolcell_runtime.core.caller import Caller, ToolSet
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules import end_user
from toolcell_runtime.policy.rules.expressions import compile_rule, edited, new_environment
from toolcell_runtime.policy.rules.variables import VARIABLES, RuleInput

if TYPE_CHECKING:
    from cel_expr_python import cel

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
    """The case-sensitive version, for a rule that needs both. See `end_user`."""


class Rulebook:
    """The compiled rules of one configuration. A reload builds a new one."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._by_tool: dict[str, list[_Compiled]] = {}
        if rules:  # Without any, the CEL library is never imported.
            self._cel = new_environment(*end_user.functions())
        self._rules = [self._compile(rule) for rule in rules]

    def __reduce__(self) -> tuple[Any, ...]:
        return Rulebook, ([each.rule for each in self._rules],)

    def may_require_approval(self, tool: str) -> bool:
        """Whether any rule could make a call of the tool wait, whatever its arguments."""
        return any(
            each.rule.effect == "require_approval" and tool in each.tools for each in self._rules
        )

    def always_requires_approval(self, caller: Caller, tool: str) -> bool:
        """Whether the first rule that matches without reading `args` requires approval."""
        if not (rules := self._rules_for(tool)):
            return False
        activation = self._cel.Activation(_all_but_args(caller, tool))
        for each in rules:
            tests = [each.test, each.exact_test] if each.exact_test else [each.test]
            matches = [_evaluate(test, activation) is True for test in tests]
            if each.rule.effect == "require_approval" and any(matches):
                return True
            if all(matches):
                return False
        return False

    def first_match(self, caller: Caller, tool: str, arguments: Values) -> PolicyResult | None:
        """This blocks if the arguments have many values. See `offload.on_thread_if`."""
        if not (rules := self._rules_for(tool)):
            return None
        variables = _all_but_args(caller, tool)
        if not any("args" in each.rule.when for each in rules):
            return self._match(tool, variables, None)
        if arguments.has_many_values:
            return offload.in_worker(self._match, tool, variables, arguments)
        return self._match(tool, variables, arguments)

    def _match(
        self, tool: str, variables: dict[str, Any], arguments: Values | None
    ) -> PolicyResult | None:
        rules = self._rules_for(tool)
        # The CEL library cuts a string at its first NUL, which would hide the rest from a rule.
        # With `args` left unbound, any rule that reads it fails.
        readable = not (arguments and _has_nul(arguments.json))
        if arguments and readable:
            variables["args"] = arguments.for_rules
        activation = self._cel.Activation(variables)
        result = _decide(((each.rule, each.test) for each in rules), activation, readable)
        if any(each.exact_test for each in rules):
            exact = ((each.rule, each.exact_test or each.test) for each in rules)
            return max(result, _decide(exact, activation, readable), key=_strictness)
        return result

    def _rules_for(self, tool: str) -> list[_Compiled]:
        if tool not in self._by_tool:
            self._by_tool[tool] = [each for each in self._rules if tool in each.tools]
        return self._by_tool[tool]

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


def _all_but_args(caller: Caller, tool: str) -> dict[str, Any]:
    call = RuleInput(caller, tool)
    return {each.name: each.value(call) for each in VARIABLES}


def _evaluate(test: "cel.Expression", activation: "cel.Activation") -> object:
    """True, False, or whatever went wrong."""
    try:
        return test.eval(activation).value()
    except RuntimeError as error:
        return error


def _decide(
    tests: Iterable[tuple[Rule, "cel.Expression"]], activation: "cel.Activation", readable: bool
) -> PolicyResult | None:
    for rule, test in tests:
        matched = _evaluate(test, activation)
        if matched is True:
            effect = _EFFECTS[rule.effect]
            reason = rule.reason or f"The rule {rule.name} says: {rule.effect.replace('_', ' ')}."
            return PolicyResult(Decision(effect=effect, rule=rule.name, reason=reason))
        if matched is not False:
            reason = f"The rule {rule.name} could not be evaluated on these arguments."
            if not readable:
                reason += " They hold a NUL character."
            denial = Decision(effect=record_pb2.EFFECT_DENY, rule=rule.name, reason=reason)
            return PolicyResult(denial, f"It gave neither true nor false, but: {matched}"[:1000])
    return None


def _strictness(result: PolicyResult | None) -> int:
    return list(_EFFECTS.values()).index(result.decision.effect) if result else 0


def _has_nul(json: bytes) -> bool:
    return b"\\u0000" in json and any(escape[1] for escape in _JSON_NUL.finditer(json))
