"""Serves MCP over stdio, to a host that starts this process. Calls have this process's rights."""

import signal
from contextlib import nullcontext
from functools import partial

from mcp.server.stdio import stdio_server

from toolcell import AsyncClient
from toolcell_orchestrator.servers.mcp.connections import Connect, Connections
from toolcell_orchestrator.servers.mcp.server import make_server
from toolcell_orchestrator.servers.mcp.starting import StartingRuntime


async def serve(
    runtime: str,
    approval_seconds: float,
    connections: Connections,
    code_mode: bool,
    starting: StartingRuntime | None = None,
) -> None:
    # The SDK reads stdin on a thread that cannot be cancelled, so Ctrl-C would wait for a line.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    async with AsyncClient(runtime) as client, stdio_server() as (incoming, outgoing):
        connect: Connect = (
            partial(starting.for_calls, client) if starting else lambda _: nullcontext(client)
        )
        connect_to_list = partial(starting.for_lists, client) if starting else None
        server = make_server(connect, approval_seconds, connections, code_mode, connect_to_list)
        await server.run(incoming, outgoing, server.create_initialization_options())
        await connections.close(None, client)
