"""Builds the MCP server that both transports serve."""

import asyncio
from collections.abc import Coroutine
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import Server

from toolcell.telemetry import on_behalf_of
from toolcell_orchestrator.core.messages import T
from toolcell_orchestrator.servers.auth import Caller, continue_trace
from toolcell_orchestrator.servers.mcp.approvals import CLEANUP_SECONDS
from toolcell_orchestrator.servers.mcp.connections import Connect, Connections, Request
from toolcell_orchestrator.servers.mcp.files import FileHandlers
from toolcell_orchestrator.servers.mcp.tools import ToolHandlers


def make_server(
    connect: Connect,
    approval_seconds: float,
    connections: Connections | None = None,
    code_mode: bool = False,
    connect_to_list: Connect | None = None,
) -> Server[Any]:
    connections = connections or Connections()
    files = FileHandlers(connect, connections)
    tools = ToolHandlers(connect, connections, files, approval_seconds, code_mode)
    lists = tools
    if connect_to_list:  # With a cache of its own, since its tools' versions may be provisional.
        lists = ToolHandlers(connect_to_list, connections, files, approval_seconds, code_mode)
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
            with anyio.move_on_after(CLEANUP_SECONDS, shield=True):
                await asyncio.wait([task])
