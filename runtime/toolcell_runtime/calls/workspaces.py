"""The life of workspaces: opening, saving when idle, starting again on any replica, and ending.

A workspace is in `_open` while it has a sandbox here. Otherwise it exists only if the store has its
files. `_stop` takes away its sandbox, and `_end` its saved files too.
"""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from weakref import WeakValueDictionary

from toolcell.v1 import access_pb2, call_pb2, runtime_pb2
from toolcell_runtime.calls import workspace_tools
from toolcell_runtime.calls.admission import Admission
from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot, revoked_between
from toolcell_runtime.calls.workspace import DIED, REVOKED, SUSPENDED, TOOL_CHANGED, Workspace, gone
from toolcell_runtime.calls.workspace_archive import (
    CannotRestore,
    WorkspaceArchive,
    describe_snapshot,
    describe_workspace,
)
from toolcell_runtime.calls.workspace_room import WaitingForRoom, lack_of_room
from toolcell_runtime.core.caller import WORKSPACE_FILE_TOOLS, Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed, unavailable
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.policy import Policy
from toolcell_runtime.sandbox import BrokenTool, Pool, WorkspaceSandbox
from toolcell_runtime.store import Store
from toolcell_runtime.store.saved_files import SNAPSHOT, WORKSPACE, Saved

log = logging.getLogger(__name__)

_REMEMBERED_ENDINGS = 10_000
_SAVING_AT_STOP_SECONDS = 45
_UNKNOWN = (
    "this caller has none with that id, or it was closed, went unused for too long or was lost "
    "with its runtime"
)
_RESTARTED = (
    "The workspace was started again from its saved files. Variables were reset, and processes, "
    "the shell's state and files outside /tmp/work are gone. The files in /tmp/work were kept."
)


class Workspaces:
    """This replica's workspaces. Only a workspace's owner can use it or learn that it exists."""

    def __init__(self, live: LiveSnapshot, store: Store, pool: Pool, admission: Admission) -> None:
        self._live = live
        self._store = store
        self._saved = store.saved_files
        self._archive = WorkspaceArchive(live, store)
        self._pool = pool
        self._admission = admission
        self._open: dict[str, Workspace] = {}
        self._ended: OrderedDict[tuple[str, str, str], str] = OrderedDict()
        self._starting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._waiting = WaitingForRoom()
        self._saves = TaskSet()
        self._closing = TaskSet()
        self._draining = False
        self._saved.on_lease_renewed = self._stop_superseded

    def __len__(self) -> int:
        return len(self._open)

    @property
    def config(self) -> WorkspacesConfig:
        return self._live.current.config.workspaces

    async def open(self, caller: Caller, tool_name: str, snapshot_id: str = "") -> Workspace:
        checked_under, snapshot = self._live.current, None
        if snapshot_id:
            snapshot, tool = await self._archive.find_snapshot(snapshot_id, caller)
            if tool_name not in ("", tool.name):
                raise malformed(f"The snapshot is of a workspace for {tool.name}. Name no other.")
            tool_name = tool.name
        tool = checked_under.catalog.tool_for(caller, tool_name or "run_python")
        await self._archive.require_room(caller)
        workspace_id = f"{self._store.instance_id}.{secrets.token_hex(16)}"
        workspace = Workspace(workspace_id, caller, tool, self._store)
        async with self._started(workspace, checked_under, snapshot):
            if snapshot:
                details = {"workspace_id": workspace_id, "snapshot_id": snapshot.id}
                await self._store.ledger.record_event("workspace.copied", caller.actor, details)
        self._leave(workspace)
        return workspace

    async def close(self, workspace_id: str, caller: Caller) -> None:
        workspace, is_operator = self._open.get(workspace_id), _operates(caller)
        if workspace and workspace.belongs_to(caller):
            self._end(workspace, "it was closed")
        elif workspace and is_operator:
            self._end(workspace, "an operator closed it")
        if not workspace or workspace.lease_losses is not None:
            await self._saved.delete(WORKSPACE, workspace_id, None if is_operator else caller)

    async def locate(self, workspace_id: str, *, may_take: bool) -> str:
        """The instance that the workspace's calls go to. A saved one that none holds comes here."""
        if (workspace := self._open.get(workspace_id)) and not workspace.superseded:
            return self._store.instance_id
        holder = await self._saved.holder(workspace_id)
        if holder == "" and may_take:
            holder = await self._saved.hold(workspace_id)
        # One that was never saved is where it was opened, which its id says.
        return workspace_id.rpartition(".")[0] if holder is None else holder

    async def opened_for(self, workspace_id: str, caller: Caller) -> str:
        """The name of its tool, without starting it. Raises CallRejected if it is gone."""
        if (workspace := self._open.get(workspace_id)) and workspace.belongs_to(caller):
            return workspace.tool.name
        why = self._ended.get((workspace_id, caller.name, caller.person))
        if not why and (saved := await self._saved.get(WORKSPACE, workspace_id, caller)):
            return saved.tool
        raise gone(why or _UNKNOWN)

    def describe(self, owner: Caller | None) -> list[runtime_pb2.Workspace]:
        """The workspaces with a sandbox here, of one owner or of all."""
        every = self._open.values()
        return [each.describe() for each in every if not owner or each.belongs_to(owner)]

    async def describe_saved(
        self, owner: Caller | None, after: tuple[int, str], count: int
    ) -> list[runtime_pb2.Workspace]:
        return list(map(describe_workspace, await self._saved.page(WORKSPACE, owner, after, count)))

    async def snapshot(self, workspace_id: str, caller: Caller) -> runtime_pb2.Snapshot:
        try:
            workspace = await self._enter(workspace_id, caller)
        except CallRejected as missing:
            error = missing.call.error
            raise RequestError(ErrorCode.NOT_FOUND, "WORKSPACE_NOT_FOUND", error) from None
        try:
            self._live.current.catalog.tool_for(caller, workspace.tool.name)
            return await self._archive.snapshot(workspace, caller)
        finally:
            self._leave(workspace)

    async def describe_snapshots(
        self, owner: Caller, after: tuple[int, str], count: int
    ) -> list[runtime_pb2.Snapshot]:
        return list(map(describe_snapshot, await self._saved.page(SNAPSHOT, owner, after, count)))

    async def delete_snapshot(self, snapshot_id: str, caller: Caller) -> None:
        await self._saved.delete(SNAPSHOT, snapshot_id, None if _operates(caller) else caller)

    async def end_erased(self, pseudonyms: frozenset[str]) -> None:
        """Ends these people's workspaces, and returns once nothing more of theirs is written."""
        for workspace in list(self._open.values()):
            if workspace.pseudonym in pseudonyms:
                self._end(workspace, "its end user was erased")
        if writing := {*self._saves, *self._closing}:
            await asyncio.wait(writing)

    def drain(self) -> None:
        """From now on each workspace is saved once it is idle, for another replica to take."""
        self._draining = True
        for workspace in list(self._open.values()):
            if not workspace.users:
                self._save(workspace, "its runtime stopped", must_stop=True)

    async def close_all(self) -> None:
        """For a runtime that is stopping. Returns once files and connections are stored."""
        for workspace in list(self._open.values()):
            self._save(workspace, "its runtime stopped", must_stop=True)
        if self._saves:
            await asyncio.wait(self._saves, timeout=_SAVING_AT_STOP_SECONDS)
        await self._saves.cancel()
        for workspace in list(self._open.values()):
            log.error("The workspace %s could not be saved in time.", workspace.id)
            self._stop(workspace, "its runtime stopped")
        await asyncio.gather(*self._closing)

    def end_stale(self, old: Snapshot, new: Snapshot) -> None:
        """A sandbox must not outlast the code, the grant or the token that it was started with.

        If its caller or its tool may run no more, its processes are killed and its files stay.
        """
        revoked = revoked_between(old, new)
        for workspace in list(self._open.values()):
            self._end_if_stale(workspace, revoked, old, new)

    @asynccontextmanager
    async def using(
        self, request: CallRequest, control: CallControl
    ) -> AsyncIterator[Workspace | None]:
        """The call's workspace, if it names one, started if need be and kept from going idle."""
        if not (workspace_id := request.intent.workspace_id):
            if request.intent.tool in WORKSPACE_FILE_TOOLS:
                message = f"{request.intent.tool} runs only in a workspace. Give a workspace_id."
                raise CallRejected(call_pb2.OUTCOME_INVALID_ARGUMENTS, message)
            yield None
            return
        with control.interruptible():
            workspace = await self._enter(workspace_id, request.caller)
        workspace.calls.add(control)
        try:
            yield workspace
        finally:
            workspace.calls.discard(control)
            self._leave(workspace)

    async def _enter(self, workspace_id: str, caller: Caller) -> Workspace:
        """Raises CallRejected if it is gone. Otherwise `_leave` must follow."""
        async with self._starting.setdefault(workspace_id, asyncio.Lock()):
            while (workspace := self._open.get(workspace_id)) and workspace.belongs_to(caller):
                if workspace.saving:
                    await asyncio.wait([workspace.saving])
                elif workspace.superseded or (workspace.has_stopped and workspace.can_come_back):
                    self._stop(workspace, DIED)
                else:
                    workspace.users += 1
                    workspace.last_used, workspace.save_failed = time.time_ns(), False
                    if timer := workspace.timers.get("idle"):
                        timer.cancel()
                    return workspace
            if why := self._ended.get((workspace_id, caller.name, caller.person)):
                raise gone(why)
            return await self._restore(workspace_id, caller)

    def _leave(self, workspace: Workspace) -> None:
        workspace.users -= 1
        workspace.last_used = time.time_ns()
        if workspace.has_stopped:
            self._lose(workspace, DIED)
        elif not workspace.users and self._draining:
            self._save(workspace, "its runtime stopped", must_stop=True)
        elif not workspace.users:
            self._start_idle_timer(workspace)
            self._waiting.wake()

    async def _restore(self, workspace_id: str, caller: Caller) -> Workspace:
        checked_under, saved = self._live.current, None
        if await self._saved.get(WORKSPACE, workspace_id, caller):
            if await self._saved.hold(workspace_id) not in (None, self._store.instance_id):
                raise _held_elsewhere()
            # Read again, since another replica may have run it until now.
            saved = await self._saved.get(WORKSPACE, workspace_id, caller)
        if not saved:
            raise gone(_UNKNOWN)
        try:
            tool = await self._archive.tool_for(saved)
        except CannotRestore as why:
            raise gone(str(why)) from None
        owner = replace(caller, end_user=saved.end_user, token_ids=saved.token_ids)
        workspace = Workspace(workspace_id, owner, tool, self._store)
        workspace.opened, workspace.state_reset = saved.opened, True
        workspace.lease_losses = self._saved.lease_losses
        workspace.tell_next_call(_RESTARTED, *saved.notes, *_note_of_lost_changes(saved))
        async with self._started(workspace, checked_under, saved):
            if not await self._saved.mark_running(workspace_id):
                raise _held_elsewhere()
        return workspace

    @asynccontextmanager
    async def _started(
        self, workspace: Workspace, checked_under: Snapshot, files: Saved | None
    ) -> AsyncIterator[None]:
        """Gives the workspace a sandbox with these files. It loses it again if the block raises."""
        tool = workspace.tool
        await self._make_room(workspace)
        self._open[workspace.id] = workspace
        self._admission.reserve(tool.spec.limits.memory_mib)
        try:
            end_user = await self._store.people.enrol(workspace.opened_by.end_user)
            workspace.pseudonym = end_user.pseudonym
            if (now := self._live.current) is not checked_under:
                revoked = revoked_between(checked_under, now)
                self._end_if_stale(workspace, revoked, checked_under, now)
            workspace.sandbox = WorkspaceSandbox(
                await self._pool.take(tool.spec, workspace.opened_by.name),
                workspace.connections.serve,
                cpu_seconds=self.config.cpu_seconds,
                confined=not workspace_tools.is_code_tool(tool),
                side_by_side=workspace_tools.runs_side_by_side(tool),
            )
            if workspace.end_reason:  # It had no sandbox to remove when it ended.
                self._closing.start(self._retire(workspace, workspace.sandbox))
            elif files:
                await self._archive.unpack(files, workspace.sandbox)
            yield
            if workspace.end_reason:
                why = f"The workspace was stopped while it started: {workspace.end_reason}."
                raise unavailable("WORKSPACE_STOPPED", why)
        except BaseException as error:
            self._stop(workspace, "it never opened")
            if isinstance(error, BrokenTool):
                raise RequestError(
                    ErrorCode.FAILED_PRECONDITION, "BROKEN_TOOL", str(error)
                ) from None
            raise
        seconds = self.config.lifetime_seconds
        why = f"it reached its lifetime of {seconds:g} s"
        self._save_in(workspace, "life", seconds, why, must_stop=True)

    async def _make_room(self, new: Workspace) -> None:
        """Saves idle workspaces until this one fits. Raises RequestError if all stay busy."""
        since = time.monotonic()
        while lack := lack_of_room(
            new, self._open.values(), self.config, self._admission.budget_mib
        ):
            if lack.idlest:
                self._save(lack.idlest, "another workspace needed its place", must_stop=False)
            leaving = [lack.idlest] if lack.idlest else lack.others
            if saves := [each.saving for each in leaving if each.saving]:
                await asyncio.wait(saves, return_when=asyncio.FIRST_COMPLETED)
            else:
                can_give_way = self.config.saved_days and any(not w.save_failed for w in leaving)
                if not (can_give_way and await self._waiting.wait(since, self._admission.config)):
                    raise lack.error
            if self._draining:
                raise unavailable("DRAINING", "This runtime is stopping. Try again.")

    def _end_if_stale(
        self, workspace: Workspace, revoked: frozenset[str], old: Snapshot, new: Snapshot
    ) -> None:
        tool = new.catalog.tools.get(workspace.tool.name)
        stopped_tokens = revoked.intersection(workspace.opened_by.token_ids)
        if stopped_tokens - new.policy.access.token_ids:
            self._end(workspace, REVOKED)
        elif stopped_tokens:  # A suspension can be undone.
            self._save(workspace, SUSPENDED, must_stop=True)
        elif not tool or tool.version != workspace.tool.version:
            self._save(workspace, TOOL_CHANGED, must_stop=True)
        else:
            if tool is not old.catalog.tools.get(tool.name):
                egress = tool.egress.also_masking(workspace.tool.egress)
                workspace.tool = replace(tool, egress=egress)
                workspace.connections.replace_background(egress.open())
            if workspace.sandbox and _has_lost_a_right(workspace, old, new):
                workspace.sandbox.stop_processes()
                workspace.tell_next_call("An operator's change stopped the workspace's processes.")

    def _stop_superseded(self) -> None:
        for workspace in [each for each in self._open.values() if each.superseded]:
            self._stop(workspace, "its runtime lost its lease")

    def _start_idle_timer(self, workspace: Workspace) -> None:
        seconds = self.config.idle_seconds
        self._save_in(workspace, "idle", seconds, f"it was idle for {seconds:g} s", must_stop=False)

    def _save_in(
        self, workspace: Workspace, timer: str, seconds: float, why: str, must_stop: bool
    ) -> None:
        if earlier := workspace.timers.get(timer):
            earlier.cancel()
        loop = asyncio.get_running_loop()
        workspace.timers[timer] = loop.call_later(seconds, self._save, workspace, why, must_stop)

    def _save(self, workspace: Workspace, why: str, must_stop: bool) -> None:
        """Begins to save its files and remove its sandbox. Whatever runs in it is ended at once."""
        if "life" not in workspace.timers:  # It is still starting, so it has nothing new to save.
            self._stop(workspace, why)
            return
        if not (self.config.saved_days and workspace.sandbox):
            self._end(workspace, why)
            return
        workspace.must_stop |= must_stop
        if not workspace.saving:
            for control in workspace.calls:
                control.cancel(f"The workspace's processes were stopped: {why}.")
            workspace.sandbox.stop_processes()
            workspace.saving = self._saves.start(self._finish_saving(workspace, why))

    async def _finish_saving(self, workspace: Workspace, why: str) -> None:
        try:
            while workspace.users:
                await asyncio.sleep(0.02)
            if not workspace.end_reason:
                await self._archive.save(workspace)
        except Exception as error:
            self._on_failure_to_save(workspace, why, error)
        else:
            stopped_here = self._stop(workspace, why)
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
            self._stop(workspace, why)
        else:
            self._end(workspace, why)

    def _end(self, workspace: Workspace, why: str) -> None:
        if not self._stop(workspace, why):
            return
        workspace.deleted = True
        self._ended[workspace.id, *workspace.owner] = why
        if len(self._ended) > _REMEMBERED_ENDINGS:
            self._ended.popitem(last=False)
        if workspace.lease_losses is not None:
            self._closing.start(self._delete_saved_files(workspace))

    async def _delete_saved_files(self, workspace: Workspace) -> None:
        with suppress(RequestError):  # They expire in time.
            await self._saved.delete(WORKSPACE, workspace.id, None)

    def _stop(self, workspace: Workspace, why: str) -> bool:
        """False if it had stopped already."""
        if self._open.get(workspace.id) is not workspace:
            return False
        del self._open[workspace.id]
        workspace.end_reason = why
        for timer in workspace.timers.values():
            timer.cancel()
        for control in workspace.calls:
            control.cancel("The call's workspace ended.")
        if workspace.sandbox:
            self._closing.start(self._retire(workspace, workspace.sandbox))
        self._admission.reserve(-workspace.tool.spec.limits.memory_mib)
        self._waiting.wake()
        return True

    async def _retire(self, workspace: Workspace, sandbox: WorkspaceSandbox) -> None:
        # Later, so that a call in it ends as CANCELLED rather than as a broken sandbox.
        await asyncio.sleep(0.1)
        sandbox.stop_processes()
        await sandbox.close_tunnels()
        self._pool.retire(sandbox.taken)
        await workspace.connections.flush()


def _operates(caller: Caller) -> bool:
    return access_pb2.RIGHT_OPERATE in caller.rights


def _held_elsewhere() -> RequestError:
    return unavailable("WORKSPACE_MOVED", "Another runtime has the workspace just now. Try again.")


def _note_of_lost_changes(saved: Saved) -> list[str]:
    if not saved.ran_since:
        return []
    when = datetime.fromtimestamp(saved.time / 1e9, UTC)
    return [
        f"The workspace could not be saved when it last stopped, so its files are as they were at "
        f"{when:%Y-%m-%d %H:%M:%S} UTC. Later changes are lost."
    ]


def _has_lost_a_right(workspace: Workspace, old: Snapshot, new: Snapshot) -> bool:
    """Whether its owner may no longer call one of the tools that have run in it."""
    who = workspace.opened_by.as_intent()

    def allowed(policy: Policy) -> set[str]:
        caller = policy.caller_of(who)
        return set(filter(caller.may_call, workspace.tools_used)) - policy.access.disabled_tools

    return old.policy is not new.policy and bool(allowed(old.policy) - allowed(new.policy))
