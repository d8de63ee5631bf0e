"""The tools, policy and settings that are in force, replaced all at once when any changes."""

from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from toolcell.v1 import record_pb2
from toolcell_runtime.calls.config import CallsConfig
from toolcell_runtime.calls.webhook import WebhookSettings
from toolcell_runtime.catalog import Catalog, Tool
from toolcell_runtime.contracts import Values
from toolcell_runtime.core import offload
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.policy import Policy
from toolcell_runtime.policy.access import AccessState
from toolcell_runtime.policy.policy import WorkspaceTool
from toolcell_runtime.policy.rules.evaluation import PolicyResult
from toolcell_runtime.store import State

_STRICTNESS = [record_pb2.EFFECT_ALLOW, record_pb2.EFFECT_REQUIRE_APPROVAL, record_pb2.EFFECT_DENY]


class Upcoming(NamedTuple):
    """What a changed configuration restricts. It applies before that one's tools have loaded."""

    policy: Policy
    needing_approval: frozenset[str]
    """The tools whose grants set `requires_approval`."""


@dataclass(frozen=True)
class Snapshot:
    """Everything that a call is checked against. A check never sees half of a change."""

    config: CallsConfig
    policy: Policy
    catalog: Catalog
    webhook: WebhookSettings
    upcoming: Upcoming | None = None

    async def decide(
        self, caller: Caller, tool: Tool, arguments: Values, writes_for: Tool | None = None
    ) -> PolicyResult:
        """The stricter of what the policy in force and any upcoming one say of a call.

        `writes_for` is the tool of the workspace whose files the call changes.
        """

        async def under(policy: Policy, caller: Caller, needing: Container[str]) -> PolicyResult:
            def rule(each: Tool) -> str:
                return "(grant)" if each.name in needing else each.approval_rule

            owner = WorkspaceTool(writes_for.name, rule(writes_for)) if writes_for else None
            question = caller, tool.name, arguments, rule(tool), owner
            return await offload.on_thread_if(arguments.has_many_values, policy.decide, *question)

        result = await under(self.policy, caller, ())
        if not self.upcoming:
            return result
        policy, needing_approval = self.upcoming
        caller = replace(policy.caller_of(caller.as_intent()), in_script=caller.in_script)
        other = await under(policy, caller, needing_approval)
        return max(result, other, key=lambda each: _STRICTNESS.index(each.decision.effect))


Subscriber = Callable[[Snapshot, Snapshot], None]
"""Is given the old snapshot and then the new one. It must not fail."""


class LiveSnapshot:
    """Holds the current snapshot. A reload replaces it, and so does a change in the store's state.

    Whatever must react to a change, such as by ending a revoked token's calls, subscribes here.
    """

    def __init__(self, first: Snapshot, state: State) -> None:
        self.current = first
        self.reload_if_changed: Callable[[], Awaitable[None]] = _no_reload
        """Reloads now if a file has changed. The reloader sets it."""
        self._state = state
        self._subscribers: list[Subscriber] = []
        state.watch(lambda records: self._swap(self.current, AccessState.of(records)))

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.append(subscriber)

    def replace(self, new: Snapshot) -> None:
        """Put a reloaded configuration in force, with the tokens as they are now."""
        self._swap(new, self.current.policy.access)

    async def is_revoked(self, token_ids: Sequence[str]) -> bool:
        if self.current.policy.access.token_ids.issuperset(token_ids):
            return False
        # Another replica may have issued the token a moment ago.
        await self._state.refresh()
        return not self.current.policy.access.token_ids.issuperset(token_ids)

    def _swap(self, new: Snapshot, access: AccessState) -> None:
        old, self.current = self.current, replace(new, policy=replace(new.policy, access=access))
        for subscriber in self._subscribers:
            subscriber(old, self.current)


def revoked_between(old: Snapshot, new: Snapshot) -> frozenset[str]:
    """The tokens newly revoked or suspended, whose running calls and workspaces must end."""
    before, after = old.policy.access, new.policy.access
    suspended = after.suspended_token_ids - before.suspended_token_ids
    return (before.token_ids - after.token_ids) | suspended


async def _no_reload() -> None:
    pass
