"""Decides which workspace each of a run's calls goes to, and puts the user's files in one."""

import asyncio
import logging
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Literal

from toolcell import AsyncClient, ConfigError, RpcError, Tool, WorkspaceError
from toolcell.local_files import LocalFiles
from toolcell_orchestrator.context.compaction import format_files
from toolcell_orchestrator.context.conversation import Conversation, Workspace
from toolcell_orchestrator.core.errors import ConversationError
from toolcell_orchestrator.core.messages import UserMessage

log = logging.getLogger(__name__)

RAN_WITHOUT_WORKSPACE = (
    "No workspace could be opened, so this call ran in a fresh sandbox. Its files and variables "
    "will not be there for the next call."
)
MAIN = ""
"""The key of the workspace for code and files. An imported server's has its `workspace_key`."""


def choose_tool(tools: Mapping[str, Tool]) -> Tool | None:
    """The code tool in whose workspace most of `tools` can run. If equal, one with no network."""
    return max(
        (tool for tool in tools.values() if tool.workspace_tools),
        key=lambda tool: (len(tools.keys() & tool.workspace_tools), not tool.open_world),
        default=None,
    )


async def put_files(client: AsyncClient, workspace_id: str, given: LocalFiles) -> None:
    workspace = client.workspace(id=workspace_id)
    try:
        await workspace.put_many(given.files, links=given.links, folders=given.empty_folders)
    except WorkspaceError as error:
        if (call := error.call).outcome != "PENDING_APPROVAL":
            raise
        withdrawn = await client.cancel_call(call.call_id)
        why = (
            f"The {call.tool} call {call.call_id} needs approval, which files that are given at "
            f"the start cannot wait for, so it was withdrawn. {call.error}"
        )
        raise WorkspaceError(replace(withdrawn, error=why)) from None


class Workspaces:
    """A conversation's workspaces during one run. Each is opened when it is first needed."""

    def __init__(self, client: AsyncClient, conversation: Conversation) -> None:
        self._client, self._conversation = client, conversation
        self._opening = asyncio.Lock()
        self._main_tool = ""
        self._main_tools: list[str] = []
        self._refused = False
        """Whether the runtime refused the main workspace. This run then goes on without it."""

    def plan(
        self, tools: Mapping[str, Tool], named: str | Literal[False] | None, *, has_files: bool
    ) -> None:
        """Chooses the main workspace's tools. `named` is the agent's `workspace` setting."""
        if named is False:
            if has_files:
                raise ConfigError("Files need a workspace. Remove the agent's `workspace = false`.")
            return
        conversation = self._conversation
        wanted = has_files or conversation.multi_turn or bool(conversation.workspace_id)
        # The editing tools are of no use without a workspace.
        wanted = wanted or any(tool.category == "workspace" for tool in tools.values())
        tool = tools.get(conversation.workspace_tool) or tools.get(named or "")
        if tool := tool or (choose_tool(tools) if wanted else None):
            self._main_tool = tool.name
            self._main_tools = [n for n in tool.workspace_tools or [tool.name] if n in tools]
        elif has_files:
            raise ConfigError(
                "The agent has no tool that can read files. It needs run_python or run_shell, and "
                "workspaces.max_per_caller above 0."
            )

    @property
    def file_names(self) -> list[str]:
        return self._conversation.file_names

    def key_of(self, tool: Tool) -> str | None:
        """Which workspace a tool runs in. None if each of its calls gets a fresh sandbox."""
        return MAIN if tool.name in self._main_tools else tool.workspace_key or None

    def is_open(self, tool: Tool) -> bool:
        return self.key_of(tool) in self._conversation.workspace_ids

    async def id_for(self, tool: Tool) -> str:
        """The workspace that the tool runs in, or "" if it runs in none."""
        key = self.key_of(tool)
        if key is None:
            return ""
        if key != MAIN:
            return await self._open(key, tool.name)
        if self.file_names or tool.category == "workspace":  # A fresh sandbox would be of no use.
            return await self._open(MAIN, self._main_tool)
        if not self._refused:
            try:
                await self._open(MAIN, self._main_tool)
            except RpcError as error:
                log.warning("No workspace could be opened, so calls get fresh sandboxes: %s", error)
                self._refused = True
        return self._conversation.workspace_id

    def forget(self, workspace_id: str) -> None:
        """Notes that a workspace has ended, so that the next call gets a new one."""
        for key, known in list(self._conversation.workspace_ids.items()):
            if known == workspace_id:
                self._conversation.add(Workspace("", key))

    async def give(self, given: LocalFiles, offered: Container[str]) -> UserMessage:
        """Puts the files in the main workspace. Returns the note that tells the model."""
        text = format_files(given.names, [name for name in self._main_tools if name in offered])
        try:
            if not await self._put(given, may_have_ended=bool(self._conversation.workspace_id)):
                await self._put(given, may_have_ended=False)
                text += " The earlier workspace had ended, so its variables and files are gone."
        except (OSError, WorkspaceError) as error:
            raise ConversationError(f"The files could not be given to the agent. {error}") from None
        return UserMessage(text, note=True, files=given.names)

    async def _put(self, given: LocalFiles, *, may_have_ended: bool) -> bool:
        workspace_id = await self._open(MAIN, self._main_tool)
        try:
            await put_files(self._client, workspace_id, given)
        except WorkspaceError as error:
            if not (error.call.workspace_ended and may_have_ended):
                raise
            self.forget(workspace_id)
            return False
        return True

    async def _open(self, key: str, tool: str) -> str:
        async with self._opening:
            if key not in self._conversation.workspace_ids:
                opened = await self._client.open_workspace(tool)
                self._conversation.add(Workspace(opened, key, tool))
        return self._conversation.workspace_ids[key]
