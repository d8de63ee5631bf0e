"""One workspace while it has a sandbox, and what a call to one that is gone is told."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from google.protobuf.json_format import MessageToDict

from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.request import identify, new_call_id
from toolcell_runtime.calls.workspaces import sharing
from toolcell_runtime.calls.workspaces.connections import WorkspaceConnections
from toolcell_runtime.catalog import Tool
from toolcell_runtime.core.caller import SCRIPT_TOOL, WORKSPACE_FILE_TOOLS, Caller
from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.policy.access import AccessState
from toolcell_runtime.sandbox import ExecutionResult, Job, WorkspaceSandbox
from toolcell_runtime.store import Store

_CALLS_SIDE_BY_SIDE = 16
BACKGROUND = "(background)"
"""In the ledger, the tool of a record of what a workspace did outside its calls."""
DIED = "its sandbox ended"
TOOL_CHANGED = "its tool or that tool's grant changed"
REVOKED = "the token that opened it was revoked"
SUSPENDED = "the token that opened it is suspended, until `toolcell tokens reinstate` is run"


def _gone_message(why: str) -> str:
    return f"The workspace is gone, with its variables and files: {why}. Open a new one."


def gone(why: str) -> CallRejected:
    return CallRejected(
        call_pb2.OUTCOME_TOOL_ERROR, _gone_message(why), limit="workspace", workspace_ended=True
    )


class Workspace:
    """One open workspace: its owner, its sandbox and the calls that are using it."""

    def __init__(self, workspace_id: str, caller: Caller, tool: Tool, store: Store) -> None:
        self.id = workspace_id
        self.owner = caller.name, caller.person
        self.opened_by = caller
        self.pseudonym = ""
        """The pseudonym of its end user. It is set when the workspace starts."""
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
        self._store = store
        self.end_reason = ""
        self.release_quota: Callable[[], None] = lambda: None
        self.calls: set[CallControl] = set()
        self.timers: dict[str, asyncio.TimerHandle] = {}
        self.users = 1
        """How many calls and snapshots are using it. Whoever starts it counts as the first."""
        self.saving: asyncio.Task[None] | None = None
        """Set while its files are being saved, during which nothing new may use it."""
        self.must_stop = False
        """Whether its sandbox must go even if its files cannot be saved."""
        self.save_failed = False
        self.deleted = False
        """Whether it has ended for good, saved files and all."""
        self.lease_losses: int | None = None
        """How often this replica had lost its lease when it became the holder of the workspace's
        saved files. None if no files are saved."""

    @property
    def superseded(self) -> bool:
        """Whether this replica has lost its lease, so that another may be running the workspace."""
        return self.lease_losses not in (None, self._store.saved_files.lease_losses)

    @property
    def has_stopped(self) -> bool:
        return bool(self.end_reason) or not (self.sandbox and self.sandbox.alive)

    @property
    def can_come_back(self) -> bool:
        """Whether the store has files of it, from which its next call can start it again."""
        return self.lease_losses is not None and not self.deleted

    def belongs_to(self, caller: Caller) -> bool:
        return self.owner == (caller.name, caller.person)

    def use_tool(self, tool: Tool, earlier_secrets: Iterable[str]) -> None:
        """Takes the tool's current secrets, and goes on masking those that its files may hold."""
        egress = tool.egress.also_masking(earlier_secrets)
        self.tool = replace(tool, egress=egress)
        self.connections.replace_background(egress.open())

    def tell_next_call(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys((*self.notes, *notes)))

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
        most = _CALLS_SIDE_BY_SIDE if sharing.runs_side_by_side(tool) else 1
        return f"{self.id}/{tool.spec.tool}", most

    def require_may_run(self, tool: Tool, caller: Caller, access: AccessState) -> None:
        """Raises CallRejected unless this tool may run here."""
        if why := sharing.refusal(self.tool, tool, caller):
            raise CallRejected(call_pb2.OUTCOME_INVALID_ARGUMENTS, why)
        if self.tool.name in access.disabled_tools and not tool.contract.options.read_only:
            why = f"An operator has disabled {self.tool.name}, which this workspace was opened for."
            raise CallRejected(call_pb2.OUTCOME_DENIED, why)

    async def run(
        self, tool: Tool, job: Job, broker: Broker, redact: Callable[[str], str]
    ) -> ExecutionResult:
        """Raises CallRejected if the workspace is gone, and RequestError if it can come back."""
        if self.superseded or (self.has_stopped and self.can_come_back):
            raise unavailable("WORKSPACE_STOPPED", "The workspace has just stopped. Try again.")
        if self.has_stopped or not self.sandbox:
            raise gone(self.end_reason or DIED)
        if tool.name in WORKSPACE_FILE_TOOLS:
            return await self.sandbox.run_file_tool(tool.spec, job)
        self.tools_used.add(tool.name)
        side_by_side = sharing.runs_side_by_side(tool)
        if sharing.works_on_files(tool):  # Its own grant says nothing about this place.
            result = await self.sandbox.run(tool.spec, job, side_by_side=side_by_side)
        else:
            script = job.on_connection if tool.name == SCRIPT_TOOL else None
            async with self.connections.during_call(broker, redact, script):
                result = await self.sandbox.run(tool.spec, job, side_by_side=side_by_side)
        result.changes.notes[:0], self.notes = self.notes, []
        result.changes.reset_before, self.state_reset = self.state_reset, False
        return result

    async def _record_connections(
        self, connections: list[call_pb2.Connection], http: record_pb2.HttpRequests
    ) -> None:
        """Records them in the form of a call, which can be searched for, erased and archived."""
        now = time.time_ns()
        intent = self.opened_by.as_intent(
            call_id=new_call_id(now),
            tool=BACKGROUND,
            tool_version=self.tool.version,
            time_unix_nano=now,
            workspace_id=self.id,
        )
        call = identify(call_pb2.Call(outcome=call_pb2.OUTCOME_OK, connections=connections), intent)
        ledger = self._store.ledger
        await ledger.settle_unless_erased(self.pseudonym, intent, call, http)
        details = {
            "call_id": intent.call_id,
            "workspace_id": self.id,
            "tool": self.tool.name,
            "connections": [
                MessageToDict(c, preserving_proto_field_name=True) for c in connections
            ],
        }
        if connections:
            with suppress(RequestError):  # They are recorded, so they must not be tried again.
                await ledger.record_event("workspace.connections", self.owner[0], details)

    def loss_message(self) -> str:
        """What to tell a caller whose call has cost it the workspace. Empty if it has not."""
        if not self.has_stopped:
            return ""
        why = self.end_reason or DIED
        if self.can_come_back:
            return (
                f"The workspace stopped: {why}. Its next call gets the files that were saved last."
            )
        return _gone_message(why)
