"""Streamable HTTP. Every request shows a token of the runtime, and acts for that token's caller."""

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
from toolcell_orchestrator.mcp.tools import Request, make_server
from toolcell_orchestrator.serving import Port, Served, admit, connected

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
    runtime: str, port: Port, approval_seconds: float, announce: Callable[[str], None]
) -> None:
    def connect(request: Request) -> AsyncClient:
        assert request.request
        return Served.named_in(request.request.headers).client(runtime)

    sessions = StreamableHTTPSessionManager(
        make_server(connect, approval_seconds), max_request_body_size=MAX_REQUEST_BYTES
    )
    config = uvicorn.Config(
        _Gate(sessions.asgi_app, runtime),
        ssl_certfile=port.certificate,
        ssl_keyfile=port.key,
        log_config=None,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    with _listener(port) as listener:
        async with connected(runtime), sessions.run():
            scheme = "https" if port.certificate else "http"
            announce(f"Serving MCP at {scheme}://{port.address(listener.getsockname()[1])}{PATH}")
            await uvicorn.Server(config).serve([listener])


def _listener(port: Port) -> socket.socket:
    family = socket.AF_INET6 if ":" in port.host else socket.AF_INET
    try:
        return socket.create_server((port.host, port.number), family=family, backlog=2048)
    except OSError:
        raise port.unusable() from None


class _Gate:
    """Nothing of a request's body is read until the runtime has accepted its token."""

    def __init__(self, app: ASGIApp, runtime: str) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self._refusal(scope)
        await (refusal or self._app)(scope, receive, send)

    async def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if scope["path"].rstrip("/") != PATH:
            return _refuse(404, f"MCP is at {PATH}.")
        if "origin" in headers:
            return _refuse(403, "Requests from web pages are not served.")
        try:
            served = Served.named_in(headers)
            async with served.client(self._runtime) as client:
                await admit(client)
        except RpcError as error:
            if status := _STATUSES.get(error.code):
                return _refuse(status, str(error))
            return _refuse(503, "The runtime did not answer, and nothing ran. Try again.")
        # The SDK keeps a session of the older protocol to the client_id that opened it.
        scope["user"] = AuthenticatedUser(
            AccessToken(token="", client_id=served.fingerprint(), scopes=[])
        )
        return None


def _refuse(status: int, message: str) -> Response:
    headers = {401: {"WWW-Authenticate": 'Bearer realm="toolcell"'}, 503: {"Retry-After": "1"}}
    return JSONResponse({"error": message}, status, headers.get(status))
