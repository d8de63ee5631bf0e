"""Serves MCP over streamable HTTP. Each request has the rights of the token that it carries."""

from collections.abc import Callable, Sequence

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from toolcell import AsyncClient
from toolcell_orchestrator.servers.address import ListenAddress
from toolcell_orchestrator.servers.auth import Caller, runtime_connection
from toolcell_orchestrator.servers.mcp.connections import Connections, Request
from toolcell_orchestrator.servers.mcp.resource_server import PATH, ResourceServer
from toolcell_orchestrator.servers.mcp.server import make_server

# Room for 8 MiB of arguments from a client that escapes all but ASCII, which can triple them.
MAX_REQUEST_BYTES = 32 * 1024 * 1024
_DRAIN_SECONDS = 25


async def serve(
    runtime: str,
    listen: ListenAddress,
    approval_seconds: float,
    announce: Callable[[str], None],
    connections: Connections,
    code_mode: bool,
    url: str | None,
    scopes: Sequence[str],
) -> None:
    """`url` is where clients reach the server, if not at `listen`."""

    def connect(request: Request) -> AsyncClient:
        assert request.request
        return Caller.from_headers(request.request.headers).client(runtime)

    sessions = StreamableHTTPSessionManager(
        make_server(connect, approval_seconds, connections, code_mode),
        max_request_body_size=MAX_REQUEST_BYTES,
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if scope["method"] == "DELETE" and "mcp-session-id" in headers:
            async with Caller.from_headers(headers).client(runtime) as client:
                await connections.close(headers, client)
        await sessions.asgi_app(scope, receive, send)

    with listen.bind() as listener:
        async with runtime_connection(runtime) as own, sessions.run():
            url = url or listen.origin(listener) + PATH
            announce(f"Serving MCP at {listen.origin(listener)}{PATH}")
            await listen.serve_http(ResourceServer(app, own, url, scopes), listener, _DRAIN_SECONDS)
