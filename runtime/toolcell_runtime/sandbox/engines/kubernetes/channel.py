"""The runtime's end of the TLS inside an attach stream: see toolcell_images/pod/relay.py."""

import asyncio
import contextlib
import ssl
import tempfile
from collections import deque

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from toolcell_runtime.core.certificates import self_signed
from toolcell_runtime.sandbox.engines.engine import EngineError

_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_CHUNK_BYTES = 64 * 1024
_HIGH_WATER_BYTES = 256 * 1024


def make_identity() -> tuple[ssl.SSLContext, str]:
    """A key that lives only in this process, and the certificate that its pods trust."""
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = self_signed(key, "toolcell")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    # The ssl module reads keys from files alone.
    password = ssl.RAND_bytes(32).hex().encode()
    encrypted_key = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with tempfile.NamedTemporaryFile() as file:
        file.write(encrypted_key + certificate)
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context, certificate.decode()


class Channel:
    """One pod's encrypted stream. While idle it sends heartbeats, without which the pod exits."""

    def __init__(
        self, socket: ClientWebSocketResponse, context: ssl.SSLContext, heartbeat_seconds: float
    ) -> None:
        self.stderr_tail = b""
        """The end of the relay's stderr."""
        self._socket = socket
        self._heartbeat_seconds = heartbeat_seconds
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._queue: deque[memoryview] = deque()
        self._queued_bytes = 0
        self._has_work, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_room.set()
        self._sender: asyncio.Task[None] | None = None

    async def handshake(self) -> None:
        try:
            await self._socket.send_bytes(_STDIN + b"\n")
            while await self._receive():
                try:
                    self._tls.do_handshake()
                except ssl.SSLWantReadError:
                    await self._flush()
                else:
                    self._sender = asyncio.create_task(self._send())
                    return
        except (OSError, ClientError) as error:
            raise EngineError(f"The pod's channel could not be secured ({error}).") from error
        raise self.ended_early()

    def ended_early(self) -> EngineError:
        stderr = self.stderr_tail.decode(errors="replace").strip()
        return EngineError(f"The pod's channel closed as it started. {stderr}".strip())

    async def read(self) -> bytes:
        """The next bytes, or b"" at the end."""
        while True:
            try:
                return self._tls.read(_CHUNK_BYTES)
            except ssl.SSLWantReadError:
                if not await self._receive():
                    return b""
            except ssl.SSLError:
                return b""

    def write(self, data: bytes) -> None:
        if not self._sender or self._sender.done():
            return
        view = memoryview(data)
        self._queue.extend(view[at : at + _CHUNK_BYTES] for at in range(0, len(view), _CHUNK_BYTES))
        self._queued_bytes += len(view)
        self._has_work.set()
        if self._queued_bytes > _HIGH_WATER_BYTES:
            self._has_room.clear()

    async def drain(self) -> None:
        await self._has_room.wait()

    async def close(self) -> None:
        if self._sender:
            self._sender.cancel()
        self._has_room.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self._socket.close()

    async def _receive(self) -> bool:
        message = await self._socket.receive()
        if message.type != WSMsgType.BINARY:
            return False
        if message.data[:1] == _STDOUT:
            self._incoming.write(memoryview(message.data)[1:])
        elif message.data[:1] == _STDERR:
            self.stderr_tail = (self.stderr_tail + message.data[1:])[-1024:]
        return True

    async def _flush(self) -> None:
        if data := self._outgoing.read():
            await self._socket.send_bytes(_STDIN + data)

    async def _send(self) -> None:
        try:
            while True:
                if not self._queue:
                    self._has_work.clear()
                    heartbeat = asyncio.get_running_loop().call_later(
                        self._heartbeat_seconds, self._has_work.set
                    )
                    await self._has_work.wait()
                    heartbeat.cancel()
                chunk = self._queue.popleft() if self._queue else b""
                self._tls.write(len(chunk).to_bytes(4) + chunk)
                await self._flush()
                self._queued_bytes -= len(chunk)
                if self._queued_bytes <= _HIGH_WATER_BYTES:
                    self._has_room.set()
        except (OSError, ClientError):
            return  # The reader sees the end too.
        finally:
            self._queue.clear()
            self._has_room.set()
