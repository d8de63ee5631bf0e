"""Keeps a workspace for each imported server that an MCP connection uses."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress

from toolcell import AsyncClient, RpcError, Tool
from toolcell_orchestrator.servers.auth import Caller

_MAX_CONNECTIONS = 10_000


class ConnectionWorkspaces:
    """One connection's workspaces, by their tools' `workspace_key`."""

    def __init__(self) -> None:
        self._ids: dict[str, str] = {}
        self._opening = asyncio.Lock()

    async def id_for(self, client: AsyncClient, tool: Tool) -> str:
        if tool.workspace_key not in self._ids:
            async with self._opening:
                if tool.workspace_key not in self._ids:
                    self._ids[tool.workspace_key] = await client.open_workspace(tool.name)
        return self._ids[tool.workspace_key]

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
    """

    def __init__(self) -> None:
        self._connections: OrderedDict[tuple[str, str], ConnectionWorkspaces] = OrderedDict()

    def of(self, headers: Mapping[str, str] | None) -> ConnectionWorkspaces:
        """`headers` are an HTTP request's, or None for stdio."""
        key = _key(headers)
        workspaces = self._connections.setdefault(key, ConnectionWorkspaces())
        self._connections.move_to_end(key)
        if len(self._connections) > _MAX_CONNECTIONS:
            self._connections.popitem(last=False)
        return workspaces

    async def close(self, headers: Mapping[str, str] | None, client: AsyncClient) -> None:
        if workspaces := self._connections.pop(_key(headers), None):
            await workspaces.close(client)


def _key(headers: Mapping[str, str] | None) -> tuple[str, str]:
    if headers is None:
        return "", ""
    return Caller.from_headers(headers).fingerprint(), headers.get("mcp-session-id", "")[:256]
