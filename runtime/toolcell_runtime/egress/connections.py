"""Outbound connections. This is the only place where egress resolves names and opens sockets."""

import asyncio
import functools
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Protocol

from toolcell.v1 import call_pb2
from toolcell_runtime.egress.addresses import Address, Allowlist, HostPort
from toolcell_runtime.egress.outbound_proxy import Proxy, ProxyError, ProxySettings, Traffic
from toolcell_runtime.egress.usage import EgressError, EgressUsage

READ_BYTES = 256 * 1024
RESOLVE_SECONDS = 10
CONNECT_SECONDS = 10

Resolver = Callable[[str], Awaitable[Sequence[Address]]]
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))
_NAMES_HINT = "the operator can add `resolves_names = true` under [proxy] in toolcell.toml."


class _Unresolved(EgressError):
    """A granted name that the runtime's resolver does not know."""


class Stream(Protocol):
    """A two-way byte stream: a tunnel from a sandbox, or an outbound Connection."""

    async def read(self) -> bytes: ...
    async def write(self, data: bytes, /) -> None: ...
    def write_eof(self) -> None: ...
    def close(self) -> None: ...


async def resolve_by_system(host: str) -> Sequence[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [ip_address(entry[4][0]) for entry in found]


async def checked_addresses(
    endpoint: HostPort, allowlist: Allowlist, resolve: Resolver
) -> Sequence[Address]:
    """The addresses that may be dialled for an endpoint. Raises EgressError if there is none."""
    # Checked before resolving, since a DNS query could itself carry the tool's data out.
    if not allowlist.allows_host(endpoint):
        advice = allowlist.how_to_grant(endpoint)
        raise EgressError(f"{endpoint} is not among the hosts granted to this tool.{advice}")
    if (address := endpoint.address) is not None:
        return [address]
    if endpoint.host == "localhost":
        return _LOOPBACK
    try:
        async with asyncio.timeout(RESOLVE_SECONDS):
            found = await resolve(endpoint.host)
    except OSError:
        raise _Unresolved(f"{endpoint.host} could not be resolved.", 502) from None
    if admitted := [
        address for address in found if allowlist.allows_address(address, endpoint.port)
    ]:
        return admitted
    raise EgressError(f"{endpoint} leads to a private address outside the granted networks.")


class Connection:
    """An outbound socket. Counts its bytes in the call's usage, and ends its record on close."""

    def __init__(self, usage: EgressUsage, record: call_pb2.Connection, streams: _Streams) -> None:
        self._usage = usage
        self._record = record
        self._reader, self._writer = streams

    @property
    def alive(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    async def read(self) -> bytes:
        data = await self._reader.read(READ_BYTES)
        self._usage.count_bytes(len(data))
        self._record.bytes_received += len(data)
        return data

    async def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._usage.count_bytes(len(data))
        self._record.bytes_sent += len(data)
        self._writer.write(data)
        await self._writer.drain()

    def write_eof(self) -> None:
        if not self._writer.is_closing() and self._writer.can_write_eof():
            self._writer.write_eof()

    def close(self, reason: str = "") -> None:
        if not self._record.end_unix_nano:
            # Not close(), which would let a stalled peer keep the socket after the call.
            self._writer.transport.abort()
            self._usage.end(self._record, reason)


@dataclass(frozen=True, slots=True)
class Dialer:
    """Opens checked connections, directly or through the runtime's proxy, and records each."""

    resolve: Resolver
    proxies: ProxySettings

    async def dial(
        self,
        usage: EgressUsage,
        endpoint: HostPort,
        allowlist: Allowlist,
        traffic: Traffic,
        upstream: str = "",
        tls: ssl.SSLContext | None = None,
    ) -> Connection:
        record = usage.begin(endpoint, upstream)
        try:
            usage.count_bytes(0)  # raises if the traffic limit has already been passed
            addresses = await self._addresses(endpoint, allowlist, traffic)
            record.allowed = True
            for address in addresses:
                proxy = self.proxies.choose(endpoint, address, traffic)
                by_name = proxy and self.proxies.resolves_names and not endpoint.address
                record.address = "" if by_name else str(address)
                target = endpoint if by_name else HostPort(record.address, endpoint.port)
                try:
                    return Connection(usage, record, await _open(target, endpoint.host, tls, proxy))
                except ssl.SSLCertVerificationError as error:
                    cause = f"its certificate was rejected ({error.verify_message})"
                    break
                except ProxyError as error:
                    cause = str(error)
                except OSError as error:
                    cause = type(error).__name__
                if by_name:  # the proxy has tried the name's other addresses
                    break
            raise EgressError(_explain_failure(endpoint, target, proxy, cause), 502)
        except BaseException as error:
            reason = str(error) if isinstance(error, EgressError) else "The call ended first."
            usage.end(record, reason)
            raise

    async def _addresses(
        self, endpoint: HostPort, allowlist: Allowlist, traffic: Traffic
    ) -> Sequence[Address | None]:
        """The addresses to try. None means that the proxy is to resolve the name."""
        try:
            return await checked_addresses(endpoint, allowlist, self.resolve)
        except _Unresolved as error:
            if not self.proxies.choose(endpoint, None, traffic):
                raise
            if self.proxies.resolves_names:
                return [None]
            raise EgressError(
                f"{error} If only the proxy can resolve it, {_NAMES_HINT}", 502
            ) from None


def _explain_failure(endpoint: HostPort, target: HostPort, proxy: Proxy | None, cause: str) -> str:
    if proxy is None:
        return f"Could not connect to {endpoint}: {cause}."
    return (
        f"Could not connect to {endpoint} through the proxy in {proxy.variable}: {cause}. "
        f"To connect directly, the operator can add {endpoint.host} to the runtime's NO_PROXY."
    ) + ("" if target == endpoint else f" If the proxy refuses bare addresses, {_NAMES_HINT}")


@functools.cache
def system_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


async def _open(
    target: HostPort, server_name: str, tls: ssl.SSLContext | None, proxy: Proxy | None
) -> _Streams:
    async with asyncio.timeout(CONNECT_SECONDS):
        if proxy is None:
            return await _connect(target.host, target.port, tls, server_name)
        host, port = proxy.endpoint.host, proxy.endpoint.port
        reader, writer = await _connect(host, port, system_tls() if proxy.tls else None, host)
        try:
            await proxy.request_tunnel(target, reader, writer)
            if tls:
                await writer.start_tls(tls, server_hostname=server_name)
        except BaseException:
            writer.transport.abort()
            raise
        return reader, writer


async def _connect(host: str, port: int, tls: ssl.SSLContext | None, server_name: str) -> _Streams:
    reader, writer = await asyncio.open_connection(
        host, port, ssl=tls, server_hostname=server_name if tls else None, limit=READ_BYTES
    )
    if tls is None:
        # So that a write returns only once the kernel has it, and closing loses nothing.
        writer.transport.set_write_buffer_limits(0)
    return reader, writer


async def relay(tool: Stream, connection: Connection, opening: bytes = b"") -> None:
    """Copies bytes both ways until both sides finish or one fails. `opening` is sent first."""

    async def pump(source: Stream, sink: Stream, data: bytes) -> None:
        try:
            while data := data or await source.read():
                await sink.write(data)
                data = b""
            sink.write_eof()
        except OSError:
            # A server that stopped listening may still have an answer on its way to the tool.
            if source is connection:
                raise

    try:
        async with asyncio.TaskGroup() as pumps:
            pumps.create_task(pump(tool, connection, opening))
            pumps.create_task(pump(connection, tool, b""))
    except* EgressError as errors:
        connection.close(str(errors.exceptions[0]))
    except* OSError:
        pass
    finally:
        connection.close()
