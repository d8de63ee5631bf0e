"""Rules on arguments. The first that matches decides, and one that cannot be evaluated denies."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from toolcell.v1 import record_pb2
from toolcell.v1.record_pb2 import Decision
from toolcell_runtime.errors import SetupError
from toolcell_runtime.policy.caller import Caller, ToolSet
from toolcell_runtime.policy.config import Rule

if TYPE_CHECKING:
    from cel_expr_python import cel

    from toolcell_runtime.contracts import Values

_EFFECTS = {
    "allow": record_pb2.EFFECT_ALLOW,
    "deny": record_pb2.EFFECT_DENY,
    "require_approval": record_pb2.EFFECT_REQUIRE_APPROVAL,
}
# Declared one by one, so that a misspelt one fails when the configuration loads.
_TEXT_VARIABLES = ("caller.name", "caller.role", "caller.service", "caller.end_user", "tool.name")
_JSON_NUL = re.compile(rb"\\\\|(\\u0000)")


class Verdict(NamedTuple):
    decision: Decision
    fault: str = ""
    """Why a rule could not be evaluated. It can quote arguments, so only a dry run shows it."""


class Rulebook:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules: list[tuple[Rule, ToolSet, cel.Expression]] = []
        self._by_tool: dict[str, list[tuple[Rule, cel.Expression]]] = {}
        if rules:
            self._cel = _environment()
            self._rules = [(rule, ToolSet(rule.tools), self._compile(rule)) for rule in rules]

    def first_match(self, caller: Caller, tool: str, arguments: "Values") -> Verdict | None:
        rules = self._by_tool.get(tool)
        if rules is None:
            rules = [(rule, test) for rule, tools, test in self._rules if tool in tools]
            self._by_tool[tool] = rules
        if not rules:
            return None
        texts = (caller.name, caller.role, caller.service, caller.end_user, tool)
        variables: dict[str, Any] = dict(zip(_TEXT_VARIABLES, texts, strict=True))
        # The CEL library cuts a string at its first NUL, which would hide the rest from a rule.
        # With `args` left unbound, any rule that reads it fails.
        readable = not _has_nul(arguments.json)
        if readable:
            variables["args"] = arguments.plain
        activation = self._cel.Activation(variables)
        for rule, test in rules:
            try:
                matched = test.eval(activation).value()
            except RuntimeError as error:
                matched = error
            if matched is True:
                effect = _EFFECTS[rule.effect]
                return Verdict(Decision(effect=effect, rule=rule.name, reason=_reason(rule)))
            if matched is not False:
                reason = f"The rule {rule.name} could not be evaluated on these arguments."
                if not readable:
                    reason += " They hold a NUL character."
                denial = Decision(effect=record_pb2.EFFECT_DENY, rule=rule.name, reason=reason)
                return Verdict(denial, f"It gave neither true nor false, but: {matched}"[:1000])
        return None

    def _compile(self, rule: Rule) -> "cel.Expression":
        try:
            test = self._cel.compile(rule.when)
        except RuntimeError as error:
            raise SetupError(
                f"The rule {rule.name} has a `when` that is not valid CEL. It can use args, "
                f"{', '.join(_TEXT_VARIABLES)}.\n{error}"
            ) from None
        if test.return_type().name() not in ("BOOL", "DYN"):
            raise SetupError(f"The rule {rule.name} has a `when` that is not true or false.")
        return test


def _environment() -> "cel.Env":
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_strings

    variables = dict.fromkeys(_TEXT_VARIABLES, cel.Type.STRING)
    variables["args"] = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
    return cel.NewEnv(variables=variables, extensions=[ext_strings.ExtStrings()])


def _has_nul(json: bytes) -> bool:
    return b"\\u0000" in json and any(escape[1] for escape in _JSON_NUL.finditer(json))


def _reason(rule: Rule) -> str:
    return rule.reason or f"The rule {rule.name} says: {rule.effect.replace('_', ' ')}."
