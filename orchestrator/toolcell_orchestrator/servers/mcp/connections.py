"""Keeps each MCP connection's workspaces: one for each imported server, and one for code."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext

from toolcell import AsyncClient, ConfigError, RpcError, Tool, WorkspaceError
from toolcell.local_files import LocalFiles
from toolcell_orchestrator.core.messages import T
from toolcell_orchestrator.servers.auth import Caller
from toolcell_orchestrator.tools.workspaces import MAIN, choose_tool, put_files

_MAX_CONNECTIONS = 10_000
_RECENT_FILES = 100

Request = ServerRequestContext[Any, Any]
Connect = Callable[[Request], AbstractAsyncContextManager[AsyncClient]]
"""Gives a client with the rights of whoever made the request."""


class Connection:
    """One connection's workspaces, and the files that its latest calls returned."""

    def __init__(self, with_workspace: bool, files: LocalFiles | None) -> None:
        self._with_workspace, self._files = with_workspace, files
        self._code_tool: Tool | None = None
        self._ids: dict[str, str] = {}
        self._opening = asyncio.Lock()
        self.recent_files: deque[types.Resource] = deque(maxlen=_RECENT_FILES)

    @property
    def has_work_folder(self) -> bool:
        return MAIN in self._ids or self._files is not None

    async def code_tool(self, client: AsyncClient) -> Tool | None:
        """The tool that the workspace for code is opened for. None if there is to be none."""
        if self._with_workspace and not self._code_tool:
            self._code_tool = choose_tool({tool.name: tool for tool in await client.list_tools()})
        return self._code_tool

    async def key_of(self, client: AsyncClient, tool: Tool) -> str | None:
        """Which workspace a tool runs in. None if each of its calls gets a fresh sandbox."""
        code_tool = await self.code_tool(client)
        shares = code_tool and tool.name in code_tool.workspace_tools
        return MAIN if shares else tool.workspace_key or None

    async def id_for(self, client: AsyncClient, key: str, tool: Tool) -> str:
        if key not in self._ids:
            async with self._opening:
                if key not in self._ids:
                    self._ids[key] = await self._open(client, key, tool)
        return self._ids[key]

    async def _open(self, client: AsyncClient, key: str, tool: Tool) -> str:
        opened_for = (self._code_tool if key == MAIN else None) or tool
        workspace_id = await client.open_workspace(opened_for.name)
        try:
            if self._files and key == MAIN:
                await put_files(client, workspace_id, self._files)
        except BaseException:
            with suppress(RpcError):
                await client.close_workspace(workspace_id)
            raise
        return workspace_id

    async def use_files(
        self, client: AsyncClient, work: Callable[[AsyncClient, str], Awaitable[T]]
    ) -> T:
        """Runs a file operation, given the id of the workspace for code."""
        if not (tool := await self.code_tool(client)):
            raise ConfigError("This caller has no tool that can read files, such as run_python.")
        workspace_id = await self.id_for(client, MAIN, tool)
        try:
            return await work(client, workspace_id)
        except WorkspaceError as error:
            if error.call.workspace_ended:
                self.forget(workspace_id)
            raise

    def forget(self, workspace_id: str) -> None:
        self._ids = {key: each for key, each in self._ids.items() if each != workspace_id}

    async def close(self, client: AsyncClient) -> None:
        while self._ids:
            # If this fails, the runtime closes the workspace at its idle limit.
            with suppress(RpcError):
                await client.close_workspace(self._ids.popitem()[1])


class Connections:
    """The workspaces of all connections.

    Over stdio there is one connection. Over HTTP, a connection is a caller and end user together
    with a session. The stateless protocol has no session, so there each owner has one connection.
    With `workspace` or `files`, each gets a workspace for code, which starts with `files`.
    """

    def __init__(self, *, workspace: bool = False, files: LocalFiles | None = None) -> None:
        self._with_workspace = workspace or files is not None
        self.files = files
        self._connections: OrderedDict[tuple[str, str], Connection] = OrderedDict()

    def of(self, request: Request) -> Connection:
        key = _key(request.request and request.request.headers)
        connection = self._connections.setdefault(key, Connection(self._with_workspace, self.files))
        self._connections.move_to_end(key)
        if len(self._connections) > _MAX_CONNECTIONS:
            self._connections.popitem(last=False)
        return connection

    async def close(self, headers: Mapping[str, str] | None, client: AsyncClient) -> None:
        if connection := self._connections.pop(_key(headers), None):
            await connection.close(client)


def _key(headers: Mapping[str, str] | None) -> tuple[str, str]:
    if headers is None:
        return "", ""
    return Caller.from_headers(headers).fingerprint(), headers.get("mcp-session-id", "")[:256]
