"""A script's connections to the runtime, which the supervisor carries over the sandbox's channel.

A connection takes one request at a time. Each message is a 4-byte length and then a JSON object.
The runtime's side is toolcell_runtime/calls/scripts/messages.py.
"""

import base64
import json
import os
import socket
import threading
from collections.abc import Mapping
from typing import Any

from toolcell_tool import current_call

MAX_CONNECTIONS = 32
_MAX_REQUEST_BYTES = 32 * 1024 * 1024


class Link:
    """What one process keeps during one run of a script."""

    def __init__(self) -> None:
        self.functions: dict[str, Any] = {}
        self._idle: list[socket.socket] = []
        self._places = threading.Semaphore(MAX_CONNECTIONS)

    def ask(self, **request: Any) -> Any:
        text = json.dumps(request, default=_jsonable, ensure_ascii=False, allow_nan=False)
        data = text.encode()
        if len(data) > _MAX_REQUEST_BYTES:
            raise ValueError("A call can take at most 8 MiB of arguments and 16 MiB of files.")
        with self._places:
            connection = self._connection()
            try:
                connection.sendall(len(data).to_bytes(4, "big") + data)
                reply = _receive(connection, int.from_bytes(_receive(connection, 4), "big"))
            except BaseException:
                connection.close()
                raise
            self._idle.append(connection)
        return json.loads(reply)

    def _connection(self) -> socket.socket:
        try:
            return self._idle.pop()
        except IndexError:
            connection = socket.socket()
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect(("127.0.0.1", int(os.environ["TOOLCELL_SCRIPT_PORT"])))
            return connection


_links: dict[tuple[int, str], Link] = {}


def current_link() -> Link:
    """A forked process, and a workspace's next script, each get a new one."""
    key = os.getpid(), current_call().call_id
    for earlier in set(_links) - {key}:
        _links.pop(earlier, None)
    return _links.get(key) or _links.setdefault(key, Link())


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (chunk := connection.recv(min(size - len(data), 1 << 20))):
            raise ConnectionError("Tools can be called only while run_script is running.")
        data += chunk
    return data


def _jsonable(value: Any) -> object:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "isoformat"):  # Dates and times, including pandas'.
        return value.isoformat()
    if hasattr(value, "tolist"):  # numpy's numbers and arrays, and pandas' series.
        return value.tolist()
    if isinstance(value, os.PathLike) or type(value).__name__ in ("UUID", "Decimal"):
        return str(value)
    raise TypeError(f"An argument of type {type(value).__name__} cannot be sent as JSON.")
