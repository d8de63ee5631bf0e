"""Decides whether a call may run, must wait for approval or is denied."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from toolcell.v1 import access_pb2, record_pb2
from toolcell.v1.record_pb2 import Decision
from toolcell_runtime.contracts import Values
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.policy.access import AccessState
from toolcell_runtime.policy.callers import CallerTable
from toolcell_runtime.policy.config import PolicyConfig
from toolcell_runtime.policy.rules.evaluation import PolicyResult, Rulebook


class WorkspaceTool(NamedTuple):
    """The tool that a workspace was opened for."""

    name: str
    approval_rule: str


@dataclass(frozen=True)
class Policy:
    """One configuration and one state of the tokens. It never changes; a new one replaces it."""

    config: PolicyConfig
    callers: CallerTable
    rules: Rulebook
    access: AccessState

    @classmethod
    def of(cls, config: PolicyConfig, granted_tools: Iterable[str] = ()) -> Self:
        """With no tokens yet. Raises SetupError if a rule does not compile."""
        callers = CallerTable(config, granted_tools)
        return cls(config, callers, Rulebook(config.rules), AccessState())

    def caller_of(self, intent: record_pb2.Intent) -> Caller:
        """A call's caller, with its present rights. One that is gone or disabled has none."""
        name, service, end_user = intent.caller, intent.acting_service, intent.end_user
        tokens = tuple(intent.token_ids)
        caller = self.callers.caller(
            name,
            service=service,
            end_user=end_user,
            token_ids=tokens,
            identity=intent.identity if intent.HasField("identity") else None,
            service_identity=intent.acting_identity if intent.HasField("acting_identity") else None,
        )
        if caller is None or self.access.is_disabled(name, service):
            return Caller(name, end_user, service, token_ids=tokens)
        return replace(caller, in_script=True) if intent.parent_call_id else caller

    def has_lost_its_role(self, intent: record_pb2.Intent) -> bool:
        """Whether the call came with an OIDC token that could no longer make any call."""
        has_identity = intent.HasField("identity") or intent.HasField("acting_identity")
        return has_identity and access_pb2.RIGHT_CALL not in self.caller_of(intent).rights

    def decide(
        self,
        caller: Caller,
        tool: str,
        arguments: Values,
        approval_rule: str = "",
        writes_for: WorkspaceTool | None = None,
    ) -> PolicyResult:
        """`approval_rule` names what makes every call of the tool need approval, if anything does.

        `writes_for` is given for a call that changes a workspace's files. Those can change what a
        later call does, so it needs approval if every call of that tool does.

        The names of built-in rules are in parentheses, which an operator's cannot be.
        """
        if not caller.may_call(tool):
            reason = f"{tool} is not among this caller's tools.{caller.end_user_hint}"
            return _denial("(role)", reason)
        if self.access.is_disabled(caller.name, caller.service):
            return _denial("(disabled)", "An operator has disabled this caller.")
        if tool in self.access.disabled_tools:
            return _denial("(disabled)", f"An operator has disabled {tool}.")
        matched = self.rules.first_match(caller, tool, arguments)
        if matched and matched.decision.effect != record_pb2.EFFECT_ALLOW:
            return matched
        # An allow rule does not waive this, since a broad one could do so by accident.
        if approval_rule:
            return _approval(approval_rule, f"Every call of {tool} needs a person's approval.")
        if writes_for and (
            writes_for.approval_rule or self.rules.always_requires_approval(caller, writes_for.name)
        ):
            reason = (
                f"Calls of {writes_for.name} need a person's approval, so changes to the files in "
                "its workspace do too. An operator can waive this with "
                f"`requires_approval = false` in [grants.{tool}]."
            )
            return _approval("(workspace)", reason)
        return matched or PolicyResult(Decision(effect=record_pb2.EFFECT_ALLOW, rule="(role)"))


def _approval(rule: str, reason: str) -> PolicyResult:
    effect = record_pb2.EFFECT_REQUIRE_APPROVAL
    return PolicyResult(Decision(effect=effect, rule=rule, reason=reason))


def _denial(rule: str, reason: str) -> PolicyResult:
    return PolicyResult(Decision(effect=record_pb2.EFFECT_DENY, rule=rule, reason=reason))
