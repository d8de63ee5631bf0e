"""The runtime's end of the connections that a tool makes to its loopback listeners."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from toolcell_images.guest import frames
from toolcell_images.guest.frames import BadFrame
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.sandbox.spec import Tunnel

_log = logging.getLogger(__name__)


class Writer(Protocol):
    """The way to a supervisor: a `Container`, or one stream of a workspace's."""

    def write(self, data: bytes) -> None: ...

    async def drain(self) -> None: ...


class Tunnels:
    """One call's or one workspace's connections. Their number and their buffers are limited."""

    def __init__(
        self,
        container: Writer,
        ports: Sequence[int],
        serve: Callable[[int, Tunnel], Awaitable[None]],
    ) -> None:
        self._container = container
        self._ports = ports
        self._serve = serve
        self._open: dict[int, _Tunnel] = {}
        self._tasks = TaskSet()

    def receive(self, kind: int, payload: bytes) -> None:
        if len(payload) < frames.ID.size:
            raise BadFrame("a tunnel frame with no id")
        (number,) = frames.ID.unpack_from(payload)
        if kind == frames.OPEN:
            self._accept(number, _second_number(payload))
        elif tunnel := self._open.get(number):  # Otherwise we have just closed it.
            tunnel.receive(kind, payload)

    async def close(self) -> None:
        # A task that is cancelled before its first step would leave no record of the attempt.
        await asyncio.sleep(0)
        await self._tasks.cancel()

    def _accept(self, number: int, port: int) -> None:
        if port not in self._ports or number in self._open:
            raise BadFrame("a connection with a wrong port or id")
        if len(self._open) >= frames.MAX_OPEN_TUNNELS:
            raise BadFrame("too many connections")
        tunnel = _Tunnel(self._container, number, lambda: self._open.pop(number))
        self._open[number] = tunnel
        self._tasks.start(self._serve_and_close(port, tunnel))

    async def _serve_and_close(self, port: int, tunnel: "_Tunnel") -> None:
        try:
            await self._serve(port, tunnel)
        except ConnectionError:
            pass
        except Exception:
            _log.exception("A tool's connection could not be served")
        finally:
            tunnel.close()


class _Tunnel:
    """A `Tunnel` with flow control: each side sends only the bytes that it has credit for."""

    def __init__(self, container: Writer, number: int, release: Callable[[], object]) -> None:
        self._container = container
        self._number = number
        self._tag = frames.ID.pack(number)
        self._release = release
        self._received = bytearray()
        self._window = frames.Window()
        self._their_credit = self._credit = frames.WINDOW_BYTES
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._at_eof = self._reset = self._closed = False

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == frames.DATA:
            self._their_credit -= len(payload) - frames.ID.size
            if self._their_credit < 0:
                raise BadFrame("more bytes than it had credit for")
            self._received += memoryview(payload)[frames.ID.size :]
            self._readable.set()
        elif kind == frames.EOF:
            self._at_eof = True
            self._readable.set()
        elif kind == frames.CREDIT:
            self._credit = min(self._credit + _second_number(payload), frames.WINDOW_BYTES)
            self._writable.set()
        else:
            self._reset = True
            self._writable.set()

    async def read(self) -> bytes:
        while not (self._received or self._at_eof):
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._received)
        self._received.clear()
        if credit := self._window.consumed(len(data)):
            self._their_credit += credit
            self._send(frames.CREDIT, frames.ID_AND_NUMBER.pack(self._number, credit))
        return data

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._reset:
                raise ConnectionResetError("The tool closed the connection.")
            if count := min(len(rest), self._credit, frames.CHUNK_BYTES):
                self._credit -= count
                self._send(frames.DATA, self._tag + rest[:count])
                rest = rest[count:]
                await self._container.drain()
            else:
                self._writable.clear()
                await self._writable.wait()

    def write_eof(self) -> None:
        self._send(frames.EOF, self._tag)

    def close(self) -> None:
        if not self._closed:
            self._send(frames.CLOSE, self._tag)
            self._closed = self._at_eof = self._reset = True
            self._received.clear()
            self._readable.set()
            self._writable.set()
            self._release()

    def _send(self, kind: int, payload: bytes) -> None:
        if not self._closed:
            self._container.write(frames.encode(kind, payload))


def _second_number(payload: bytes) -> int:
    if len(payload) != frames.ID_AND_NUMBER.size:
        raise BadFrame("a tunnel frame of the wrong size")
    return int(frames.ID_AND_NUMBER.unpack(payload)[1])
