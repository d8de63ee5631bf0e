"""A container's attach stream. It runs on the event loop, since a thread would slow each call."""

import asyncio
import ssl
import struct
from typing import cast
from urllib.parse import urlsplit

from toolcell_images.guest.frames import Decoder
from toolcell_runtime.images.docker_host import DockerHost
from toolcell_runtime.sandbox.engines.engine import EngineError, Receiver

_HEADER = struct.Struct("!BxxxI")
_STDOUT = 1
_STDERR_TAIL_BYTES = 1000


class Attachment(asyncio.Protocol):
    """Writes to the container's stdin, passes its stdout to a `Receiver`, and keeps its stderr."""

    def __init__(self, receiver: Receiver) -> None:
        self.stderr_tail = b""
        self._writable = asyncio.Event()
        self._writable.set()
        self._receiver = receiver
        self._decoder = Decoder(header=_HEADER)
        self._http_response: bytes | None = b""
        self._upgraded = asyncio.Event()
        self._transport: asyncio.Transport | None = None

    async def open(self, docker_host: DockerHost, api_version: str, container_id: str) -> None:
        loop = asyncio.get_running_loop()
        if docker_host.host.startswith("unix://"):
            path = "/" + docker_host.host.removeprefix("unix://").lstrip("/")
            await loop.create_unix_connection(lambda: self, path)
        else:
            url = urlsplit(docker_host.host)
            await loop.create_connection(
                lambda: self,
                url.hostname or "localhost",
                url.port or 0,
                ssl=_tls_context(docker_host),
            )
        self.write(
            f"POST /v{api_version}/containers/{container_id}/attach?stream=1&stdin=1&stdout=1"
            "&stderr=1 HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
            "Content-Length: 0\r\n\r\n".encode()
        )
        await self._upgraded.wait()
        if not self._transport:
            raise EngineError(f"Docker refused to attach: {self.stderr_tail!r}")

    def write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    async def drain(self) -> None:
        await self._writable.wait()

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._http_response is not None:
            self._http_response += data
            head, complete, data = self._http_response.partition(b"\r\n\r\n")
            if not complete:
                return
            if head.split()[1:2] not in ([b"101"], [b"200"]):
                self.stderr_tail = data[:_STDERR_TAIL_BYTES]
                self.close()
                return
            self._http_response = None
            self._upgraded.set()
        for stream, payload in self._decoder.feed(data):
            if stream == _STDOUT:
                self._receiver.data_received(payload)
            else:
                self.stderr_tail = (self.stderr_tail + payload)[-_STDERR_TAIL_BYTES:]

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._writable.set()
        self._upgraded.set()
        self._receiver.stream_ended()


def _tls_context(docker_host: DockerHost) -> ssl.SSLContext | None:
    if not docker_host.tls:
        return None
    context = ssl.create_default_context(cafile=docker_host.ca)
    if not docker_host.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if docker_host.identity:
        context.load_cert_chain(*docker_host.identity)
    return context
