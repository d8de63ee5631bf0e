"""Serves MCP over streamable HTTP. Each request has the rights of the token that it carries."""

import socket
from collections.abc import Callable

import grpc
import uvicorn
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from toolcell import AsyncClient, RpcError
from toolcell_orchestrator.servers.address import ListenAddress
from toolcell_orchestrator.servers.auth import Caller, check_access, runtime_connection
from toolcell_orchestrator.servers.mcp.files import Request
from toolcell_orchestrator.servers.mcp.handlers import make_server
from toolcell_orchestrator.servers.mcp.workspaces import Connections

PATH = "/mcp"
# Room for 8 MiB of arguments from a client that escapes all but ASCII, which can triple them.
MAX_REQUEST_BYTES = 32 * 1024 * 1024
_DRAIN_SECONDS = 25
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
}


async def serve(
    runtime: str,
    listen: ListenAddress,
    approval_seconds: float,
    announce: Callable[[str], None],
    connections: Connections,
    code_mode: bool,
) -> None:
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

    config = uvicorn.Config(
        _AuthMiddleware(app, runtime),
        ssl_certfile=listen.certificate,
        ssl_keyfile=listen.key,
        log_config=None,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    with _bind(listen) as listener:
        async with runtime_connection(runtime), sessions.run():
            scheme = "https" if listen.certificate else "http"
            announce(f"Serving MCP at {scheme}://{listen.address(listener.getsockname()[1])}{PATH}")
            await uvicorn.Server(config).serve([listener])


def _bind(listen: ListenAddress) -> socket.socket:
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        return socket.create_server((listen.host, listen.port), family=family, backlog=2048)
    except OSError:
        raise listen.bind_error() from None


class _AuthMiddleware:
    """Has the runtime check a request's token before any of its body is read."""

    def __init__(self, app: ASGIApp, runtime: str) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self._authenticate(scope)
        await (refusal or self._app)(scope, receive, send)

    async def _authenticate(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if scope["path"].rstrip("/") != PATH:
            return _error_response(404, f"MCP is at {PATH}.")
        if "origin" in headers:
            return _error_response(403, "Requests from web pages are not served.")
        try:
            caller = Caller.from_headers(headers)
            async with caller.client(self._runtime) as client:
                await check_access(client)
        except RpcError as error:
            if status := _STATUSES.get(error.code):
                return _error_response(status, str(error))
            return _error_response(503, "The runtime did not answer, and nothing ran. Try again.")
        # The SDK lets only the client_id that opened a session use it.
        scope["user"] = AuthenticatedUser(
            AccessToken(token="", client_id=caller.fingerprint(), scopes=[])
        )
        return None


def _error_response(status: int, message: str) -> Response:
    headers = {401: {"WWW-Authenticate": 'Bearer realm="toolcell"'}, 503: {"Retry-After": "1"}}
    return JSONResponse({"error": message}, status, headers.get(status))
