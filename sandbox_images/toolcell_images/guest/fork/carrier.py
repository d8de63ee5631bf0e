"""Carries every sandbox's channel over the helper container's one attach stream.

It runs without privileges, and never looks inside a channel's bytes. It never waits for a sandbox,
so one that stops reading or floods its channel holds up no other. The runtime sends a sandbox no
more than a window of bytes beyond those that it has taken, which bounds what is queued here.
"""

from __future__ import annotations

import _socket
import os
import select
from _struct import pack

from .. import frames
from ..channel import READ_BYTES, Channel, read_some
from . import messages

_STDERR_TAIL_BYTES = 1000


class Carrier:
    """Passes the runtime's requests to the templates, and data to and from the sandboxes."""

    def __init__(self, first_template: _socket.socket, reports: int) -> None:
        self._runtime = Channel()
        self._templates = {messages.FIRST_TEMPLATE: first_template}
        self._sandboxes: dict[int, _Sandbox] = {}
        self._reports = reports
        self._report_decoder = frames.Decoder()

    def serve(self) -> None:
        self._runtime.watch(0, self._on_requests)
        self._runtime.watch(self._reports, self._on_reports)
        while True:
            self._runtime.dispatch(None)
            self._runtime.flush()

    def _on_requests(self) -> None:
        first = self._templates[messages.FIRST_TEMPLATE]
        for kind, payload in self._runtime.receive():
            number, body = messages.split(payload)
            if kind == messages.START:
                template, jail = messages.split(body)
                sandbox = _Sandbox(number, self._runtime, self._templates[template], jail)
                self._sandboxes[number] = sandbox
            elif kind == messages.ADD_TEMPLATE:
                self._templates[number], theirs = _socket.socketpair()
                _ask(first, messages.encode(kind), theirs.detach())
                _ask(self._templates[number], messages.encode(kind, number, body))
            elif kind == messages.DROP_TEMPLATE:
                self._templates.pop(number).close()
            elif kind in (messages.CONFIGURE, messages.PING):
                _ask(first, messages.encode(kind, number, body))
            elif number not in self._sandboxes:  # It has ended, and the runtime will soon know.
                continue
            elif kind == messages.DATA:
                self._sandboxes[number].write(body)
            elif kind == messages.KILL:
                self._sandboxes[number].kill()

    def _on_reports(self) -> None:
        for kind, payload in self._report_decoder.feed(os.read(self._reports, READ_BYTES)):
            if kind == messages.ENDED:
                payload += self._sandboxes.pop(messages.split(payload)[0]).close()
            self._runtime.send(kind, payload)


class _Sandbox:
    """The carrier's end of one sandbox's channel and stderr. Making one starts the sandbox."""

    def __init__(
        self, number: int, runtime: Channel, template: _socket.socket, jail: bytes
    ) -> None:
        self._number = number
        self._prefix = messages.NUMBER.pack(number)
        self._runtime = runtime
        self._template = template
        self._unsent = bytearray()
        self._window = frames.Window()
        self._killed = False
        self._channel, channel = (end.detach() for end in _socket.socketpair())
        self._stderr, stderr = os.pipe2(os.O_NONBLOCK)
        os.set_blocking(self._channel, False)
        _ask(template, messages.encode(messages.START, number, jail), channel, stderr)
        runtime.watch(self._channel, self._on_ready)

    def write(self, data: bytes) -> None:
        if not self._killed:
            self._unsent += data
            self._send_queued()

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self._runtime.unwatch(self._channel)
            _ask(self._template, messages.encode(messages.KILL, self._number))

    def close(self) -> bytes:
        """Forwards what the sandbox wrote before it ended, and returns the end of its stderr."""
        while self._forward():
            pass
        stderr = read_some(self._stderr) or b""
        self._runtime.unwatch(self._channel)
        os.close(self._channel)
        os.close(self._stderr)
        return stderr[-_STDERR_TAIL_BYTES:]

    def _on_ready(self) -> None:
        if self._unsent:
            self._send_queued()
        if self._forward() == b"":
            self.kill()  # A supervisor may have closed its channel and lived on.

    def _forward(self) -> bytes | None:
        try:
            data = read_some(self._channel)
        except ConnectionResetError:  # It ended with bytes unread.
            return b""
        if data:
            self._runtime.send(messages.DATA, self._prefix + data)
        return data

    def _send_queued(self) -> None:
        try:
            count = os.write(self._channel, self._unsent)
        except BlockingIOError:
            count = 0
        except ConnectionError:
            count = len(self._unsent)
        del self._unsent[:count]
        if credit := self._window.consumed(count):
            self._runtime.send(messages.CREDIT, self._prefix + messages.NUMBER.pack(credit))
        events = select.POLLIN | (select.POLLOUT if self._unsent else 0)
        self._runtime.watch(self._channel, self._on_ready, events)


def _ask(template: _socket.socket, message: bytes, *descriptors: int) -> None:
    """Sends a request, and gives the descriptors away with it."""
    packed = pack(f"{len(descriptors)}i", *descriptors)
    attached = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if descriptors else []
    template.sendmsg([message], attached)
    for fd in descriptors:
        os.close(fd)
