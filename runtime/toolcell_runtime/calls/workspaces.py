"""Workspaces: sandboxes that one caller keeps for several calls, for a bounded time."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from google.protobuf.json_format import MessageToDict

from toolcell.v1 import access_pb2, call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls import workspace_tools
from toolcell_runtime.calls.admission import Admission
from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot, revoked_between
from toolcell_runtime.calls.workspace_connections import WorkspaceConnections
from toolcell_runtime.catalog import Tool
from toolcell_runtime.core.caller import WORKSPACE_FILE_TOOLS, Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, overloaded
from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.policy import Policy
from toolcell_runtime.policy.access import AccessState
from toolcell_runtime.sandbox import BrokenTool, ExecutionResult, Job, Pool, WorkspaceSandbox
from toolcell_runtime.store import Ledger, Store

_REMEMBERED_ENDINGS = 10_000
_SHARE_OF_MEMORY = 0.75
_CALLS_SIDE_BY_SIDE = 16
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

    def __init__(self, workspace_id: str, caller: Caller, tool: Tool, ledger: Ledger) -> None:
        self.id = workspace_id
        self.owner = caller.name, caller.person
        self.opened_by = caller
        self.opened = self.last_used = time.time_ns()
        self.tool = tool
        """The tool that it was opened for, whose image, limits and grant it has."""
        self.tools_used = {tool.name}
        self.sandbox: WorkspaceSandbox | None = None
        self.connections = WorkspaceConnections(tool.egress.open(), self._record_connections)
        self.notes: list[str] = []
        """What the next call of a tool is told."""
        self.state_reset = False
        """Whether that call is also told that variables were lost."""
        self._ledger = ledger
        self.end_reason = ""
        self.calls: set[CallControl] = set()
        self.timers: dict[str, asyncio.TimerHandle] = {}

    def describe(self) -> runtime_pb2.Workspace:
        return runtime_pb2.Workspace(
            workspace_id=self.id,
            tool=self.tool.name,
            caller=self.owner[0],
            end_user=self.opened_by.end_user,
            open_unix_nano=self.opened,
            last_use_unix_nano=self.last_used,
            calls=len(self.calls),
        )

    def concurrency_limit(self, tool: Tool) -> tuple[str, int]:
        """The calls of a tool that keeps state take turns. File tools never wait for commands."""
        most = _CALLS_SIDE_BY_SIDE if workspace_tools.runs_side_by_side(tool) else 1
        return f"{self.id}/{tool.spec.tool}", most

    def require_welcome(self, tool: Tool, caller: Caller, access: AccessState) -> None:
        """Raises CallRejected unless this tool may run here."""
        if why := workspace_tools.refusal(self.tool, tool, caller):
            raise CallRejected(call_pb2.OUTCOME_INVALID_ARGUMENTS, why)
        if self.tool.name in access.disabled_tools and not tool.contract.options.read_only:
            why = f"An operator has disabled {self.tool.name}, which this workspace was opened for."
            raise CallRejected(call_pb2.OUTCOME_DENIED, why)

    async def run(
        self, tool: Tool, job: Job, broker: Broker, redact: Callable[[str], str]
    ) -> ExecutionResult:
        """Raises CallRejected if the workspace is gone."""
        if self.end_reason or not (self.sandbox and self.sandbox.alive):
            raise _gone(self.end_reason or _DIED)
        if tool.name in WORKSPACE_FILE_TOOLS:
            return await self.sandbox.run_file_tool(tool.spec, job)
        self.tools_used.add(tool.name)
        side_by_side = workspace_tools.runs_side_by_side(tool)
        if workspace_tools.works_on_files(tool):  # Its own grant says nothing about this place.
            result = await self.sandbox.run(tool.spec, job, side_by_side=side_by_side)
        else:
            async with self.connections.during_call(broker, redact):
                result = await self.sandbox.run(tool.spec, job, side_by_side=side_by_side)
        result.changes.notes[:0], self.notes = self.notes, []
        result.changes.state_reset |= self.state_reset
        self.state_reset = False
        return result

    async def _record_connections(self, connections: list[call_pb2.Connection]) -> None:
        details = {
            "workspace_id": self.id,
            "tool": self.tool.name,
            "connections": [
                MessageToDict(c, preserving_proto_field_name=True) for c in connections
            ],
        }
        await self._ledger.record_event("workspace.connections", self.owner[0], details)

    def loss_message(self) -> str:
        """What to tell a caller whose call has cost it the workspace. Empty if it has not."""
        alive = self.sandbox and self.sandbox.alive
        return _gone_message(self.end_reason or _DIED) if self.end_reason or not alive else ""


class Workspaces:
    """This replica's workspaces. Only a workspace's owner can use it or learn that it exists."""

    def __init__(self, live: LiveSnapshot, store: Store, pool: Pool, admission: Admission) -> None:
        self._live = live
        self._instance_id = store.instance_id
        self._ledger = store.ledger
        self._closing: set[asyncio.Task[None]] = set()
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
        workspace = Workspace(
            f"{self._instance_id}.{secrets.token_hex(16)}", caller, tool, self._ledger
        )
        self._open[workspace.id] = workspace
        self._admission.reserve(tool.spec.limits.memory_mib)
        try:
            workspace.sandbox = WorkspaceSandbox(
                await self._pool.take(tool.spec),
                workspace.connections.serve,
                cpu_seconds=self.config.cpu_seconds,
                confined=not workspace_tools.is_code_tool(tool),
                side_by_side=workspace_tools.runs_side_by_side(tool),
            )
        except BrokenTool as broken:
            raise RequestError(ErrorCode.FAILED_PRECONDITION, "BROKEN_TOOL", str(broken)) from None
        finally:
            if not workspace.sandbox:
                self._end(workspace, "it never opened")
        if workspace.end_reason:
            self._pool.retire(workspace.sandbox.taken)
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

    async def close_all(self) -> None:
        """For a runtime that is stopping. Returns once their connections are recorded."""
        for workspace in list(self._open.values()):
            self._end(workspace, "its runtime stopped")
        await asyncio.gather(*self._closing)

    def end_stale(self, old: Snapshot, new: Snapshot) -> None:
        """A workspace must not outlast the code, the grant or the token that it was opened with.

        If its caller or its tool may run no more, its processes are killed and its files stay.
        """
        revoked = revoked_between(old, new)
        for workspace in list(self._open.values()):
            tool = new.catalog.tools.get(workspace.tool.name)
            if not tool or tool.version != workspace.tool.version:
                self._end(workspace, "its tool or that tool's grant changed")
            elif not revoked.isdisjoint(workspace.opened_by.token_ids):
                self._end(workspace, "the token that opened it was revoked")
            else:
                if tool is not workspace.tool:
                    workspace.tool = tool
                    workspace.connections.replace_background(tool.egress.open())
                if workspace.sandbox and _has_lost_a_right(workspace, old, new):
                    workspace.sandbox.stop_processes()
                    workspace.notes = ["An operator's change stopped the workspace's processes."]

    @contextmanager
    def using(self, request: CallRequest, control: CallControl) -> Iterator[Workspace | None]:
        """The call's workspace, if it names one, kept from going idle meanwhile."""
        if not (workspace_id := request.intent.workspace_id):
            if request.intent.tool in WORKSPACE_FILE_TOOLS:
                message = f"{request.intent.tool} runs only in a workspace. Give a workspace_id."
                raise CallRejected(call_pb2.OUTCOME_INVALID_ARGUMENTS, message)
            yield None
            return
        caller = request.caller
        if not (workspace := self._owned(workspace_id, caller)):
            why = self._ended.get((workspace_id, caller.name, caller.person))
            raise _gone(why or "this caller has none with that id, or its runtime has stopped")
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
            remedy = "Close one: `toolcell workspace list` and ListWorkspaces show them."
            raise overloaded("TOO_MANY_WORKSPACES", f"{message} {remedy}")
        held = sum(each.tool.spec.limits.memory_mib for each in self._open.values())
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
            self._closing.add(
                task := asyncio.create_task(self._retire(workspace, workspace.sandbox))
            )
            task.add_done_callback(self._closing.discard)
        self._admission.reserve(-workspace.tool.spec.limits.memory_mib)

    async def _retire(self, workspace: Workspace, sandbox: WorkspaceSandbox) -> None:
        # Later, so that a call in it ends as CANCELLED rather than as a broken sandbox.
        await asyncio.sleep(0.1)
        sandbox.stop_processes()
        await sandbox.close_tunnels()
        self._pool.retire(sandbox.taken)
        await workspace.connections.flush()


def _has_lost_a_right(workspace: Workspace, old: Snapshot, new: Snapshot) -> bool:
    """Whether its owner may no longer call one of the tools that have run in it."""
    owner = workspace.opened_by
    who = record_pb2.Intent(
        caller=owner.name, acting_service=owner.service, end_user=owner.end_user
    )

    def allowed(policy: Policy) -> set[str]:
        caller = policy.caller_of(who)
        return set(filter(caller.may_call, workspace.tools_used)) - policy.access.disabled_tools

    return old.policy is not new.policy and bool(allowed(old.policy) - allowed(new.policy))
