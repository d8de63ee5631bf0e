"""Whether another workspace fits on this replica, which idle one gives way, and waiting for one."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from toolcell_runtime.calls.config import QueueConfig, WorkspacesConfig
from toolcell_runtime.calls.workspaces.workspace import Workspace
from toolcell_runtime.core.errors import RequestError, overloaded

_SHARE_OF_MEMORY = 0.75
_PROTECTED_NANOSECONDS = 60 * 10**9


class LackOfRoom(NamedTuple):
    error: RequestError
    """For the caller, if no room can be made."""
    others: list[Workspace]
    """Those that count towards the limit that was reached."""
    idlest: Workspace | None
    """The one among them to save, if any may be."""


class WaitingForRoom:
    """The workspaces that cannot start until a busy one goes idle, within the queue's limits."""

    def __init__(self) -> None:
        self._count = 0
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait(self, since: float, queue: QueueConfig) -> bool:
        """Returns when it is worth looking again. False at once if it may wait no longer."""
        left = since + queue.max_wait_seconds - time.monotonic()
        if left <= 0 or self._count >= queue.max_queued:
            return False
        self._count += 1
        try:
            with suppress(TimeoutError):
                # Another caller's workspace loses its protection with time alone.
                async with asyncio.timeout(min(left, 1)):
                    await self._changed.wait()
        finally:
            self._count -= 1
        return True


def lack_of_room(
    new: Workspace, running: Collection[Workspace], config: WorkspacesConfig, budget_mib: float
) -> LackOfRoom | None:
    caller = new.owner[0]
    others = [each for each in running if each.owner[0] == caller]
    held = sum(each.tool.spec.limits.memory_mib for each in running)
    if len(others) >= config.max_per_caller:
        message = (
            f"This caller has {config.max_per_caller} workspaces in use "
            "(workspaces.max_per_caller). Retry later, or close one: `toolcell workspace list` and "
            "ListWorkspaces show them."
        )
    elif held and held + new.tool.spec.limits.memory_mib > budget_mib * _SHARE_OF_MEMORY:
        message = "Workspaces in use hold all the memory that they may. Close one, or retry later."
        others = list(running)
    else:
        return None
    idlest = _idlest(caller, others) if config.saved_days else None
    return LackOfRoom(overloaded("TOO_MANY_WORKSPACES", message), others, idlest)


def _idlest(caller: str, running: list[Workspace]) -> Workspace | None:
    """The longest unused. Saving resets variables, so one caller cannot do that freely to another:
    a workspace used in the last minute gives way only to its own caller or to one with fewer.
    """
    counts = Counter(each.owner[0] for each in running)
    recently = time.time_ns() - _PROTECTED_NANOSECONDS

    def may_give_way(each: Workspace) -> bool:
        if each.users or each.saving or each.save_failed:
            return False
        owner = each.owner[0]
        return owner == caller or counts[owner] > counts[caller] or each.last_used < recently

    return min(filter(may_give_way, running), key=lambda each: each.last_used, default=None)
