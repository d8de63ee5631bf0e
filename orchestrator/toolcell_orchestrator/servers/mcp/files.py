"""Handles the MCP requests that are about files: resources/list, resources/read and `put_file`."""

from functools import partial
from typing import Any

import grpc
import mcp_types as types
from mcp.shared.exceptions import MCPError

from toolcell import AsyncClient, ConfigError, RpcError, WorkspaceError
from toolcell_orchestrator.core.messages import to_json
from toolcell_orchestrator.servers.mcp import put_file, resources
from toolcell_orchestrator.servers.mcp.connections import Connect, Connections, Request
from toolcell_orchestrator.servers.mcp.conversion import error_result
from toolcell_orchestrator.tools.workspaces import put_files

_PAGE_SIZE = 1000


class FileHandlers:
    """Reads and stores files with the rights of whoever made the request."""

    def __init__(self, connect: Connect, connections: Connections) -> None:
        self._connect = connect
        self._connections = connections

    async def list(
        self, request: Request, params: types.PaginatedRequestParams | None
    ) -> types.ListResourcesResult:
        """The workspace's files if there is one, or else those of the connection's latest calls."""
        connection = self._connections.of(request)
        found = list({each.uri: each for each in connection.recent_files}.values())
        if connection.has_work_folder:
            try:
                async with self._connect(request) as client:
                    found = await connection.use_files(client, resources.of_workspace)
            except (ConfigError, OSError, RpcError, WorkspaceError) as error:
                raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        after = (params and params.cursor) or ""
        rest = sorted((each for each in found if each.uri > after), key=lambda each: each.uri)
        cursor = rest[_PAGE_SIZE - 1].uri if len(rest) > _PAGE_SIZE else None
        return types.ListResourcesResult(
            resources=rest[:_PAGE_SIZE], next_cursor=cursor, cache_scope="private"
        )

    async def read(
        self, request: Request, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        connection, uri = self._connections.of(request), params.uri
        try:
            async with self._connect(request) as client:
                if uri.startswith(resources.WORKSPACE) and connection.has_work_folder:
                    read = partial(resources.read_from_workspace, uri=uri)
                    return await connection.use_files(client, read)
                return await resources.read_from_call(client, uri)
        except (FileNotFoundError, NotADirectoryError):
            raise resources.not_found(uri) from None
        except (ConfigError, OSError, RpcError, WorkspaceError) as error:
            if isinstance(error, RpcError) and error.code is grpc.StatusCode.NOT_FOUND:
                raise resources.not_found(uri) from None
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    async def put(
        self, request: Request, client: AsyncClient, arguments: dict[str, Any] | None
    ) -> types.CallToolResult:
        try:
            given = put_file.parse(arguments)
        except ValueError as error:
            return error_result("INVALID_ARGUMENTS", str(error)[:2000])
        await self._connections.of(request).use_files(client, partial(put_files, given=given))
        text = to_json({"stored": f"/tmp/work/{given.names[0]}"})
        return types.CallToolResult(content=[types.TextContent(text=text)])
