"""Sends an RPC's answer, as JSON or as server-sent events."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
from aiohttp import web
from google.protobuf.message import Message

from toolcell.v1 import call_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.server.http import mapping
from toolcell_runtime.server.http.problems import problem_of
from toolcell_runtime.server.http.routes import EVENTS, JSON

STALL_SECONDS = 60
HEARTBEAT_SECONDS = 15

# These keep an event's line under 64 KiB, which is all that some clients read by default.
_TEXT_BYTES = 8000
_FILE_BYTES = 42_000

# A tool's output must never be cached, or be run by a browser as a page.
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Responder:
    """Writes the one response to a request. A client that stops reading it is disconnected."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self.response = web.StreamResponse(headers=_HEADERS)

    async def send_json(self, value: object) -> None:
        body = memoryview(msgspec.json.encode(value))
        self.response.content_length = len(body)
        await self._start(JSON)
        for start in range(0, len(body), CHUNK_BYTES):
            await self._write(body[start : start + CHUNK_BYTES])

    async def send_events(self, replies: AsyncIterator[Message]) -> None:
        """The headers wait for the first reply, so that an early error has its own status."""
        events = EventEncoder()
        first = events.encode(await anext(replies))
        await self._start(EVENTS, {"X-Accel-Buffering": "no"})
        await self._write(first)
        heartbeat = asyncio.create_task(self._beat())
        try:
            async for reply in replies:
                await self._write(events.encode(reply))
        finally:
            heartbeat.cancel()

    async def break_off(self, error: RequestError) -> None:
        """Reports an error that came after the status was sent."""
        await self._write(_event("error", problem_of(error)))

    async def _start(self, media_type: str, headers: Mapping[str, str] | None = None) -> None:
        self.response.headers.update({"Content-Type": media_type, **(headers or {})})
        await self.response.prepare(self._request)

    async def _write(self, data: bytes | memoryview) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self.response.write(data)
        except TimeoutError:
            self._disconnect()
            raise ConnectionAbortedError from None

    def _disconnect(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    async def _beat(self) -> None:
        """Keeps proxies from closing the stream of a call that prints nothing."""
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await self._write(b":\n\n")


class EventEncoder:
    """Turns each reply of a stream into an event that is named after the reply's one field.

    A character that is split between two pieces of output is held back until it is whole.
    """

    def __init__(self) -> None:
        self._held: dict[str, bytes] = {}

    def encode(self, reply: Message) -> bytes:
        [(field, value)] = reply.ListFields()
        name = field.name
        if name in mapping.TEXT_FIELDS:
            return b"".join(self._text(name, piece) for piece in _pieces(value, _TEXT_BYTES))
        held, self._held = self._held, {}
        events = [_text_event(stream, data) for stream, data in held.items()]
        if isinstance(value, call_pb2.FileChunk):
            for piece in _pieces(value.data, _FILE_BYTES):
                value.data = piece
                events.append(_event(name, mapping.to_json(value)))
        else:
            events.append(
                _event(name, mapping.to_json(value) if field.message_type else {name: value})
            )
        return b"".join(events)

    def _text(self, name: str, piece: bytes) -> bytes:
        data = self._held.get(name, b"") + piece
        _, whole = codecs.utf_8_decode(data, "replace", False)
        self._held[name] = data[whole:]
        return _text_event(name, data[:whole])


def _pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data) or 1, size)]


def _text_event(name: str, data: bytes) -> bytes:
    return _event(name, mapping.text_fields(name, data)) if data else b""


def _event(name: str, value: Any) -> bytes:
    # A line break would end the event. In JSON, one can only be space between values.
    data = msgspec.json.encode(value).translate(None, b"\r\n")
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
