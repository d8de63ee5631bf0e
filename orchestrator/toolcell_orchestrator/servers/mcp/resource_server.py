"""Makes MCP over HTTP an OAuth resource server, as the MCP specification describes.

The runtime verifies each token. This adds what a client needs in order to get one: a challenge, and
protected resource metadata (RFC 9728) that names the issuers in the runtime's configuration.
"""

import time
from collections.abc import Sequence
from urllib.parse import urlsplit

import grpc
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from toolcell import AsyncClient, RpcError
from toolcell.v1.identities_pb2 import Issuer, ListIssuersRequest
from toolcell.v1.identities_pb2_grpc import IdentitiesStub
from toolcell_orchestrator.servers.auth import CHECK_SECONDS, Caller, check_access

PATH = "/mcp"
METADATA_PATH = "/.well-known/oauth-protected-resource"

_ISSUERS_KEPT_SECONDS = 2
_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.PERMISSION_DENIED: 403}


class ResourceServer:
    """Wraps the MCP app, and has a request's token checked before any of its body is read."""

    def __init__(self, app: ASGIApp, own: AsyncClient, url: str, scopes: Sequence[str]) -> None:
        """`own` has this server's credential. `url` is where its clients reach it."""
        self._app = app
        self._own = own
        self._url = url
        self._scopes = scopes
        parts = urlsplit(url)
        self._metadata_path = METADATA_PATH + parts.path.rstrip("/")
        self._metadata_url = f"{parts.scheme}://{parts.netloc}{self._metadata_path}"
        self._issuers: Sequence[Issuer] = ()
        self._issuers_expire = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._route(scope)
        except RpcError as error:
            answer = _failure(error)
        await answer(scope, receive, send)

    async def _route(self, scope: Scope) -> ASGIApp:
        headers, path = Headers(scope=scope), scope["path"].rstrip("/")
        if path in (METADATA_PATH, self._metadata_path):
            return await self._metadata()
        if path != PATH:
            return _error_response(404, f"MCP is at {PATH}.")
        if "origin" in headers:
            return _error_response(403, "Requests from web pages are not served.")
        try:
            caller = Caller.from_headers(headers)
            async with caller.client(self._own.address) as client:
                await check_access(client)
            await self._check_audience(caller)
        except RpcError as error:
            if error.code is not grpc.StatusCode.UNAUTHENTICATED:
                raise
            challenge = await self._challenge(has_token="authorization" in headers)
            return _error_response(401, str(error), {"WWW-Authenticate": challenge})
        # The SDK lets only the client_id that opened a session use it.
        scope["user"] = AuthenticatedUser(
            AccessToken(token="", client_id=caller.fingerprint(), scopes=[])
        )
        return self._app

    async def _check_audience(self, caller: Caller) -> None:
        """If an issuer makes tokens for this URL, its tokens for other audiences are refused."""
        if not (claims := caller.claims):
            return
        audiences = [claims["aud"]] if isinstance(claims["aud"], str) else claims["aud"]
        if self._url not in audiences and any(
            each.issuer == claims["iss"] and self._url in each.audiences
            for each in await self._list_issuers()
        ):
            message = f"The token is not for this server. Its audience must be {self._url}."
            raise RpcError(grpc.StatusCode.UNAUTHENTICATED, message, "WRONG_AUDIENCE")

    async def _metadata(self) -> Response:
        if not (servers := await self._authorization_servers()):
            return _error_response(404, "Nobody can sign in: [[oidc]] lets no group call tools.")
        metadata = {
            "resource": self._url,
            "resource_name": "Toolcell",
            "authorization_servers": servers,
            "bearer_methods_supported": ["header"],
        }
        return JSONResponse(metadata | ({"scopes_supported": self._scopes} if self._scopes else {}))

    async def _challenge(self, has_token: bool) -> str:
        fields = {"realm": "toolcell", "error": "invalid_token" if has_token else ""}
        if await self._authorization_servers():
            fields |= {"resource_metadata": self._metadata_url, "scope": " ".join(self._scopes)}
        return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)

    async def _authorization_servers(self) -> list[str]:
        """Clients take the first, so one that makes tokens for this URL goes first."""
        issuers = sorted(await self._list_issuers(), key=lambda one: self._url not in one.audiences)
        return list(dict.fromkeys(each.issuer for each in issuers if not each.workloads))

    async def _list_issuers(self) -> Sequence[Issuer]:
        if time.monotonic() >= self._issuers_expire:
            identities = self._own.service(IdentitiesStub)
            reply = await identities.ListIssuers(ListIssuersRequest(), CHECK_SECONDS)
            self._issuers = reply.issuers
            self._issuers_expire = time.monotonic() + _ISSUERS_KEPT_SECONDS
        return self._issuers


def _failure(error: RpcError) -> Response:
    if status := _STATUSES.get(error.code):
        return _error_response(status, str(error))
    message = "The runtime did not answer, and nothing ran. Try again."
    if error.reason == "ISSUER_UNAVAILABLE":
        message = str(error)
    elif error.code is grpc.StatusCode.UNAUTHENTICATED:
        message = "The runtime refuses this server's own credential. An operator must replace it."
    return _error_response(503, message, {"Retry-After": "1"})


def _error_response(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": message}, status, headers)
