"""Handles MCP's tools/list and tools/call, for both transports."""

import hashlib
import time
from collections.abc import Hashable, Sequence

import grpc
import mcp_types as types
import pydantic_core
from mcp.shared.exceptions import MCPError

from toolcell import AsyncClient, ConfigError, Dialect, Outcome, RpcError, Tool, WorkspaceError
from toolcell.paging import async_pages
from toolcell.v1.runtime_pb2 import ListToolsRequest
from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub
from toolcell_orchestrator.context.compaction import format_files
from toolcell_orchestrator.servers.mcp import put_file, resources
from toolcell_orchestrator.servers.mcp.approvals import wait_for_approval
from toolcell_orchestrator.servers.mcp.code_mode import OWN_TOOLS, McpCodeMode
from toolcell_orchestrator.servers.mcp.connections import Connect, Connections, Request
from toolcell_orchestrator.servers.mcp.conversion import (
    error_result,
    has_block,
    to_mcp_result,
    to_mcp_tool,
)
from toolcell_orchestrator.servers.mcp.files import FileHandlers
from toolcell_orchestrator.servers.mcp.outgoing_call import OutgoingCall
from toolcell_orchestrator.tools import search

REQUEST_ID = "toolcell/request_id"
# Many hosts read only the first page, so it is as long as the runtime allows.
PAGE_SIZE = 1000
FRESH_SECONDS = 30
_KEPT_CODE_MODES = 4


class ToolHandlers:
    """Forwards each request to the runtime, with the rights of whoever made it."""

    def __init__(
        self,
        connect: Connect,
        connections: Connections,
        files: FileHandlers,
        approval_seconds: float,
        code_mode: bool,
    ) -> None:
        self._code_mode = code_mode
        self._files = files
        self._connect = connect
        self._connections = connections
        self._approval_seconds = approval_seconds
        # A cache of all callers' tools. It is used only to format results, so it grants nothing.
        self._tools: dict[str, tuple[float, Tool]] = {}
        self._code_modes: dict[Hashable, McpCodeMode] = {}

    async def list(
        self, request: Request, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        cursor = (params and params.cursor) or ""
        try:
            async with self._connect(request) as client:
                tools, next_cursor = await self._page(request, client, cursor)
                code_tool = await self._connections.of(request).code_tool(client)
                offers_put = code_tool and not (
                    cursor or await self._tool(client, put_file.TOOL.name)
                )
        except RpcError as error:
            bad_cursor = error.code is grpc.StatusCode.INVALID_ARGUMENT
            code = types.INVALID_PARAMS if bad_cursor else types.INTERNAL_ERROR
            raise MCPError(code, str(error)) from None
        except ConfigError as error:
            raise MCPError(types.INVALID_REQUEST, str(error)) from None
        # Every host shows its model the tools' descriptions, and few show it resources.
        given = self._connections.files
        about_files = format_files(given.names) if given else "Files last between calls."
        for tool in tools:
            if code_tool and tool.name in code_tool.workspace_tools:
                tool.description = f"{tool.description} {about_files}"
        return types.ListToolsResult(
            tools=[*tools, put_file.TOOL] if offers_put else tools,
            next_cursor=next_cursor or None,
            ttl_ms=FRESH_SECONDS * 1000,
            cache_scope="private",
        )

    async def _page(
        self, request: Request, client: AsyncClient, cursor: str
    ) -> tuple[Sequence[types.Tool], str]:
        """One page of the listing, and the cursor of the next."""
        if self._code_mode:
            return (await self._code_mode_of(request, client)).listing(), ""
        asked = ListToolsRequest(
            dialect=Dialect.MCP.to_proto(), page_size=PAGE_SIZE, page_token=cursor
        )
        page = await client.service(ToolRuntimeStub).ListTools(asked)
        tools = [to_mcp_tool(self._cache(Tool.from_proto(tool))) for tool in page.tools]
        return tools, page.next_page_token

    async def _code_mode_of(self, request: Request, client: AsyncClient) -> McpCodeMode:
        """Lists the caller's tools each time, and reuses only what was made from an equal list."""
        asked = ListToolsRequest(dialect=Dialect.MCP.to_proto(), page_size=PAGE_SIZE)
        pages = async_pages(client.service(ToolRuntimeStub).ListTools, asked)
        listed = [page async for page in pages]
        code_tool = await self._connections.of(request).code_tool(client)
        digests = [hashlib.sha256(page.SerializeToString()).digest() for page in listed]
        key = tuple(digests), tuple(code_tool.workspace_tools if code_tool else ())
        mode = self._code_modes.pop(key, None) or McpCodeMode(
            [Tool.from_proto(tool) for page in listed for tool in page.tools], code_tool
        )
        self._code_modes[key] = mode
        if len(self._code_modes) > _KEPT_CODE_MODES:
            del self._code_modes[next(iter(self._code_modes))]
        for tool in mode.tools.values():
            self._cache(tool)
        return mode

    async def call(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        # Several times faster than `json`. Unlike msgspec, it does not turn NaN into null.
        name, arguments = params.name, pydantic_core.to_json(params.arguments or {}).decode()
        if self._code_mode and name in OWN_TOOLS:
            try:
                async with self._connect(request) as client:
                    mode = await self._code_mode_of(request, client)
                if name == search.NAME:
                    return mode.search(arguments)
                name, arguments = mode.direct_call(arguments)
            except RpcError as error:
                return error_result(error.code.name, str(error))
            except ConfigError as error:
                raise MCPError(types.INVALID_REQUEST, str(error)) from None
            except ValueError as error:
                return error_result("INVALID_ARGUMENTS", str(error))
        request_id = dict(request.meta or {}).get(REQUEST_ID)
        if not isinstance(request_id, str | None):
            raise MCPError(types.INVALID_PARAMS, f"{REQUEST_ID} must be a string.")
        connection = self._connections.of(request)
        notes: Sequence[str] = ()
        try:
            async with self._connect(request) as client:
                # First, so that a failure here cannot lose the answer of a call that ran.
                tool = await self._tool(client, name)
                if tool:
                    sender = OutgoingCall(request, client, tool, arguments, request_id)
                    call, notes = await sender.run(connection)
                elif name == put_file.TOOL.name and await connection.code_tool(client):
                    return await self._files.put(request, client, params.arguments)
                else:
                    call = await client.call(
                        name, arguments, dialect=Dialect.MCP, request_id=request_id
                    )
                if call.outcome is Outcome.PENDING_APPROVAL:
                    # A client that gave a request id can come back for the answer.
                    call = await wait_for_approval(
                        request, client, call, self._approval_seconds, withdraw=not request_id
                    )
        except RpcError as error:
            return error_result(error.code.name, str(error))
        except (ConfigError, OSError, WorkspaceError) as error:
            return error_result("TOOL_ERROR", f"The files could not be stored. {error}")
        if call.outcome is Outcome.UNKNOWN_TOOL:
            raise MCPError(types.INVALID_PARAMS, call.error or "There is no such tool.")
        answer = to_mcp_result(call, tool, request.protocol_version)
        answer.content += (types.TextContent(text=note) for note in notes)
        made = resources.of_call(call)
        connection.recent_files += made
        if has_block(request.protocol_version, "resource_link"):
            answer.content += resources.links_to(made)
        return answer

    async def _tool(self, client: AsyncClient, name: str) -> Tool | None:
        expiry, tool = self._tools.get(name, (0.0, None))
        if expiry > time.monotonic():
            return tool
        listed = {each.name: self._cache(each) for each in await client.list_tools(Dialect.MCP)}
        return listed.get(name)

    def _cache(self, tool: Tool) -> Tool:
        self._tools[tool.name] = time.monotonic() + FRESH_SECONDS, tool
        return tool
