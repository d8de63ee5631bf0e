"""Makes `localhost` resolve in any image.

A container with networking disabled has an empty /etc/hosts and /etc/resolv.conf, and resolvers
then ask 127.0.0.1. This answers for the sandbox's own names, and at once denies all others.
"""

from __future__ import annotations

import _socket
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Channel

_HEADER_BYTES = 12
_TYPE_A = b"\0\1"
# The question's name, type A, class IN, a lifetime of an hour, and 127.0.0.1.
_LOOPBACK = b"\xc0\x0c\0\1\0\1\0\0\x0e\x10\0\4\x7f\0\0\1"


def answer(query: bytes, hostname: bytes) -> bytes:
    """The reply to a DNS query. Raises IndexError if the query is truncated."""
    labels, at = [], _HEADER_BYTES
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].lower())
        at += 1 + length
    known = labels[-1:] == [b"localhost"] or labels == [hostname]
    record = _LOOPBACK if known and query[at + 1 : at + 3] == _TYPE_A else b""
    flags = b"\x85\x80" if known else b"\x85\x83"
    counts = b"\0\1\0" + bytes([bool(record)]) + b"\0\0\0\0"
    return query[:2] + flags + counts + query[_HEADER_BYTES : at + 5] + record


def serve(channel: Channel) -> None:
    server = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        server.bind(("127.0.0.1", 53))
    except PermissionError:  # An engine that keeps the port from us writes /etc/hosts itself.
        server.close()
        return
    server.setblocking(False)
    hostname = os.fsencode(os.uname().nodename)

    def reply() -> None:
        try:
            query, peer = server.recvfrom(512)
            server.sendto(answer(query, hostname), peer)
        except (OSError, IndexError):
            return

    channel.watch(server.fileno(), reply)
