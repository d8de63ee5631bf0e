"""Checks the rules against the tools' contracts and the names in the configuration.

A rule that is new or edited must fit, or the configuration is refused. A rule that is already in
force can stop fitting because a tool changed. Then that tool is withheld and the rest of the change
goes ahead, so that a tool's author can neither escape a rule nor hold up the operator's changes.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from toolcell_runtime.contracts import Contract, nearest
from toolcell_runtime.contracts.names import TOOL_NAME, normalized_name
from toolcell_runtime.core.caller import ToolSet
from toolcell_runtime.policy.config import PolicyConfig, Rule
from toolcell_runtime.policy.rules.expressions import compile_rule, new_environment, tree_of
from toolcell_runtime.policy.rules.inference import Fault, Inference, Note, suggestion


class Fit(NamedTuple):
    """What the check found when a rule last fitted a tool. Later checks may find no more."""

    never_matches: bool
    noted: frozenset[int]
    """The ids of the rule's nodes that had a note even then."""


@dataclass
class RuleCheck:
    errors: list[str] = field(default_factory=list)
    """Why the configuration must be refused."""
    withheld: dict[str, str] = field(default_factory=dict)
    """By name, why each tool must not be served."""
    warnings: dict[str, str] = field(default_factory=dict)
    fits: dict[Rule, dict[str, Fit]] = field(default_factory=dict)


def check_rules(
    config: PolicyConfig,
    contracts: Mapping[str, Contract],
    problems: Collection[str] = (),
    in_force: RuleCheck | None = None,
) -> RuleCheck:
    """`problems` names the tools and folders that did not load. `in_force` is the last result."""
    check = RuleCheck()
    unloaded = [name for name in problems if name not in contracts]
    for rule in config.rules:
        before = in_force.fits.get(rule) if in_force else None
        _RuleChecker(rule, config, contracts, unloaded, before, check).run()
    return check


def unmatched_in_roles(config: PolicyConfig, tools: Collection[str]) -> list[str]:
    """Warnings for names in roles that match no tool. They grant nothing, so are not errors."""
    return [
        f"[roles.{name}] names {entry}, which matches no tool. {suggestion(entry, tools)}"
        for name, role in config.roles.items()
        for entry in role.tools or ()
        if not _matching([entry], tools)
    ]


class _RuleChecker:
    """Checks one rule, and adds what it finds to `check`."""

    def __init__(
        self,
        rule: Rule,
        config: PolicyConfig,
        contracts: Mapping[str, Contract],
        unloaded: Collection[str],
        before: Mapping[str, Fit] | None,
        check: RuleCheck,
    ) -> None:
        self._rule, self._check = rule, check
        self._is_new, self._before = before is None, before or {}
        self._tools = [*contracts, *filter(TOOL_NAME.fullmatch, unloaded)]
        # A folder that does not compile could hold any tool, with any field.
        is_named = all(entry in self._tools for entry in rule.tools)
        self._may_be_unloaded = bool(_matching(rule.tools, unloaded)) or (
            not is_named and not all(map(TOOL_NAME.fullmatch, unloaded))
        )
        tree = tree_of(compile_rule(new_environment(), rule))
        self._inferences = {
            tool: Inference(tree, contracts[tool], config)
            for tool in _matching(rule.tools, contracts)
        }

    def run(self) -> None:
        self._check.fits[self._rule] = dict(self._before)
        for entry in self._rule.tools:
            if not _matching([entry], self._tools):
                self._no_such_tool(entry)
        for_all = self._wrong_for_every_tool()
        for tool, note in for_all:
            self._report(self._message(tool, note), note)
        notes = [note for _, note in for_all]
        for tool in self._inferences:
            self._check_tool(tool, notes)

    def _no_such_tool(self, entry: str) -> None:
        is_pattern = "*" in entry
        message = (
            f"The rule {self._rule.name} names {entry}, "
            f"{'which matches no tool' if is_pattern else 'and there is no such tool'}. "
            f"{suggestion(entry.strip('*'), self._tools)}"
        )
        if is_pattern:  # It may be meant for tools that are yet to come.
            refused = bool(_matching([normalized_name(entry)], map(normalized_name, self._tools)))
        else:
            refused = not self._may_be_unloaded or bool(nearest(entry, self._tools))
        if refused and self._is_new:
            self._check.errors.append(message)
        else:
            self._check.warnings[entry] = message

    def _wrong_for_every_tool(self) -> list[tuple[str, Note]]:
        """One note, with its tool, for each part of the rule that is right for no tool."""
        by_node: dict[int, list[tuple[str, Note | None]]] = {}
        for tool, inference in self._inferences.items():
            for node, note in inference.notes.items():
                by_node.setdefault(node, []).append((tool, note))
        never = all(inference.never_matches for inference in self._inferences.values())
        wrong = []
        for found in by_node.values():
            notes = [(tool, note) for tool, note in found if note and (never or note.is_wrong)]
            if len(notes) == len(found):
                wrong.append(max(notes, key=lambda each: each[1].is_typo))
        return wrong

    def _report(self, message: str, note: Note) -> None:
        is_certain = note.is_typo or not self._may_be_unloaded
        if note.fault is Fault.UNKNOWN_NAME or (self._is_new and is_certain):
            self._check.errors.append(message)
        else:
            self._check.warnings[f"rule {self._rule.name}"] = message

    def _check_tool(self, tool: str, for_all: list[Note]) -> None:
        inference, before = self._inferences[tool], self._before.get(tool)
        notes = {node: note for node, note in inference.notes.items() if note and note.is_wrong}
        unfit = [note for note in inference.notes.values() if note and self._is_unfit(tool, note)]
        if before:
            unfit += [note for node, note in notes.items() if node not in before.noted]
        elif not self._is_new and "*" not in self._rule.tools:
            unfit += for_all
        if before and inference.never_matches and not before.never_matches:
            unfit += filter(None, inference.notes.values())
        if not unfit:
            self._check.fits[self._rule][tool] = Fit(inference.never_matches, frozenset(notes))
        elif not self._is_new:
            self._check.withheld[tool] = f"{self._message(tool, unfit[0])} Change the rule."
        elif unfit[0] not in for_all:
            self._check.errors.append(self._message(tool, unfit[0]))

    def _is_unfit(self, tool: str, note: Note) -> bool:
        """A tool that the rule names must fit it. One that only matches a pattern need not."""
        if note.fault is Fault.WRONG_TYPE or tool not in self._rule.tools:
            return note.fault is Fault.WRONG_TYPE
        if note.fault in (Fault.NO_FIELD, Fault.NEEDLESS):
            return self._inferences[tool].never_matches
        return note.fault is Fault.FAILS

    def _message(self, tool: str, note: Note) -> str:
        subject = "the configuration" if note.fault is Fault.UNKNOWN_NAME else tool
        return f"The rule {self._rule.name} does not fit {subject}: {note.message}"


def _matching(entries: Iterable[str], tools: Iterable[str]) -> list[str]:
    toolset = ToolSet(entries)
    return [tool for tool in tools if tool in toolset]
