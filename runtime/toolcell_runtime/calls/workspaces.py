"""Workspaces: sandboxes that one caller keeps for several calls, for a bounded time."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from toolcell.v1 import access_pb2, call_pb2, runtime_pb2
from toolcell_runtime.calls.admission import Admission
from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot, revoked_between
from toolcell_runtime.catalog import Tool
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, overloaded
from toolcell_runtime.sandbox import BrokenTool, Pool, Sandbox

_REMEMBERED_ENDINGS = 10_000
_SHARE_OF_MEMORY = 0.75
_DIED = "its sandbox ended"


def instance_of(workspace_id: str) -> str:
    """The instance that opened the workspace."""
    return workspace_id.rpartition(".")[0]


def _gone_message(why: str) -> str:
    return f"The workspace is gone, with its variables and files: {why}. Open a new one."


def _gone(why: str) -> CallRejected:
    return CallRejected(
        call_pb2.OUTCOME_TOOL_ERROR, _gone_message(why), limit="workspace", workspace_ended=True
    )


class Workspace:
    """One open workspace: its owner, its sandbox and the calls that are using it."""

    def __init__(self, workspace_id: str, caller: Caller, tool: Tool) -> None:
        self.id = workspace_id
        self.owner = caller.name, caller.person
        self.end_user = caller.end_user
        self.opened = self.last_used = time.time_ns()
        self.token_ids = caller.token_ids
        self.spec = tool.spec
        self.sandbox: Sandbox | None = None
        self.end_reason = ""
        self.calls: set[CallControl] = set()
        self.timers: dict[str, asyncio.TimerHandle] = {}

    def describe(self) -> runtime_pb2.Workspace:
        return runtime_pb2.Workspace(
            workspace_id=self.id,
            tool=self.spec.tool,
            caller=self.owner[0],
            end_user=self.end_user,
            open_unix_nano=self.opened,
            last_use_unix_nano=self.last_used,
            calls=len(self.calls),
        )

    def live_sandbox(self) -> Sandbox:
        """Raises CallRejected if the workspace is gone."""
        if self.end_reason or not (self.sandbox and self.sandbox.alive):
            raise _gone(self.end_reason or _DIED)
        return self.sandbox

    def loss_message(self) -> str:
        """What to tell a caller whose call has cost it the workspace. Empty if it has not."""
        alive = self.sandbox and self.sandbox.alive
        return _gone_message(self.end_reason or _DIED) if self.end_reason or not alive else ""


class Workspaces:
    """This replica's workspaces. Only a workspace's owner can use it or learn that it exists."""

    def __init__(
        self, live: LiveSnapshot, instance_id: str, pool: Pool, admission: Admission
    ) -> None:
        self._live = live
        self._instance_id = instance_id
        self._pool = pool
        self._admission = admission
        self._open: dict[str, Workspace] = {}
        self._ended: OrderedDict[tuple[str, str, str], str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def config(self) -> WorkspacesConfig:
        return self._live.current.config.workspaces

    async def open(self, caller: Caller, tool: Tool) -> Workspace:
        self._check_room(caller, tool)
        workspace = Workspace(f"{self._instance_id}.{secrets.token_hex(16)}", caller, tool)
        self._open[workspace.id] = workspace
        self._admission.reserve(tool.spec.limits.memory_mib)
        try:
            workspace.sandbox = await self._pool.take(tool.spec, keep=True)
        except BrokenTool as broken:
            raise RequestError(ErrorCode.FAILED_PRECONDITION, "BROKEN_TOOL", str(broken)) from None
        finally:
            if not workspace.sandbox:
                self._end(workspace, "it never opened")
        if workspace.end_reason:
            self._pool.retire(workspace.sandbox)
        else:
            seconds = self.config.lifetime_seconds
            self._end_in(workspace, "life", seconds, f"it reached its lifetime of {seconds:g} s")
            self._start_idle_timer(workspace)
        return workspace

    def close(self, workspace_id: str, caller: Caller) -> None:
        if workspace := self._owned(workspace_id, caller):
            self._end(workspace, "it was closed")
        elif access_pb2.RIGHT_OPERATE in caller.rights and workspace_id in self._open:
            self._end(self._open[workspace_id], "an operator closed it")

    def describe(self, owner: Caller | None) -> list[runtime_pb2.Workspace]:
        """The workspaces of one owner, or of all."""
        every = self._open.values()
        return [each.describe() for each in every if not owner or self._owned(each.id, owner)]

    def end_stale(self, old: Snapshot, new: Snapshot) -> None:
        """A workspace must not outlast the code, the grant or the token that it was opened with."""
        revoked = revoked_between(old, new)
        for workspace in list(self._open.values()):
            tool = new.catalog.tools.get(workspace.spec.tool)
            if not tool or tool.version != workspace.spec.version:
                self._end(workspace, "its tool or that tool's grant changed")
            elif not revoked.isdisjoint(workspace.token_ids):
                self._end(workspace, "the token that opened it was revoked")

    @contextmanager
    def using(self, request: CallRequest, control: CallControl) -> Iterator[Workspace | None]:
        """The call's workspace, if it names one, kept from going idle meanwhile."""
        if not (workspace_id := request.intent.workspace_id):
            yield None
            return
        caller = request.caller
        if not (workspace := self._owned(workspace_id, caller)):
            why = self._ended.get((workspace_id, caller.name, caller.person))
            raise _gone(why or "this caller has none with that id, or its runtime has stopped")
        if workspace.spec.tool != request.intent.tool:
            message = (
                f"This workspace was opened for {workspace.spec.tool}, and runs no other tool."
            )
            raise CallRejected(call_pb2.OUTCOME_INVALID_ARGUMENTS, message)
        workspace.calls.add(control)
        workspace.last_used = time.time_ns()
        workspace.timers["idle"].cancel()
        try:
            yield workspace
        finally:
            workspace.calls.discard(control)
            workspace.last_used = time.time_ns()
            if workspace.loss_message():
                self._end(workspace, _DIED)
            elif not workspace.calls:
                self._start_idle_timer(workspace)

    def _owned(self, workspace_id: str, caller: Caller) -> Workspace | None:
        workspace = self._open.get(workspace_id)
        return workspace if workspace and workspace.owner == (caller.name, caller.person) else None

    def _check_room(self, caller: Caller, tool: Tool) -> None:
        most = self.config.max_per_caller
        if sum(each.owner[0] == caller.name for each in self._open.values()) >= most:
            message = f"This caller has {most} workspaces open (workspaces.max_per_caller)."
            raise overloaded("TOO_MANY_WORKSPACES", f"{message} Close one.")
        held = sum(each.spec.limits.memory_mib for each in self._open.values())
        if held and held + tool.spec.limits.memory_mib > (
            self._admission.budget_mib * _SHARE_OF_MEMORY
        ):
            message = (
                "Open workspaces hold all the memory that they may. Close one, or retry later."
            )
            raise overloaded("TOO_MANY_WORKSPACES", message)

    def _start_idle_timer(self, workspace: Workspace) -> None:
        seconds = self.config.idle_seconds
        self._end_in(workspace, "idle", seconds, f"it was idle for {seconds:g} s")

    def _end_in(self, workspace: Workspace, timer: str, seconds: float, why: str) -> None:
        loop = asyncio.get_running_loop()
        workspace.timers[timer] = loop.call_later(seconds, self._end, workspace, why)

    def _end(self, workspace: Workspace, why: str) -> None:
        if not self._open.pop(workspace.id, None):
            return
        workspace.end_reason = why
        self._ended[workspace.id, *workspace.owner] = why
        if len(self._ended) > _REMEMBERED_ENDINGS:
            self._ended.popitem(last=False)
        for timer in workspace.timers.values():
            timer.cancel()
        for control in workspace.calls:
            control.cancel("The call's workspace ended.")
        if workspace.sandbox:
            # Later, so that a call in it ends as CANCELLED rather than as a broken sandbox.
            asyncio.get_running_loop().call_later(0.1, self._pool.retire, workspace.sandbox)
        self._admission.reserve(-workspace.spec.limits.memory_mib)
