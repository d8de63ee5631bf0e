"""A container's attach stream, on the event loop: no thread stands between a call and its tool."""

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
_LAST_WORDS_BYTES = 1000


class Attachment(asyncio.Protocol):
    def __init__(self, receiver: Receiver) -> None:
        self.last_words = b""
        self.ended = asyncio.Event()
        self.writable = asyncio.Event()
        self.writable.set()
        self._receiver = receiver
        self._decoder = Decoder(header=_HEADER)
        self._greeting: bytes | None = b""
        self._upgraded = asyncio.Event()
        self._transport: asyncio.Transport | None = None

    async def open(self, endpoint: DockerHost, api_version: str, container_id: str) -> None:
        loop = asyncio.get_running_loop()
        if endpoint.host.startswith("unix://"):
            path = "/" + endpoint.host.removeprefix("unix://").lstrip("/")
            await loop.create_unix_connection(lambda: self, path)
        else:
            url = urlsplit(endpoint.host)
            await loop.create_connection(
                lambda: self, url.hostname or "localhost", url.port or 0, ssl=_context(endpoint)
            )
        self.write(
            f"POST /v{api_version}/containers/{container_id}/attach?stream=1&stdin=1&stdout=1"
            "&stderr=1 HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
            "Content-Length: 0\r\n\r\n".encode()
        )
        await self._upgraded.wait()
        if self.ended.is_set():
            raise EngineError(f"Docker refused to attach: {self.last_words!r}")

    def write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._greeting is not None:
            self._greeting += data
            head, complete, data = self._greeting.partition(b"\r\n\r\n")
            if not complete:
                return
            if head.split()[1:2] not in ([b"101"], [b"200"]):
                self.last_words = data[:_LAST_WORDS_BYTES]
                self.close()
                return
            self._greeting = None
            self._upgraded.set()
        for stream, payload in self._decoder.feed(data):
            if stream == _STDOUT:
                self._receiver.data_received(payload)
            else:
                self.last_words = (self.last_words + payload)[-_LAST_WORDS_BYTES:]

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        for event in (self.ended, self.writable, self._upgraded):
            event.set()
        self._receiver.stream_ended()


def _context(endpoint: DockerHost) -> ssl.SSLContext | None:
    if not endpoint.tls:
        return None
    context = ssl.create_default_context(cafile=endpoint.ca)
    if not endpoint.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if endpoint.identity:
        context.load_cert_chain(*endpoint.identity)
    return context
