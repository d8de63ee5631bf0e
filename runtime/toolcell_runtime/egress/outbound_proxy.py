"""The proxy through which the runtime itself reaches the outside, such as a company's.

The broker checks a connection first, and only then asks the proxy for a CONNECT tunnel. The proxy's
credentials go in that request alone, and only the status code of its answer is ever shown.
"""

import asyncio
import base64
import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Literal
from urllib.parse import unquote, unquote_to_bytes

from toolcell_runtime.egress.addresses import (
    Address,
    HostPort,
    Network,
    is_public,
    parse_host_port,
    unmapped,
)
from toolcell_runtime.egress.config import MIN_SECRET_CHARACTERS, ProxyConfig

Traffic = Literal["http", "https", "tcp"]
"""Plain HTTP; TLS or a tool's own CONNECT; or a granted TCP port."""

# Not urlsplit, which misreads a password with an unescaped "#", "?" or "/" as the host.
_URL = re.compile(r"(?:(?P<scheme>\w+)://)?(?:(?P<login>.*)@)?(?P<host>[^@/]*)/?", re.DOTALL)
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})\b")
_PORTS = {"http": 80, "https": 443}


class ProxyError(Exception):
    """The proxy opened no tunnel. The message quotes nothing that the proxy sent."""


@dataclass(frozen=True, slots=True)
class Proxy:
    """One proxy server, and the environment variable that named it."""

    variable: str
    endpoint: HostPort
    tls: bool
    token: str = field(repr=False)
    """The credentials as Basic authentication sends them, or empty."""

    async def request_tunnel(
        self, target: HostPort, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Turns a connection to the proxy into one to `target`, or raises ProxyError."""
        login = f"Proxy-Authorization: Basic {self.token}\r\n" if self.token else ""
        writer.write(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
        try:
            # Read only the head: the target's first bytes, such as a greeting, may follow at once.
            head = await reader.readuntil(b"\r\n\r\n")
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            head = b""
        if not (status := _STATUS.match(head)):
            raise ProxyError("it did not answer in HTTP")
        if status[1] == b"407":
            raise ProxyError(f"it answered 407, so check the user and password in {self.variable}")
        if not status[1].startswith(b"2"):
            raise ProxyError(f"it answered {status[1].decode()}")


class ProxySettings:
    """Chooses a proxy, or none, for each connection, from HTTPS_PROXY, HTTP_PROXY and NO_PROXY."""

    def __init__(self, environment: Mapping[str, str], config: ProxyConfig) -> None:
        self.resolves_names = config.resolves_names
        self.secrets: set[str] = set()
        self.problem = ""
        """Why a variable cannot be used. It matters only to tools that are granted a host."""
        self._http = self._read(environment, "http_proxy")
        self._https = self._read(environment, "https_proxy")
        self._no_proxy = _NoProxy(_lookup(environment, "no_proxy")[1])

    def choose(self, endpoint: HostPort, address: Address | None, traffic: Traffic) -> Proxy | None:
        """`address` is the checked one, or None for a name that the runtime could not resolve."""
        proxy = self._http if traffic == "http" else self._https
        if proxy is None or self._no_proxy.covers(endpoint, address):
            return None
        if address is None:
            return proxy
        if unmapped(address).is_loopback:
            # A proxy on another machine would reach its own loopback, which nobody granted.
            return proxy if proxy.endpoint.loopback else None
        # Raw TCP to a private address, such as a database, does not go through a web proxy.
        return None if traffic == "tcp" and not is_public(address) else proxy

    def _read(self, environment: Mapping[str, str], name: str) -> Proxy | None:
        variable, url = _lookup(environment, name)
        if not url:
            return None
        if parts := _URL.fullmatch(url):
            scheme = (parts["scheme"] or "http").lower()
            token = self._register_login(parts["login"]) if parts["login"] else ""
            with contextlib.suppress(KeyError, ValueError):
                endpoint = parse_host_port(parts["host"], _PORTS[scheme])
                return Proxy(variable, endpoint, scheme == "https", token)
        self.problem = (
            f'The runtime\'s {variable} must be "http://" or "https://", then '
            "[user:password@]host:port. Correct or unset it, and restart."
        )
        return None

    def _register_login(self, login: str) -> str:
        """Adds a login's forms to the secrets to mask, and returns its Basic token."""
        login = login.encode(errors="backslashreplace").decode()
        user, _, password = login.partition(":")
        token = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        # A short password alone would garble ordinary text, so it is masked beside its user.
        forms = (token, f"{login}@", password, unquote(password))
        self.secrets.update(form for form in forms if len(form) >= MIN_SECRET_CHARACTERS)
        return token


class _NoProxy:
    """NO_PROXY: "*", domains, addresses and ranges. A domain covers the names under it."""

    def __init__(self, text: str) -> None:
        entries = re.findall(r"[^\s,;]+", text)
        self._everything = "*" in entries
        self._networks: list[Network] = []
        self._hosts: list[str] = []
        for entry in entries:
            try:
                self._networks.append(ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                self._hosts.append(entry.lstrip("*."))

    def covers(self, endpoint: HostPort, address: Address | None) -> bool:
        if self._everything or (address and any(address in each for each in self._networks)):
            return True
        for host in self._hosts:
            # Other programs share the variable, so an entry in another syntax is passed over.
            with contextlib.suppress(ValueError):
                entry = parse_host_port(host, endpoint.port)
                if entry.port == endpoint.port and f".{endpoint.host}".endswith(f".{entry.host}"):
                    return True
        return False


def _lookup(environment: Mapping[str, str], name: str) -> tuple[str, str]:
    """The variable that is in force and its value. Lower case wins, as in curl and Python."""
    variable = name if environment.get(name) else name.upper()
    return variable, environment.get(variable, "").strip()
