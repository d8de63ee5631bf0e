"""Keeps the author of a tool that has no pin from weakening what guards it.

A guard is an approval, a sensitive mark, a rule, a grant or `toolcell disable`.

The store remembers each guarded tool as it was last served. A tool that then drops its approval
or a sensitive mark, or leaves its guards behind by taking another name, needs the operator's
consent: `toolcell accept`, or `pin = false`. Nothing here does I/O.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.catalog.grants import how_to_accept
from toolcell_runtime.contracts import Contract
from toolcell_runtime.contracts.shapes import Record, element, records_in
from toolcell_runtime.core.caller import ToolSet

GUARDED_TOOL = "guarded_tool"
"""The kind of the store's records, whose keys are tools' names."""


class Guards(BaseModel, frozen=True):
    """What a contract asks for, and enough about the tool to know it under another name."""

    approval: bool
    sensitive: tuple[str, ...]
    folder: str
    method: str
    entry: str
    """Its handler or command."""
    neighbours: dict[str, str] = {}
    """The `entry` of each tool that its folder served along with it, and that has no record."""

    @classmethod
    def of(cls, contract: Contract, origin: Path | None = None) -> "Guards":
        """`origin` is the tool's own folder, when the contract is from a kept copy."""
        options = contract.options
        marks = {
            *_sensitive_fields("request", contract.request),
            *_sensitive_fields("result", contract.response),
        }
        return cls(
            approval=options.requires_approval,
            sensitive=tuple(sorted(marks)),
            folder=str(origin or contract.folder),
            method=contract.method.full_name,
            entry=options.handler or " ".join(options.command),
        )

    def dropped_in(self, new: "Guards") -> list[str]:
        """Each guard that `new` lacks, in words."""
        approval = ["its approval"] if self.approval and not new.approval else []
        marks = sorted(set(self.sensitive) - set(new.sensitive))
        return approval + [f"the sensitive mark of {name}" for name in marks]


def _sensitive_fields(side: str, root: Record) -> set[str]:
    """The sensitive fields, and those that lead to one, whose type an author could swap."""
    records = list(records_in(root))
    holders: set[Record] = set()
    marks: set[str] = set()
    while True:
        known = len(marks), len(holders)
        for record in reversed(records):
            owner = side if record is root else record.name.rpartition(".")[2]
            for each in record.fields.values():
                if each.sensitive or element(each.shape) in holders:
                    marks.add(f"{owner}.{each.name}")
                    holders.add(record)
        if known == (len(marks), len(holders)):
            return marks


@dataclass
class GuardReview:
    """The result of `review_guards`. Each field is keyed by tool name."""

    problems: dict[str, str] = field(default_factory=dict)
    """Why a tool must not be served."""
    still_waiting: dict[str, str] = field(default_factory=dict)
    """The tools whose calls still need approval though the contract no longer asks, and why."""
    remembered: dict[str, Guards] = field(default_factory=dict)
    """What the store should remember from now on."""


def review_guards(
    now: Mapping[str, Guards],
    remembered: Mapping[str, Guards],
    config: CatalogConfig,
    disabled: Collection[str],
    tool_folders: Collection[Path],
) -> GuardReview:
    """`now` has the versions to serve, without the built-in tools.

    `tool_folders` are the folders of tools that the configuration leads to.
    """
    operator = _OperatorGuards(config, disabled)
    review = GuardReview(remembered=dict(remembered))
    for name, guards in now.items():
        pin = config.grants[name].pin if name in config.grants else None
        before, former = remembered.get(name), _former_names(name, now, remembered)
        if pin is None and (problem := _lost_guards(name, guards, before, former, operator)):
            review.problems[name] = f"{problem} If you agree, run {how_to_accept(name)}"
            continue
        if pin is False and before and (problem := _takeover(name, guards, before, tool_folders)):
            review.problems[name] = problem
            continue
        if pin is None and before and before.approval and not guards.approval:
            guards = guards.model_copy(update={"approval": True})
            review.still_waiting[name] = (
                f"Its contract no longer asks for approval, but its calls still wait. "
                f"If you agree, run {how_to_accept(name)}"
            )
        for other in former.keys() - now.keys():
            review.remembered.pop(other, None)
        if guards.approval or guards.sensitive or operator.on(name):
            review.remembered[name] = guards
        else:
            review.remembered.pop(name, None)
    _remember_neighbours(review, now, remembered)
    return review


def _remember_neighbours(
    review: GuardReview, now: Mapping[str, Guards], remembered: Mapping[str, Guards]
) -> None:
    """Notes which tools share a folder, so that none is later taken for another one renamed.

    A tool with a record of its own is left out, or a folder's records would grow with its square.
    """
    served = {name: guards for name, guards in now.items() if name not in review.problems}
    unrecorded = {name: guards for name, guards in served.items() if name not in review.remembered}
    for name in review.remembered.keys() & served.keys():
        guards = review.remembered[name]
        neighbours = {
            other: theirs.entry
            for other, theirs in unrecorded.items()
            if theirs.folder == guards.folder
        }
        if name in remembered:  # One that is broken just now is still a neighbour.
            neighbours = {
                other: entry
                for other, entry in remembered[name].neighbours.items()
                if other not in served
            } | neighbours
        review.remembered[name] = guards.model_copy(update={"neighbours": neighbours})


class _OperatorGuards:
    """The guards that an operator ties to a tool's name."""

    def __init__(self, config: CatalogConfig, disabled: Collection[str]) -> None:
        self._grants = config.grants
        self._disabled = disabled
        self._rules = [(rule, ToolSet(rule.tools)) for rule in config.rules]

    def on(self, tool: str) -> set[str]:
        """Describes the tool's guards. One that applies equally to two tools reads the same."""
        guards, exceptions = set(), []
        for rule, tools in self._rules:
            if tool not in tools:
                continue
            # A condition that reads the tool's name may decide differently for another name.
            named = f" for {tool}" if re.search(r"\btool\b", rule.when) else ""
            if rule.effect == "allow":
                exceptions.append(f"{rule.name}{named}")
            else:
                after = f" (after {', '.join(exceptions)})" if exceptions else ""
                guards.add(f"the rule {rule.name}{named}{after}")
        if tool in self._grants:
            guards.add(f"[grants.{tool}]")
        if tool in self._disabled:
            guards.add("`toolcell disable`")
        return guards


def _former_names(
    name: str, now: Mapping[str, Guards], remembered: Mapping[str, Guards]
) -> dict[str, Guards]:
    """The remembered tools that this one seems to be, under another name."""
    guards, before = now[name], remembered.get(name)
    if before and (before.folder, before.entry) == (guards.folder, guards.entry):
        # It already had this name and this code. It can only have taken over another's RPC, or
        # have come back in place of a neighbour that got its first guard in the meantime.
        remembered = {
            other: theirs
            for other, theirs in remembered.items()
            if theirs.method == guards.method or other in before.neighbours
        }
    return {
        other: theirs
        for other, theirs in remembered.items()
        if other != name and _is_same_tool(name, guards, theirs, other_is_served=other in now)
    }


def _is_same_tool(name: str, guards: Guards, other: Guards, *, other_is_served: bool) -> bool:
    """Whether a tool is another one under a new name, or a new way into its code."""
    if guards.method == other.method:
        return True
    if guards.folder != other.folder or other.neighbours.get(name) == guards.entry:
        return False
    return guards.entry == other.entry or not other_is_served


def _lost_guards(
    name: str,
    guards: Guards,
    before: Guards | None,
    former: Mapping[str, Guards],
    operator: _OperatorGuards,
) -> str:
    """Says which guards the tool had, under this name or a former one, and now lacks."""
    # A dropped approval alone is not a reason to stop serving: the calls can still wait.
    if before and (lost := before.model_copy(update={"approval": False}).dropped_in(guards)):
        return f"{name} has dropped {' and '.join(lost)}."
    for other, theirs in former.items():
        if lost := theirs.dropped_in(guards) + sorted(operator.on(other) - operator.on(name)):
            return f"{name} seems to be {other} under another name, without {' and '.join(lost)}."
    return ""


def _takeover(name: str, guards: Guards, before: Guards, tool_folders: Collection[Path]) -> str:
    """Says so if a tool in another folder has taken the name that a grant was written for."""
    if before.folder == guards.folder or Path(before.folder) not in tool_folders:
        return ""
    return (
        f"[grants.{name}] was for the tool in {before.folder}, and now {guards.folder} "
        f"has a tool of that name. Remove one of the two, or run `toolcell accept {name}`."
    )
