"""The workspaces that have a sandbox on this replica, and how each comes to lose it.

`save` stores a workspace's files and then stops it. `stop` takes away its sandbox, and `end` its
saved files too.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress

from toolcell_runtime.calls.admission import Admission
from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.calls.workspaces.archive import WorkspaceArchive
from toolcell_runtime.calls.workspaces.room import WaitingForRoom, lack_of_room
from toolcell_runtime.calls.workspaces.workspace import DIED, Workspace
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import (
    RequestError,
    draining,
)
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.sandbox import Pool, WorkspaceSandbox
from toolcell_runtime.store import Store
from toolcell_runtime.store.saved_files import WORKSPACE

log = logging.getLogger(__name__)

_REMEMBERED_ENDINGS = 10_000
_SAVING_AT_STOP_SECONDS = 45


class RunningWorkspaces:
    """Keeps running workspaces within the limits on their number, memory, idleness and lifetime."""

    def __init__(
        self,
        live: LiveSnapshot,
        store: Store,
        archive: WorkspaceArchive,
        pool: Pool,
        admission: Admission,
    ) -> None:
        self._live = live
        self._saved = store.saved_files
        self._archive = archive
        self._pool = pool
        self._admission = admission
        self._open: dict[str, Workspace] = {}
        self._ended: OrderedDict[tuple[str, str, str], str] = OrderedDict()
        self._waiting = WaitingForRoom()
        self._saves = TaskSet()
        self._closing = TaskSet()
        self._draining = False
        self._saved.on_lease_renewed = self._stop_superseded

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Workspace]:
        return iter(list(self._open.values()))

    @property
    def _config(self) -> WorkspacesConfig:
        return self._live.current.config.workspaces

    def get(self, workspace_id: str) -> Workspace | None:
        return self._open.get(workspace_id)

    def why_ended(self, workspace_id: str, caller: Caller) -> str:
        """Empty unless it is this caller's, and has ended here lately."""
        return self._ended.get((workspace_id, caller.name, caller.person), "")

    async def add(self, workspace: Workspace) -> None:
        """Gives it a place, before it has a sandbox. Raises RequestError if there is none."""
        await self._make_room(workspace)
        self._open[workspace.id] = workspace
        self._admission.reserve(workspace.tool.spec.limits.memory_mib)

    def begin_lifetime(self, workspace: Workspace) -> None:
        seconds = self._config.lifetime_seconds
        why = f"it reached its lifetime of {seconds:g} s"
        self._save_in(workspace, "life", seconds, why, must_stop=True)

    def remove_sandbox(self, workspace: Workspace) -> None:
        if workspace.sandbox:
            self._closing.start(self._retire(workspace, workspace.sandbox))

    def leave(self, workspace: Workspace) -> None:
        workspace.users -= 1
        workspace.last_used = time.time_ns()
        if workspace.has_stopped:
            self._lose(workspace, DIED)
        elif not workspace.users and self._draining:
            self.save(workspace, "its runtime stopped", must_stop=True)
        elif not workspace.users:
            self._start_idle_timer(workspace)
            self._waiting.wake()

    def save(self, workspace: Workspace, why: str, must_stop: bool) -> None:
        """Begins to save its files and remove its sandbox. Whatever runs in it is ended at once."""
        if "life" not in workspace.timers:  # It is still starting, so it has nothing new to save.
            self.stop(workspace, why)
            return
        if not (self._config.saved_days and workspace.sandbox):
            self.end(workspace, why)
            return
        workspace.must_stop |= must_stop
        if not workspace.saving:
            for control in workspace.calls:
                control.cancel(f"The workspace's processes were stopped: {why}.")
            workspace.sandbox.stop_processes()
            workspace.saving = self._saves.start(self._finish_saving(workspace, why))

    def end(self, workspace: Workspace, why: str) -> None:
        if not self.stop(workspace, why):
            return
        workspace.deleted = True
        self._ended[workspace.id, *workspace.owner] = why
        if len(self._ended) > _REMEMBERED_ENDINGS:
            self._ended.popitem(last=False)
        if workspace.lease_losses is not None:
            self._closing.start(self._delete_saved_files(workspace))

    def stop(self, workspace: Workspace, why: str) -> bool:
        """False if it had stopped already."""
        if self._open.get(workspace.id) is not workspace:
            return False
        del self._open[workspace.id]
        workspace.end_reason = why
        workspace.release_quota()
        for timer in workspace.timers.values():
            timer.cancel()
        for control in workspace.calls:
            control.cancel("The call's workspace ended.")
        self.remove_sandbox(workspace)
        self._admission.reserve(-workspace.tool.spec.limits.memory_mib)
        self._waiting.wake()
        return True

    def drain(self) -> None:
        """From now on each workspace is saved once it is idle, for another replica to take."""
        self._draining = True
        for workspace in self:
            if not workspace.users:
                self.save(workspace, "its runtime stopped", must_stop=True)

    async def close_all(self) -> None:
        """For a runtime that is stopping. Returns once files and connections are stored."""
        for workspace in self:
            self.save(workspace, "its runtime stopped", must_stop=True)
        if self._saves:
            await asyncio.wait(self._saves, timeout=_SAVING_AT_STOP_SECONDS)
        await self._saves.cancel()
        for workspace in self:
            log.error("The workspace %s could not be saved in time.", workspace.id)
            self.stop(workspace, "its runtime stopped")
        await asyncio.gather(*self._closing)

    async def end_erased(self, pseudonyms: frozenset[str]) -> None:
        """Ends these people's workspaces, and returns once nothing more of theirs is written."""
        for workspace in self:
            if workspace.pseudonym in pseudonyms:
                self.end(workspace, "its end user was erased")
        if writing := {*self._saves, *self._closing}:
            await asyncio.wait(writing)

    async def _make_room(self, new: Workspace) -> None:
        """Saves idle workspaces until this one fits. Raises RequestError if all stay busy."""
        since = time.monotonic()
        while lack := lack_of_room(
            new, self._open.values(), self._config, self._admission.budget_mib
        ):
            if lack.idlest:
                self.save(lack.idlest, "another workspace needed its place", must_stop=False)
            leaving = [lack.idlest] if lack.idlest else lack.others
            if saves := [each.saving for each in leaving if each.saving]:
                await asyncio.wait(saves, return_when=asyncio.FIRST_COMPLETED)
            else:
                can_give_way = self._config.saved_days and any(not w.save_failed for w in leaving)
                if not (can_give_way and await self._waiting.wait(since, self._admission.config)):
                    raise lack.error
            if self._draining:
                raise draining()

    def _stop_superseded(self) -> None:
        for workspace in [each for each in self._open.values() if each.superseded]:
            self.stop(workspace, "its runtime lost its lease")

    def _start_idle_timer(self, workspace: Workspace) -> None:
        seconds = self._config.idle_seconds
        self._save_in(workspace, "idle", seconds, f"it was idle for {seconds:g} s", must_stop=False)

    def _save_in(
        self, workspace: Workspace, timer: str, seconds: float, why: str, must_stop: bool
    ) -> None:
        if earlier := workspace.timers.get(timer):
            earlier.cancel()
        loop = asyncio.get_running_loop()
        workspace.timers[timer] = loop.call_later(seconds, self.save, workspace, why, must_stop)

    async def _finish_saving(self, workspace: Workspace, why: str) -> None:
        try:
            while workspace.users:
                await asyncio.sleep(0.02)
            if not workspace.end_reason:
                await self._archive.save(workspace)
        except Exception as error:
            self._on_failure_to_save(workspace, why, error)
        else:
            stopped_here = self.stop(workspace, why)
            with suppress(RequestError):  # Then this replica stays its holder, which does no harm.
                if workspace.deleted:
                    await self._saved.delete(WORKSPACE, workspace.id, None)
                elif stopped_here:
                    await self._saved.let_go(workspace.id)
        finally:
            workspace.saving = None

    def _on_failure_to_save(self, workspace: Workspace, why: str, error: Exception) -> None:
        """It keeps its sandbox for as long as it may, since that has the only copy of its files."""
        if workspace.end_reason:
            return
        is_fault = not isinstance(error, RequestError)
        log.warning("The workspace %s was not saved: %s", workspace.id, error, exc_info=is_fault)
        problem = "The runtime met a fault of its own." if is_fault else str(error)
        if not (workspace.must_stop or workspace.has_stopped or workspace.superseded):
            workspace.save_failed = workspace.state_reset = True
            workspace.tell_next_call(
                f"The workspace's processes were stopped and its variables reset, since {why}. Its "
                f"files are here, but could not be saved for later. {problem}"
            )
            self._start_idle_timer(workspace)
        else:
            self._lose(workspace, f"{why}, and it could not be saved. {problem.removesuffix('.')}")

    def _lose(self, workspace: Workspace, why: str) -> None:
        """Its sandbox goes unsaved. Files that were saved earlier stay, for its next call."""
        if workspace.can_come_back:
            self.stop(workspace, why)
        else:
            self.end(workspace, why)

    async def _delete_saved_files(self, workspace: Workspace) -> None:
        with suppress(RequestError):  # They expire in time.
            await self._saved.delete(WORKSPACE, workspace.id, None)

    async def _retire(self, workspace: Workspace, sandbox: WorkspaceSandbox) -> None:
        # Later, so that a call in it ends as CANCELLED rather than as a broken sandbox.
        await asyncio.sleep(0.1)
        sandbox.stop_processes()
        await sandbox.close_tunnels()
        self._pool.retire(sandbox.taken)
        await workspace.connections.flush()
