"""What the Agent service and the MCP server share: where they listen, and whom they act for.

Neither judges a token. The runtime does, on every request, so a revocation holds at once.
"""

import hashlib
import logging
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

import grpc
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from toolcell import AsyncClient, ConfigError, RpcError
from toolcell.endpoint import ACTING_FOR, END_USER, is_loopback
from toolcell.v1.runtime_pb2 import ListToolsRequest
from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 * 1024 * 1024
REFUSED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
_MAX_CREDENTIAL_CHARS = 1024
_CHECK_SECONDS = 15


@dataclass(frozen=True)
class Port:
    """A TCP port that tokens can be sent to."""

    host: str
    number: int
    certificate: Path | None
    key: Path | None

    @classmethod
    def checked(cls, listen: str | None, certificate: Path | None, key: Path | None) -> Self | None:
        if listen is None:
            if certificate or key:
                raise ConfigError("--certificate and --key need --listen.")
            return None
        try:
            parts = urlsplit(f"//{listen.strip()}")
            if not parts.hostname or parts.port is None or parts.path:
                raise ValueError
        except ValueError:
            raise ConfigError(f"--listen takes HOST:PORT, not {listen!r}.") from None
        port = cls(parts.hostname, parts.port, certificate, key)
        if bool(certificate) != bool(key):
            raise ConfigError("TLS needs both --certificate and --key.")
        if certificate:
            # Loaded here, since gRPC would only fail each handshake, and not say why.
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, "")
            except OSError as error:
                raise ConfigError(
                    f"{certificate} and {key} must be a PEM certificate and its key, with no "
                    f"password: {error}"
                ) from None
        elif not is_loopback(port.address()):
            raise ConfigError(
                f"Tokens sent to {listen} would cross the network in the clear. Give "
                "--certificate and --key, or listen on 127.0.0.1."
            )
        return port

    def address(self, bound: int | None = None) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{bound or self.number}"

    def unusable(self) -> ConfigError:
        return ConfigError(
            f"Cannot listen on {self.address()}. The port is in use, or the address is not one "
            "of this host's."
        )


@dataclass(frozen=True)
class Served:
    """Whom a request is for."""

    token: str | None = field(repr=False)
    """None is this process's own user. The runtime refuses an empty one."""
    end_user: str

    @classmethod
    def named_in(cls, headers: Mapping[str, str], *, own_user: bool = False) -> Self:
        """`own_user`: a request with no credential is known to be this process's own user's."""
        if ACTING_FOR in headers:
            # Dropping it would give that request the rights of the service in between.
            message = f"A request here cannot carry {ACTING_FOR}. Send the caller's own token."
            raise RpcError(grpc.StatusCode.INVALID_ARGUMENT, message, "MALFORMED_REQUEST")
        end_user = headers.get(END_USER, "")
        if len(end_user) > _MAX_CREDENTIAL_CHARS or not _is_utf8(end_user):
            message = f"{END_USER} is percent-encoded UTF-8 of at most 256 bytes."
            raise RpcError(grpc.StatusCode.INVALID_ARGUMENT, message, "MALFORMED_REQUEST")
        authorization = headers.get("authorization")
        if authorization is None and own_user:
            return cls(None, unquote(end_user))
        scheme, _, token = (authorization or "").partition(" ")
        readable = token.isascii() and token.isprintable() and len(token) <= _MAX_CREDENTIAL_CHARS
        if scheme.lower() != "bearer" or not readable:
            raise RpcError(
                grpc.StatusCode.UNAUTHENTICATED,
                'Send authorization as "Bearer TOKEN". An operator makes a token with '
                "`toolcell tokens create CALLER`.",
                "BAD_CREDENTIAL" if authorization else "NO_CREDENTIAL",
            )
        return cls(token.strip(), unquote(end_user))

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.token}\n{self.end_user}".encode()).hexdigest()

    def client(self, address: str) -> AsyncClient:
        return AsyncClient(address, acting_for=self.token, end_user=self.end_user)


def _is_utf8(encoded: str) -> bool:
    try:
        unquote(encoded, errors="strict")
    except UnicodeError:
        return False
    return encoded.isascii()


def has_no_credential(address: str) -> bool:
    """Whether this process is only `local`, as any other process of its user could be."""
    return address.startswith("unix:") and not os.environ.get("TOOLCELL_TOKEN")


async def admit(client: AsyncClient) -> None:
    """Raises RpcError unless the runtime lets this client call tools."""
    await client.service(ToolRuntimeStub).ListTools(ListToolsRequest(page_size=1), _CHECK_SECONDS)


@asynccontextmanager
async def connected(address: str) -> AsyncIterator[None]:
    """Checks this process's own credential, and holds the connection that all clients share."""
    async with AsyncClient(address) as own:
        try:
            await admit(own)
        except RpcError as error:
            if error.code in REFUSED:
                raise ConfigError(
                    f"The runtime refuses this service's own credential (TOOLCELL_TOKEN): {error}"
                ) from None
            log.warning("Requests will fail until the runtime answers: %s", error)
        yield


@contextmanager
def continuing(carrier: Mapping[str, str]) -> Iterator[None]:
    """What is done inside joins the trace that `traceparent` names, or starts one."""
    token = context.attach(TraceContextTextMapPropagator().extract(carrier))
    try:
        yield
    finally:
        context.detach(token)
