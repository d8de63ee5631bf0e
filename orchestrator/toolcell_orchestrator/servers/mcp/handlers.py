"""Handles MCP's tools/list and tools/call, for both transports."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any, TypeVar

import anyio
import grpc
import mcp_types as types
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from toolcell import (
    AsyncClient,
    Call,
    ConfigError,
    Dialect,
    Outcome,
    RpcError,
    Tool,
    WorkspaceError,
)
from toolcell.requests import Arguments
from toolcell.telemetry import on_behalf_of
from toolcell.v1.runtime_pb2 import ListToolsRequest
from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub
from toolcell_orchestrator.context.compaction import format_files
from toolcell_orchestrator.core.messages import to_json
from toolcell_orchestrator.servers.auth import Caller, continue_trace
from toolcell_orchestrator.servers.mcp import put_file, resources
from toolcell_orchestrator.servers.mcp.code_mode import OWN_TOOLS, McpCodeMode
from toolcell_orchestrator.servers.mcp.conversion import error_result, to_mcp_result, to_mcp_tool
from toolcell_orchestrator.servers.mcp.files import Connect, FileHandlers, Request
from toolcell_orchestrator.servers.mcp.outgoing_call import OutgoingCall
from toolcell_orchestrator.servers.mcp.workspaces import Connections
from toolcell_orchestrator.tools import search

REQUEST_ID = "toolcell/request_id"
# Many hosts read only the first page, so it is as long as the runtime allows.
PAGE_SIZE = 1000
FRESH_SECONDS = 30
_PROGRESS_SECONDS = 5
_CLEANUP_SECONDS = 5
# Earlier revisions of the protocol have no resource links.
_FIRST_WITH_LINKS = "2025-06-18"
_UNFINISHED = (Outcome.PENDING_APPROVAL, Outcome.RUNNING)
_RUNTIME_AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNKNOWN)

T = TypeVar("T")


def make_server(
    connect: Connect,
    approval_seconds: float,
    connections: Connections | None = None,
    code_mode: bool = False,
    connect_to_list: Connect | None = None,
) -> Server[Any]:
    connections = connections or Connections()
    files = FileHandlers(connect, connections)
    tools = _ToolHandlers(connect, connections, files, approval_seconds, code_mode)
    lists = tools
    if connect_to_list:  # With a cache of its own, since its tools' versions may be provisional.
        lists = _ToolHandlers(connect_to_list, connections, files, approval_seconds, code_mode)
    server: Server[Any] = Server(
        "toolcell",
        version=version("toolcell"),
        on_list_tools=lambda request, params: _in_own_task(lists.list(request, params)),
        on_call_tool=lambda request, params: _in_own_task(tools.call(request, params)),
        on_list_resources=lambda request, params: _in_own_task(files.list(request, params)),
        on_read_resource=lambda request, params: _in_own_task(files.read(request, params)),
        on_list_resource_templates=_list_templates,
        # No schema has header parameters. Unless told, the SDK lists every tool for each call.
        get_tool_input_schema=lambda _: None,
    )
    # The SDK's own middleware makes the execute_tool span, so none is made here.
    [in_span] = server.middleware

    async def traced(ctx: Request, call_next: CallNext) -> HandlerResult:
        if ctx.method != "tools/call":
            return await call_next(ctx)
        headers = ctx.request.headers if ctx.request else {}
        caller = Caller.from_headers(headers, allow_local=not ctx.request)
        with on_behalf_of(caller.token, caller.end_user), continue_trace(headers):
            return await in_span(ctx, call_next)

    server.middleware = [traced]
    return server


async def _list_templates(*_: object) -> types.ListResourceTemplatesResult:
    """There are none, but hosts ask for them whenever a server has resources."""
    return types.ListResourceTemplatesResult(resource_templates=[])


async def _in_own_task(work: Coroutine[Any, Any, T]) -> T:
    """Runs a handler in its own task, so that cancelling it does not end the whole session.

    gRPC answers a cancellation with a new CancelledError, which anyio does not recognise.
    """
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        if task.cancel():
            with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                await asyncio.wait([task])


class _ToolHandlers:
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
        """Made for each request, so that a caller finds only the tools that it has now."""
        tools = [self._cache(tool) for tool in await client.list_tools(Dialect.MCP)]
        return McpCodeMode(tools, await self._connections.of(request).code_tool(client))

    async def call(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        name = params.name
        arguments: Arguments = params.arguments
        if self._code_mode and name in OWN_TOOLS:
            try:
                async with self._connect(request) as client:
                    mode = await self._code_mode_of(request, client)
                if name == search.NAME:
                    return mode.search(to_json(params.arguments or {}))
                name, arguments = mode.direct_call(to_json(params.arguments or {}))
            except RpcError as error:
                return error_result(error.code.name, str(error))
            except ConfigError as error:
                raise MCPError(types.INVALID_REQUEST, str(error)) from None
            except ValueError as error:
                return error_result("INVALID_ARGUMENTS", str(error))
        meta: dict[str, Any] = dict(request.meta or {})
        request_id = meta.get(REQUEST_ID)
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
                    try:
                        call = await self._wait_for_approval(request, client, call, request_id)
                    except RpcError as error:
                        # The error's own code could read as "nothing ran, so ask again".
                        message = (
                            f"The outcome of call {call.call_id} could not be fetched, so it may "
                            f"have run, or may still run. Check before you repeat it. ({error})"
                        )
                        call = dataclasses.replace(call, outcome=Outcome.UNKNOWN, error=message)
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
        if request.protocol_version >= _FIRST_WITH_LINKS:
            answer.content += resources.links_to(made)
        return answer

    async def _wait_for_approval(
        self, request: Request, client: AsyncClient, call: Call, request_id: str | None
    ) -> Call:
        """Waits until the call ends. If the wait is given up, a call with no request id is
        withdrawn, because the model would ask again and both calls could be approved.
        """
        allowed, limit = self._approval_seconds, f"within {self._approval_seconds:g} s"
        if request.request:  # Once the token has expired, the call can no longer be withdrawn.
            lasts = Caller.from_headers(request.request.headers).expires - time.time()
            if lasts - _CLEANUP_SECONDS < allowed:
                allowed, limit = lasts - _CLEANUP_SECONDS, "before the caller's token expired"
        deadline = time.monotonic() + allowed
        try:
            for step in itertools.count():
                waiting = call.outcome is Outcome.PENDING_APPROVAL
                left = deadline - time.monotonic()
                if call.outcome not in _UNFINISHED or (waiting and left <= 0):
                    break
                state = "waits for approval" if waiting else "was approved, and is running"
                # A script is not approved itself. The calls that it waits for are.
                ids = ", ".join(call.waiting_for if waiting else ()) or call.call_id
                await request.session.report_progress(step, None, f"Call {ids} {state}.")
                seconds = min(left, _PROGRESS_SECONDS) if waiting else _PROGRESS_SECONDS
                try:
                    call = await client.wait_call(call.call_id, timeout=seconds)
                except RpcError as error:
                    # A waiting call outlasts a restart of the runtime.
                    if error.code not in _RUNTIME_AWAY or left <= 0:
                        raise
                    await asyncio.sleep(min(left, 1))
        except BaseException:
            if not request_id:
                with suppress(RpcError):
                    await client.cancel_call(call.call_id)
            raise
        if call.outcome not in _UNFINISHED or request_id:
            return call
        call = await client.cancel_call(call.call_id)
        if call.outcome is not Outcome.CANCELLED:
            return call
        reason = f"No approval came {limit}, so the call was withdrawn."
        return dataclasses.replace(call, error=reason)

    async def _tool(self, client: AsyncClient, name: str) -> Tool | None:
        expiry, tool = self._tools.get(name, (0.0, None))
        if expiry > time.monotonic():
            return tool
        listed = {each.name: self._cache(each) for each in await client.list_tools(Dialect.MCP)}
        return listed.get(name)

    def _cache(self, tool: Tool) -> Tool:
        self._tools[tool.name] = time.monotonic() + FRESH_SECONDS, tool
        return tool
