"""Reads a request's credentials and trace context, for the Agent service and the MCP server.

Neither server validates a token. The runtime does, on every request, so revoking one works at once.
"""

import hashlib
import logging
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self
from urllib.parse import unquote

import grpc
import jwt
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from toolcell import AsyncClient, ConfigError, RpcError
from toolcell.endpoint import ACTING_FOR, END_USER, MAX_TOKEN_CHARACTERS, default_token
from toolcell.v1.runtime_pb2 import ListToolsRequest
from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub

log = logging.getLogger(__name__)

AUTH_ERRORS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
CHECK_SECONDS = 15
_MAX_END_USER_CHARACTERS = 1024


@dataclass(frozen=True)
class Caller:
    """The token and end user that a request was made with."""

    token: str | None = field(repr=False)
    """None means the caller `local`. The runtime refuses an empty token."""
    end_user: str

    @classmethod
    def from_headers(cls, headers: Mapping[str, str], *, allow_local: bool = False) -> Self:
        """With `allow_local`, a request that has no token is from the caller `local`."""
        if ACTING_FOR in headers:
            # Ignoring the header would give the request the rights of the service that sent it.
            raise malformed(f"This server refuses {ACTING_FOR}. Send the caller's own token.")
        end_user = headers.get(END_USER, "")
        if len(end_user) > _MAX_END_USER_CHARACTERS or not _is_utf8(end_user):
            raise malformed(f"{END_USER} must be percent-encoded UTF-8 of at most 256 bytes.")
        authorization = headers.get("authorization")
        if authorization is None and allow_local:
            return cls(None, unquote(end_user))
        scheme, _, token = (authorization or "").partition(" ")
        readable = token.isascii() and token.isprintable() and len(token) <= MAX_TOKEN_CHARACTERS
        if scheme.lower() != "bearer" or not readable:
            raise RpcError(
                grpc.StatusCode.UNAUTHENTICATED,
                'Send authorization as "Bearer TOKEN". An operator makes a token with '
                "`toolcell tokens create CALLER`.",
                "BAD_CREDENTIAL" if authorization else "NO_CREDENTIAL",
            )
        return cls(token.strip(), unquote(end_user))

    @cached_property
    def claims(self) -> Mapping[str, Any]:
        """Those of an OIDC token, else none. They are true only if the runtime has accepted it."""
        try:
            return jwt.decode(self.token or "", options={"verify_signature": False})
        except jwt.PyJWTError:
            return {}

    @property
    def holder(self) -> str | None:
        """Stands for whoever has the token. It stays the same when an OIDC token is renewed."""
        return f"{self.claims['iss']} {self.claims['sub']}" if self.claims else self.token

    @property
    def expires(self) -> float:
        return float(self.claims.get("exp", math.inf))

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.holder}\n{self.end_user}".encode()).hexdigest()

    def client(self, address: str) -> AsyncClient:
        return AsyncClient(address, acting_for=self.token, end_user=self.end_user)


def malformed(message: str) -> RpcError:
    return RpcError(grpc.StatusCode.INVALID_ARGUMENT, message, "MALFORMED_REQUEST")


def _is_utf8(encoded: str) -> bool:
    try:
        unquote(encoded, errors="strict")
    except UnicodeError:
        return False
    return encoded.isascii()


def is_local_caller(address: str) -> bool:
    """Whether this process reaches the runtime as `local`: on its socket, with no token."""
    return address.startswith("unix:") and not default_token()


async def check_access(client: AsyncClient) -> None:
    """Raises RpcError unless the runtime lets this client call tools."""
    await client.service(ToolRuntimeStub).ListTools(ListToolsRequest(page_size=1), CHECK_SECONDS)


@asynccontextmanager
async def runtime_connection(address: str) -> AsyncIterator[AsyncClient]:
    """Checks this server's own token, and keeps open the connection that its clients share."""
    async with AsyncClient(address) as own:
        try:
            await check_access(own)
        except RpcError as error:
            if error.code in AUTH_ERRORS:
                raise ConfigError(
                    f"The runtime refuses this service's own credential (TOOLCELL_TOKEN): {error}"
                ) from None
            log.warning("Requests will fail until the runtime answers: %s", error)
        yield own


@contextmanager
def continue_trace(carrier: Mapping[str, str]) -> Iterator[None]:
    """Spans made inside join the trace that `traceparent` names, or start a new one."""
    token = context.attach(TraceContextTextMapPropagator().extract(carrier))
    try:
        yield
    finally:
        context.detach(token)
