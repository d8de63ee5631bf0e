"""The tools, policy and settings that are in force, replaced all at once when any changes."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from toolcell_runtime.calls.config import CallsConfig
from toolcell_runtime.calls.webhook import WebhookSettings
from toolcell_runtime.catalog import Catalog
from toolcell_runtime.policy import Policy
from toolcell_runtime.policy.access import AccessState
from toolcell_runtime.store import State


@dataclass(frozen=True)
class Snapshot:
    """Everything that a call is checked against. A check never sees half of a change."""

    config: CallsConfig
    policy: Policy
    catalog: Catalog
    webhook: WebhookSettings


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
