"""Opens workspaces, finds them for their owners' calls, and starts saved ones again on any replica.

A workspace is in `RunningWorkspaces` while it has a sandbox here. Otherwise it exists only if the
store has its files.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from weakref import WeakValueDictionary

from toolcell.v1 import access_pb2, call_pb2, runtime_pb2
from toolcell_runtime.calls.admission import Admission
from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.quotas.quotas import Quotas
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot
from toolcell_runtime.calls.workspaces import sharing
from toolcell_runtime.calls.workspaces.archive import (
    CannotRestore,
    WorkspaceArchive,
    describe_snapshot,
    describe_workspace,
)
from toolcell_runtime.calls.workspaces.running import RunningWorkspaces
from toolcell_runtime.calls.workspaces.stale import end_stale_workspaces
from toolcell_runtime.calls.workspaces.workspace import DIED, Workspace, gone
from toolcell_runtime.core.caller import WORKSPACE_FILE_TOOLS, Caller
from toolcell_runtime.core.errors import (
    ErrorCode,
    RequestError,
    failed_precondition,
    malformed,
    unavailable,
)
from toolcell_runtime.sandbox import BrokenTool, Pool, WorkspaceSandbox
from toolcell_runtime.store import Store
from toolcell_runtime.store.saved_files import EMPTY_ARCHIVE_BYTES, SNAPSHOT, WORKSPACE, Saved
from toolcell_runtime.store.usage import Totals

_UNKNOWN = (
    "this caller has none with that id, or it was closed, went unused for too long or was lost "
    "with its runtime"
)
_RESTARTED = (
    "The workspace was started again from its saved files. Variables were reset, and processes and "
    "the shell's state are gone. The files in /tmp/work were kept, but no others outside "
    "/tmp/.local, where pip installs."
)


class Workspaces:
    """This replica's workspaces. Only a workspace's owner can use it or learn that it exists."""

    def __init__(
        self, live: LiveSnapshot, store: Store, pool: Pool, admission: Admission, quotas: Quotas
    ) -> None:
        self._live = live
        self._store = store
        self._saved = store.saved_files
        self._archive = WorkspaceArchive(live, store)
        self._pool = pool
        self._quotas = quotas
        self.running = RunningWorkspaces(live, store, self._archive, pool, admission)
        self._starting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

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
        self.running.leave(workspace)
        return workspace

    async def close(self, workspace_id: str, caller: Caller) -> None:
        workspace, is_operator = self.running.get(workspace_id), _is_operator(caller)
        if workspace and workspace.belongs_to(caller):
            self.running.end(workspace, "it was closed")
        elif workspace and is_operator:
            self.running.end(workspace, "an operator closed it")
        if not workspace or workspace.lease_losses is not None:
            await self._saved.delete(WORKSPACE, workspace_id, None if is_operator else caller)

    async def locate(self, workspace_id: str, *, may_take: bool) -> str:
        """The instance that the workspace's calls go to. A saved one that none holds comes here."""
        if (workspace := self.running.get(workspace_id)) and not workspace.superseded:
            return self._store.instance_id
        holder = await self._saved.holder(workspace_id)
        if holder == "" and may_take:
            holder = await self._saved.hold(workspace_id)
        # One that was never saved is where it was opened, which its id says.
        return workspace_id.rpartition(".")[0] if holder is None else holder

    async def opened_for(self, workspace_id: str, caller: Caller) -> str:
        """The name of its tool, without starting it. Raises CallRejected if it is gone."""
        if (workspace := self.running.get(workspace_id)) and workspace.belongs_to(caller):
            return workspace.tool.name
        why = self.running.why_ended(workspace_id, caller)
        if not why and (saved := await self._saved.get(WORKSPACE, workspace_id, caller)):
            return saved.tool
        raise gone(why or _UNKNOWN)

    def describe(self, owner: Caller | None) -> list[runtime_pb2.Workspace]:
        """The workspaces with a sandbox here, of one owner or of all."""
        return [each.describe() for each in self.running if not owner or each.belongs_to(owner)]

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
            self.running.leave(workspace)

    async def describe_snapshots(
        self, owner: Caller, after: tuple[int, str], count: int
    ) -> list[runtime_pb2.Snapshot]:
        return list(map(describe_snapshot, await self._saved.page(SNAPSHOT, owner, after, count)))

    async def delete_snapshot(self, snapshot_id: str, caller: Caller) -> None:
        await self._saved.delete(SNAPSHOT, snapshot_id, None if _is_operator(caller) else caller)

    def end_stale(self, old: Snapshot, new: Snapshot) -> None:
        end_stale_workspaces(self.running, self.running, old, new)

    @asynccontextmanager
    async def using(self, control: CallControl) -> AsyncIterator[Workspace | None]:
        """The call's workspace, if it names one, started if need be and kept from going idle."""
        intent, caller = control.request.intent, control.request.caller
        if not intent.workspace_id:
            if intent.tool in WORKSPACE_FILE_TOOLS:
                message = f"{intent.tool} runs only in a workspace. Give a workspace_id."
                raise CallRejected(call_pb2.OUTCOME_INVALID_ARGUMENTS, message)
            yield None
            return
        with control.interruptible():
            workspace = await self._enter(intent.workspace_id, caller)
        workspace.calls.add(control)
        try:
            yield workspace
        finally:
            workspace.calls.discard(control)
            self.running.leave(workspace)

    async def _enter(self, workspace_id: str, caller: Caller) -> Workspace:
        """Raises CallRejected if it is gone. Otherwise `RunningWorkspaces.leave` must follow."""
        async with self._starting.setdefault(workspace_id, asyncio.Lock()):
            while (workspace := self.running.get(workspace_id)) and workspace.belongs_to(caller):
                if workspace.saving:
                    await asyncio.wait([workspace.saving])
                elif workspace.superseded or (workspace.has_stopped and workspace.can_come_back):
                    self.running.stop(workspace, DIED)
                else:
                    workspace.users += 1
                    workspace.last_used, workspace.save_failed = time.time_ns(), False
                    if timer := workspace.timers.get("idle"):
                        timer.cancel()
                    return workspace
            if why := self.running.why_ended(workspace_id, caller):
                raise gone(why)
            return await self._restore(workspace_id, caller)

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
        workspace.tell_next_call(_RESTARTED, *_note_of_lost_changes(saved))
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
        was_counted = files and files.id == workspace.id and files.size != EMPTY_ARCHIVE_BYTES
        release = await self._quotas.hold_workspace(
            workspace.opened_by.account, is_new=not was_counted
        )
        try:
            await self.running.add(workspace)
        except BaseException:
            release()
            raise
        workspace.release_quota = release
        try:
            end_user = await self._store.people.enrol(workspace.opened_by.end_user)
            workspace.pseudonym = end_user.pseudonym
            if (now := self._live.current) is not checked_under:
                end_stale_workspaces(self.running, [workspace], checked_under, now)
            workspace.sandbox = WorkspaceSandbox(
                await self._pool.take(tool.spec, workspace.opened_by.name),
                workspace.connections.serve,
                cpu_seconds=self.config.cpu_seconds,
                confined=not sharing.is_code_tool(tool),
                side_by_side=sharing.runs_side_by_side(tool),
            )
            workspace.sandbox.on_cpu_used = partial(self._count_cpu, workspace)
            if tool.name in self._live.current.policy.access.disabled_tools:
                workspace.sandbox.stop_processes()  # Or what its imports started would run on.
            if workspace.end_reason:  # It had no sandbox to remove when it ended.
                self.running.remove_sandbox(workspace)
            elif files:
                await self._archive.unpack(files, workspace)
            yield
            if workspace.end_reason:
                why = f"The workspace was stopped while it started: {workspace.end_reason}."
                raise unavailable("WORKSPACE_STOPPED", why)
        except BaseException as error:
            self.running.stop(workspace, "it never opened")
            if isinstance(error, BrokenTool):
                raise failed_precondition("BROKEN_TOOL", str(error)) from None
            raise
        self.running.begin_lifetime(workspace)

    def _count_cpu(self, workspace: Workspace, microseconds: int) -> None:
        """Processes that go on between calls are stopped once their owner may run no more calls."""
        account = workspace.opened_by.account
        tools = {each.request.intent.tool for each in workspace.calls} - WORKSPACE_FILE_TOOLS
        tool = next(iter(tools)) if len(tools) == 1 else workspace.tool.name
        self._quotas.meter.count(account, tool, Totals(cpu_micros=microseconds))
        if not tools and workspace.sandbox and (key := self._quotas.used_up(account)):
            workspace.sandbox.stop_processes()
            workspace.tell_next_call(f"The workspace's processes were stopped at the quota {key}.")


def _is_operator(caller: Caller) -> bool:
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
