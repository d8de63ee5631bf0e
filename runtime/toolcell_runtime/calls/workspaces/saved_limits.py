"""The limits on how much one caller may keep in saved workspaces and snapshots."""

import time
from collections import OrderedDict

from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store.saved_files import EMPTY_ARCHIVE_BYTES, SavedFiles, Usage

_RECOUNT_SECONDS = 10


class SavedLimits:
    """Refuses something new to a caller that has saved too much. What exists can always be saved.

    A count reads all of a caller's rows. So between counts it adds this replica's saves to the last
    one, which errs on the high side. Only a fresh count ever leads to a refusal.
    """

    def __init__(self, saved: SavedFiles) -> None:
        self._saved = saved
        self._estimates: OrderedDict[str, tuple[float, Usage]] = OrderedDict()

    async def require_room(
        self, caller: Caller, config: WorkspacesConfig, *, for_snapshot: bool = False
    ) -> None:
        estimate = None if for_snapshot else self._estimate(caller)
        if not config.saved_days or (estimate and not _refusal(estimate, config, for_snapshot)):
            return
        if message := _refusal(await self._count(caller), config, for_snapshot):
            raise RequestError(ErrorCode.RESOURCE_EXHAUSTED, "TOO_MUCH_SAVED", message)

    def add(self, caller: Caller, size: int) -> None:
        """Counts an archive that has been saved, whether or not it replaced another."""
        if known := self._estimates.get(caller.name):
            counted, used = known
            empty = size == EMPTY_ARCHIVE_BYTES
            used = used._replace(
                workspaces=used.workspaces + (not empty),
                empty_workspaces=used.empty_workspaces + empty,
                size=used.size + size,
            )
            self._estimates[caller.name] = counted, used

    async def make_room_for_empty(self, caller: Caller, config: WorkspacesConfig) -> None:
        """Empty workspaces count toward no refusal, so old ones go, a hundredth at a time."""
        most, used = config.max_saved_per_caller, self._estimate(caller)
        if not used or used.empty_workspaces >= most + most // 100:
            await self._saved.delete_oldest_empty(caller, keep=most - 1)
            await self._count(caller)

    def _estimate(self, caller: Caller) -> Usage | None:
        estimates, stale = self._estimates, time.monotonic() - _RECOUNT_SECONDS
        while estimates and next(iter(estimates.values()))[0] < stale:
            estimates.popitem(last=False)
        return estimates[caller.name][1] if caller.name in estimates else None

    async def _count(self, caller: Caller) -> Usage:
        used = await self._saved.usage(caller)
        self._estimates[caller.name] = time.monotonic(), used
        self._estimates.move_to_end(caller.name)
        return used


def _refusal(used: Usage, config: WorkspacesConfig, for_snapshot: bool) -> str:
    remedy = "Close workspaces or delete snapshots."
    if used.size >= config.saved_mib_per_caller * MIB:
        what = f"{config.saved_mib_per_caller:,} MiB saved (workspaces.saved_mib_per_caller)"
    elif for_snapshot and used.snapshots >= config.max_snapshots:
        what = f"{config.max_snapshots:,} snapshots (workspaces.max_snapshots)"
        remedy = "Delete one: ListSnapshots shows them."
    elif not for_snapshot and used.workspaces >= config.max_saved_per_caller:
        what = f"{config.max_saved_per_caller:,} saved workspaces (workspaces.max_saved_per_caller)"
        remedy = "Close one: `toolcell workspace list` and ListWorkspaces show them."
    else:
        return ""
    return f"This caller has {what}. {remedy}"
