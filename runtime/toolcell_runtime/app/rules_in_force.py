"""Keeps in the store which rules are in force, and which tools each one fitted.

A runtime that starts can then tell a new rule that is wrong, which it refuses, from a tool that
changed under an old rule, which it withholds.
"""

import hashlib
from collections.abc import Iterable

from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules.checking import Fit, RuleCheck
from toolcell_runtime.store import State

_KIND = "rule_in_force"


async def recall_rules(state: State, rules: Iterable[Rule]) -> RuleCheck:
    """The last check of those of `rules` that were in force, unedited, when last served."""
    stored, check = (await state.all()).get(_KIND, {}), RuleCheck()
    for rule in rules:
        if record := stored.get(_key(rule)):
            check.fits[rule] = {
                tool: Fit(never_matches=False, noted=frozenset(noted))
                for tool, noted in record["tools"].items()
            }
    return check


async def remember_rules(state: State, check: RuleCheck) -> None:
    """Leaves out the tools that a rule can never match, since they have no rule to escape."""
    stored = (await state.all()).get(_KIND, {})
    for rule, fits in check.fits.items():
        tools = {tool: sorted(fit.noted) for tool, fit in fits.items() if not fit.never_matches}
        if stored.get(_key(rule)) != (record := {"name": rule.name, "tools": tools}):
            await state.put(_KIND, _key(rule), record, actor="")
    for key in stored.keys() - map(_key, check.fits):
        await state.delete(_KIND, key, actor="")


def _key(rule: Rule) -> str:
    return hashlib.sha256(rule.model_dump_json(exclude_defaults=True).encode()).hexdigest()
