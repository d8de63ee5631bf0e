"""A connection from the broker to the outside: the only place where egress resolves and dials."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import ip_address
from typing import Protocol

from toolcell.v1 import call_pb2
from toolcell_runtime.egress.account import Account, Stopped
from toolcell_runtime.egress.addresses import Address, Endpoint, Territory

READ_BYTES = 256 * 1024
RESOLVE_SECONDS = 10
CONNECT_SECONDS = 10

Resolver = Callable[[str], Awaitable[Sequence[Address]]]

_LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))


class Stream(Protocol):
    """A sandbox's Tunnel, or a Link."""

    async def read(self) -> bytes: ...
    async def write(self, data: bytes, /) -> None: ...
    def write_eof(self) -> None: ...
    def close(self) -> None: ...


async def resolve_by_system(host: str) -> Sequence[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [ip_address(entry[4][0]) for entry in found]


async def checked_addresses(
    endpoint: Endpoint, territory: Territory, resolve: Resolver
) -> Sequence[Address]:
    """The addresses that may be dialled for an endpoint. Raises Stopped if there is none."""
    # Before resolving, since a look-up would itself carry the tool's data out.
    if not territory.names(endpoint):
        raise Stopped(f"{endpoint} is not among the hosts granted to this tool.")
    if (address := endpoint.address) is not None:
        return [address]
    if endpoint.host == "localhost":
        return _LOOPBACK
    try:
        async with asyncio.timeout(RESOLVE_SECONDS):
            found = await resolve(endpoint.host)
    except OSError:
        raise Stopped(f"{endpoint.host} could not be resolved.", 502) from None
    if admitted := [address for address in found if territory.admits(address, endpoint.port)]:
        return admitted
    raise Stopped(f"{endpoint} leads to a private address outside the granted networks.")


class Link:
    """Counts what it carries against the call's account, and ends its record when closed."""

    def __init__(
        self,
        account: Account,
        record: call_pb2.Connection,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._account = account
        self._record = record
        self._reader = reader
        self._writer = writer

    @property
    def alive(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    async def read(self) -> bytes:
        data = await self._reader.read(READ_BYTES)
        self._account.spend(len(data))
        self._record.bytes_received += len(data)
        return data

    async def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._account.spend(len(data))
        self._record.bytes_sent += len(data)
        self._writer.write(data)
        await self._writer.drain()

    def write_eof(self) -> None:
        if not self._writer.is_closing():
            self._writer.write_eof()

    def close(self, reason: str = "") -> None:
        if not self._record.end_unix_nano:
            # Not close(), which would let a stalled peer keep the socket after the call.
            self._writer.transport.abort()
            self._account.end(self._record, reason)


async def dial(
    account: Account,
    endpoint: Endpoint,
    territory: Territory,
    resolve: Resolver,
    upstream: str = "",
    tls: ssl.SSLContext | None = None,
) -> Link:
    record = account.begin(endpoint, upstream)
    try:
        account.spend(0)
        addresses = await checked_addresses(endpoint, territory, resolve)
        record.allowed = True
        for address in addresses:
            record.address = str(address)
            try:
                return Link(account, record, *await _connect(record.address, endpoint, tls))
            except ssl.SSLCertVerificationError as error:
                cause = f"its certificate was rejected ({error.verify_message})"
                break
            except OSError as error:
                cause = type(error).__name__
        raise Stopped(f"Could not connect to {endpoint}: {cause}.", 502)
    except BaseException as error:
        account.end(record, str(error) if isinstance(error, Stopped) else "The call ended first.")
        raise


async def _connect(
    address: str, endpoint: Endpoint, tls: ssl.SSLContext | None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    async with asyncio.timeout(CONNECT_SECONDS):
        reader, writer = await asyncio.open_connection(
            address,
            endpoint.port,
            ssl=tls,
            server_hostname=endpoint.host if tls else None,
            limit=READ_BYTES,
        )
    if tls is None:
        # So that a write returns only once the kernel has it, and closing loses nothing.
        writer.transport.set_write_buffer_limits(0)
    return reader, writer


async def relay(tool: Stream, link: Link, opening: bytes = b"") -> None:
    """Carries bytes both ways until both sides have finished, or one fails."""

    async def pump(source: Stream, sink: Stream, data: bytes) -> None:
        try:
            while data := data or await source.read():
                await sink.write(data)
                data = b""
            sink.write_eof()
        except OSError:
            # A server that stopped listening may still have an answer on its way to the tool.
            if source is link:
                raise

    try:
        async with asyncio.TaskGroup() as pumps:
            pumps.create_task(pump(tool, link, opening))
            pumps.create_task(pump(link, tool, b""))
    except* Stopped as stops:
        link.close(str(stops.exceptions[0]))
    except* OSError:
        pass
    finally:
        link.close()
