"""Serves MCP over stdio, to a host that starts this process. Calls have this process's rights."""

import signal
from contextlib import nullcontext

from mcp.server.stdio import stdio_server

from toolcell import AsyncClient
from toolcell_orchestrator.servers.mcp.handlers import make_server
from toolcell_orchestrator.servers.mcp.workspaces import Connections


async def serve(
    runtime: str, approval_seconds: float, connections: Connections, code_mode: bool
) -> None:
    # The SDK reads stdin on a thread that cannot be cancelled, so Ctrl-C would wait for a line.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    async with AsyncClient(runtime) as client, stdio_server() as (incoming, outgoing):
        server = make_server(
            lambda _: nullcontext(client), approval_seconds, connections, code_mode
        )
        await server.run(incoming, outgoing, server.create_initialization_options())
        await connections.close(None, client)
