"""A client's address and credentials, from its arguments or the environment."""

import copy
import ipaddress
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict, TypeVar
from urllib.parse import quote, urlsplit

import grpc

from toolcell.errors import ConfigError
from toolcell.locations import default_socket, home

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MAX_TOKEN_CHARACTERS = 16_000
MAX_METADATA_BYTES = 40 * 1024
"""Room for a service's token and its caller's. An OIDC token can list hundreds of groups."""
END_USER = "toolcell-end-user"
ACTING_FOR = "toolcell-acting-for"
HOST_USER = "toolcell-host-user"

Metadata = tuple[tuple[str, str], ...]
_Channel = TypeVar("_Channel")

_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # The default backs off for two minutes, long after a restarted runtime is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
_NETWORK_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.lb_policy_name", "round_robin"),
    # A call can be silent for long, so only pings notice a replica that has vanished.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Credentials(TypedDict, total=False):
    token: str | Callable[[], str] | None
    """A token, or a function that gives one for each request. Default: TOOLCELL_TOKEN, else the
    latest contents of the file that TOOLCELL_TOKEN_FILE names."""
    end_user: str | None
    """The end user that this service acts for."""
    acting_for: str | None
    """For an orchestrator: the token of the caller that it serves."""
    ca: str | Path | None
    """A PEM file that signs the runtime's certificate. Default: TOOLCELL_CA."""
    certificate: str | Path | None
    """A PEM file, for mutual TLS. Default: TOOLCELL_CERTIFICATE."""
    key: str | Path | None
    """The certificate's private key. Default: TOOLCELL_KEY."""


class Endpoint:
    """Opens channels to one runtime, and gives the metadata that identifies the caller."""

    def __init__(self, address: str | None, credentials: Credentials) -> None:
        if unknown := credentials.keys() - Credentials.__annotations__.keys():
            raise TypeError(f"Unexpected argument {min(unknown)!r}.")
        named = address or os.environ.get("TOOLCELL_ADDRESS")
        self.address = named or f"unix:{default_socket(home())}"
        self._ca = _read(credentials.get("ca") or os.environ.get("TOOLCELL_CA"))
        self._key = _read(credentials.get("key") or os.environ.get("TOOLCELL_KEY"))
        self._certificate = _read(
            credentials.get("certificate") or os.environ.get("TOOLCELL_CERTIFICATE")
        )
        if bool(self._key) != bool(self._certificate):
            raise ConfigError("Mutual TLS needs both a certificate and its key.")
        given = credentials.get("token") or default_token()
        self._next_token = given if callable(given) else None
        token = "" if callable(given) else _token(given)
        values = {
            "authorization": token and f"Bearer {token}",
            END_USER: quote(credentials.get("end_user") or ""),
        }
        if given and self.address.startswith("unix:"):
            # The local operator's token is shared, so the record also says who used it.
            values[HOST_USER] = quote(host_user(), errors="replace")
        self._metadata = tuple((key, value) for key, value in values.items() if value)
        # Sent even when empty, so that a caller with no token never gets the service's own rights.
        if (acting_for := credentials.get("acting_for")) is not None:
            self._metadata += ((ACTING_FOR, _token(acting_for)),)

    def for_end_user(self, end_user: str) -> "Endpoint":
        if not end_user:  # It would get the service's own rights, and all its users' calls.
            raise ValueError("The end user's name is empty.")
        other = copy.copy(self)
        kept = (item for item in self._metadata if item[0] != END_USER)
        other._metadata = (*kept, (END_USER, quote(end_user)))
        return other

    def open(self, insecure: Callable[..., _Channel], secure: Callable[..., _Channel]) -> _Channel:
        """Opens a channel. It uses TLS unless the address is a Unix socket or loopback."""
        if self.address.startswith("unix:"):
            return insecure(self.address, _OPTIONS)
        options = _OPTIONS + _NETWORK_OPTIONS
        if is_loopback(self.address):
            options.append(("grpc.enable_http_proxy", 0))
            if not (self._ca or self._certificate):
                return insecure(self.address, options)
        tls = grpc.ssl_channel_credentials(self._ca, self._key, self._certificate)
        return secure(self.address, tls, options)

    def metadata(self) -> Metadata:
        metadata = self._metadata
        if self._next_token:  # Sent even when empty, so that it cannot pass for the caller `local`.
            metadata += (("authorization", f"Bearer {_token(self._next_token())}".strip()),)
        # A program that has not imported OpenTelemetry has no span to continue.
        if "opentelemetry.trace" not in sys.modules:
            return metadata
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier)
        return (*metadata, *carrier.items())


def default_token() -> str | Callable[[], str] | None:
    """What the environment gives. A file is read for each request, since its token is renewed."""
    if token := os.environ.get("TOOLCELL_TOKEN"):
        return token
    if path := os.environ.get("TOOLCELL_TOKEN_FILE"):
        return lambda: _read_token(path)
    return None


def is_loopback(address: str) -> bool:
    try:
        host = urlsplit("//" + address.removeprefix("dns:///")).hostname
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def host_user() -> str:
    """This process's account, such as "ana". Under sudo it is "ana as toolcell"."""
    if sys.platform == "win32":
        return os.environ.get("USERNAME", "")
    import pwd

    try:
        account = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container's user often has no name.
        account = f"uid {os.getuid()}"
    person = os.environ.get("SUDO_USER") or account
    return account if person == account else f"{person} as {account}"


def _token(text: str | None) -> str:
    token = (text or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("The token holds characters that no token has. Copy it again.")
    return token


def _read_token(path: str) -> str:
    data = _read(path) or b""
    return data.decode(json.detect_encoding(data), errors="replace")  # PowerShell saves UTF-16.


def _read(path: str | Path | None) -> bytes | None:
    try:
        return Path(path).expanduser().read_bytes() if path else None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
