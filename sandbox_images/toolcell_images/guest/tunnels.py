"""Loopback listeners whose connections are carried over the channel, once a call has begun.

Each side sends no more than the credit that the other gave it, so a slow peer holds up its own
tunnel and never the channel. A tunnel keeps its place until the runtime closes it.
"""

from __future__ import annotations

import _socket
import select

from . import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .channel import Channel


class Tunnels:
    """Listens on the granted ports, and owns the open tunnels between `begin` and `end`."""

    def __init__(self, channel: Channel, ports: list[int]) -> None:
        self.channel = channel
        self._open: dict[int, _Tunnel] = {}
        self._last_id = 0
        self._in_call = False
        self._listeners: list[tuple[int, Callable[[], None]]] = []
        for port in ports:
            self._bind(port)
        self._listen()

    def begin(self) -> None:
        self._in_call = True

    def end(self) -> None:
        self._in_call = False
        for tunnel in list(self._open.values()):
            self.drop(tunnel)

    def receive(self, kind: int, payload: bytes) -> None:
        # An unknown id is a tunnel of a call that has ended.
        if tunnel := self._open.get(frames.ID.unpack_from(payload)[0]):
            tunnel.receive(kind, payload)

    def drop(self, tunnel: _Tunnel) -> None:
        self.channel.unwatch(tunnel.socket.fileno())
        tunnel.socket.close()
        del self._open[tunnel.id]
        self._listen()

    def _bind(self, port: int) -> None:
        listener = _socket.socket()
        listener.bind(("127.0.0.1", port))
        listener.listen(1024)
        listener.setblocking(False)
        self._listeners.append((listener.fileno(), lambda: self._accept(listener, port)))

    def _listen(self) -> None:
        for fd, accept in self._listeners:
            if len(self._open) < frames.MAX_OPEN_TUNNELS:
                self.channel.watch(fd, accept)
            else:
                self.channel.unwatch(fd)

    def _accept(self, listener: Any, port: int) -> None:
        try:
            socket = _socket.socket(fileno=listener._accept()[0])
        except OSError:
            return
        if not self._in_call:
            socket.close()
            return
        socket.setblocking(False)
        socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._last_id += 1
        self.channel.send(frames.OPEN, frames.ID_AND_NUMBER.pack(self._last_id, port))
        tunnel = self._open[self._last_id] = _Tunnel(self, self._last_id, socket)
        tunnel.pump()
        self._listen()


class _Tunnel:
    def __init__(self, owner: Tunnels, id: int, socket: _socket.socket) -> None:
        self.id = id
        self.socket = socket
        self._owner = owner
        self._channel = owner.channel
        self._tag = frames.ID.pack(id)
        self._credit = frames.WINDOW_BYTES
        self._window = frames.Window()
        self._backlog = bytearray()
        self._reading = self._writing = True
        self._eof_due = self._close_due = False

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == frames.DATA and self._writing:
            self._backlog += memoryview(payload)[frames.ID.size :]
        elif kind == frames.CREDIT:
            self._credit += frames.ID_AND_NUMBER.unpack(payload)[1]
        elif kind == frames.EOF:
            self._eof_due = True
        elif kind == frames.CLOSE:
            self._close_due = True
        self.pump()

    def pump(self) -> None:
        self._write()
        if self._close_due and not self._backlog:
            # Closing over unread bytes would reset the connection, and lose what is in flight.
            self._recv(16 * frames.WINDOW_BYTES)
            self._owner.drop(self)
            return
        if self._wants_bytes():
            self._read()
        events = select.POLLIN * self._wants_bytes() | select.POLLOUT * bool(self._backlog)
        if events:
            self._channel.watch(self.socket.fileno(), self.pump, events)
        else:
            self._channel.unwatch(self.socket.fileno())

    def _wants_bytes(self) -> bool:
        return self._reading and self._credit > 0 and not self._close_due

    def _recv(self, count: int) -> bytes | None:
        try:
            return self.socket.recv(count)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def _read(self) -> None:
        data = self._recv(min(self._credit, frames.CHUNK_BYTES))
        if data:
            self._credit -= len(data)
            self._channel.send(frames.DATA, self._tag + data)
        elif data is not None:
            self._reading = False
            self._channel.send(frames.EOF, self._tag)

    def _write(self) -> None:
        try:
            if self._backlog:
                count = self.socket.send(self._backlog)
                del self._backlog[:count]
                if credit := self._window.consumed(count):
                    self._channel.send(frames.CREDIT, frames.ID_AND_NUMBER.pack(self.id, credit))
            if self._eof_due and not self._backlog:
                self._eof_due = False
                self.socket.shutdown(_socket.SHUT_WR)
        except BlockingIOError:
            return
        except OSError:
            self._writing = False
            self._backlog.clear()
            self._channel.send(frames.RESET, self._tag)
