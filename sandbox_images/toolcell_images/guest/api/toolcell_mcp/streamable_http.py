"""Reaches a remote server over Streamable HTTP, through the broker, which adds the credential."""

from __future__ import annotations

import base64
import contextlib
import http.client
import json
import queue
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from .session import INTERNAL_ERROR, VERSION_KEY
from .transport import (
    MAX_MESSAGE_BYTES,
    ConnectionLost,
    Json,
    SessionExpired,
    messages_in,
    too_large,
)

_SHORT_WAIT_SECONDS = 2
_BODY_CHARACTERS_IN_ERROR = 500


class HttpTransport:
    """Sends each message in a POST. A thread reads each response into one queue.

    No connection stays open between calls.
    """

    def __init__(self, url: str, definitions: Iterable[Json]) -> None:
        """`definitions` are the server's tools, whose schemas may ask for headers."""
        parts = urlsplit(url)
        self._address, self._path = parts.netloc, parts.path or "/"
        self._schemas = {tool["name"]: tool.get("inputSchema") for tool in definitions}
        self._session_headers: dict[str, str] = {}
        self._received: queue.SimpleQueue[Json | ConnectionLost] = queue.SimpleQueue()
        self._sockets: list[socket.socket] = []

    def send(self, message: Json) -> None:
        answered = self._request("POST", message)
        # The next message must not overtake a notification, such as `initialized`.
        if "id" not in message:
            answered.wait(_SHORT_WAIT_SECONDS)

    def receive(self, deadline: float) -> Json | None:
        try:
            received = self._received.get(timeout=max(deadline - time.time(), 0))
        except queue.Empty:
            return None
        if isinstance(received, ConnectionLost):
            raise received
        return received

    def begin_call(self) -> None:
        # A server with sessions may send its own requests on this stream, and wait for answers.
        if "Mcp-Session-Id" in self._session_headers:
            self._request("GET").wait(_SHORT_WAIT_SECONDS)

    def end_call(self) -> None:
        # The threads keep the old queue, so what they report from now on is dropped.
        self._received = queue.SimpleQueue()
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if "Mcp-Session-Id" in self._session_headers:
            with contextlib.suppress(ConnectionLost):
                self._request("DELETE").wait(_SHORT_WAIT_SECONDS)
        self.end_call()

    def _request(self, method: str, message: Json | None = None) -> threading.Event:
        """Sends a request. The event is set when its response begins."""
        headers = {"Accept": "application/json, text/event-stream", **self._session_headers}
        if message:
            headers |= {"Content-Type": "application/json", **self._routing_headers(message)}
        connection = http.client.HTTPConnection(self._address)
        body = json.dumps(message, separators=(",", ":")).encode() if message else None
        try:
            connection.connect()
        except OSError as error:
            raise ConnectionLost(f"The MCP server cannot be reached: {error}.") from None
        self._sockets.append(connection.sock)
        # A server may refuse a request before it has read it all, and its response says why.
        with contextlib.suppress(OSError):
            connection.request(method, self._path, body, headers)
        answered, received = threading.Event(), self._received
        request = message if message and "method" in message and "id" in message else None

        def read() -> None:
            try:
                response = connection.getresponse()
                answered.set()
                for each in self._messages(response, request):
                    received.put(each)
            except (OSError, ValueError, RecursionError, http.client.HTTPException) as error:
                if request:
                    received.put(ConnectionLost(f"The MCP server's response broke off: {error}."))
            except ConnectionLost as error:
                received.put(error)
            finally:
                answered.set()

        threading.Thread(target=read, daemon=True).start()
        return answered

    def _messages(self, response: http.client.HTTPResponse, request: Json | None) -> Iterator[Json]:
        """What a response holds, up to and including the answer to `request`."""
        is_stream = response.headers.get_content_type() == "text/event-stream"
        if request and response.status >= 300:
            yield self._refusal(response, request)
            return
        if not (request or is_stream):
            return
        for data in events(response) if is_stream else [_read_body(response)]:
            for message in messages_in(json.loads(data)):
                is_answer = request and message.get("id") == request["id"]
                is_answer = is_answer and "method" not in message
                if request and is_answer and request["method"] == "initialize":
                    self._remember_session(response, message.get("result"))
                yield message
                if is_answer:
                    return
        if request:
            raise ConnectionLost("The MCP server's response ended with no answer.")

    def _remember_session(self, response: http.client.HTTPResponse, result: object) -> None:
        if session := response.getheader("Mcp-Session-Id"):
            self._session_headers["Mcp-Session-Id"] = session
        if isinstance(result, dict) and "protocolVersion" in result:
            self._session_headers["MCP-Protocol-Version"] = str(result["protocolVersion"])

    def _refusal(self, response: http.client.HTTPResponse, request: Json) -> Json:
        """An HTTP error as the JSON-RPC error that answers `request`."""
        if response.status == 404 and self._session_headers.pop("Mcp-Session-Id", None):
            raise SessionExpired("The MCP server has ended its session.")
        text = _read_body(response).decode(errors="replace").strip()[:_BODY_CHARACTERS_IN_ERROR]
        problem = f"HTTP {response.status} {response.reason}. {text}".strip()
        if response.status < 400:
            problem += f" It redirects to {response.getheader('Location')}: import that URL."
        elif response.status == 401:
            problem += " Check the credential that its upstream holds in toolcell.toml."
        error = {"code": INTERNAL_ERROR, "message": problem}
        return {"jsonrpc": "2.0", "id": request["id"], "error": error}

    def _routing_headers(self, message: Json) -> dict[str, str]:
        """The parts of a request that the stateless protocol repeats in headers."""
        params = message.get("params", {})
        if not (version := params.get("_meta", {}).get(VERSION_KEY)):
            return {}
        headers = {"MCP-Protocol-Version": version, "Mcp-Method": message["method"]}
        if message["method"] == "tools/call":
            headers["Mcp-Name"] = _header_value(params["name"])
            headers |= _parameter_headers(self._schemas.get(params["name"]), params["arguments"])
        return headers


def events(response: http.client.HTTPResponse) -> Iterator[bytes]:
    """The data of each server-sent event that has any."""
    data = bytearray()
    while line := response.readline(MAX_MESSAGE_BYTES + 1):
        if len(data) + len(line) > MAX_MESSAGE_BYTES:
            raise too_large()
        if line.startswith(b"data:"):
            data += line[5:]
        elif not line.strip():
            if data.strip():
                yield bytes(data)
            data.clear()


def _read_body(response: http.client.HTTPResponse) -> bytes:
    body = response.read(MAX_MESSAGE_BYTES + 1)
    if len(body) > MAX_MESSAGE_BYTES:
        raise too_large()
    return body


def _parameter_headers(schema: object, value: object) -> Iterator[tuple[str, str]]:
    """A header for each argument whose schema has `x-mcp-header`."""
    if not isinstance(schema, dict):
        return
    if isinstance(value, dict):
        for name, property_schema in schema.get("properties", {}).items():
            yield from _parameter_headers(property_schema, value.get(name))
    elif "x-mcp-header" in schema and isinstance(value, str | int):
        text = value if isinstance(value, str) else json.dumps(value)
        yield f"Mcp-Param-{schema['x-mcp-header']}", _header_value(text)


def _header_value(text: str) -> str:
    is_plain = text.isascii() and text.isprintable() and text == text.strip()
    if is_plain and not text.startswith("=?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
