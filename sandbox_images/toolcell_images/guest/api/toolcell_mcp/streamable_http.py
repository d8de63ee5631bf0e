"""Reaches a remote server over Streamable HTTP, through the broker, which adds the credential."""

from __future__ import annotations

import base64
import contextlib
import http.client
import io
import json
import queue
import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from .session import HANDSHAKE_VERSIONS, INTERNAL_ERROR, VERSION_KEY, ServerError, part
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
_MIN_RETRY_SECONDS = 0.1
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class _StreamPosition:
    """Where a stream of events stopped, and how long the server wants before it is resumed."""

    event_id = ""
    retry_seconds = 1.0


class _Request:
    """One HTTP request's connection, which either the caller or the reading thread may close."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.connect()
        self.answered = threading.Event()
        """Set when the response begins."""
        self.closed = False

    def connect(self) -> None:
        self.connection = http.client.HTTPConnection(self._address)
        try:
            self.connection.connect()
        except OSError as error:
            raise ConnectionLost(f"The MCP server cannot be reached: {error}.") from None
        self._socket = self.connection.sock

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)


class HttpTransport:
    """Sends each message in a POST. A thread reads each response into one queue.

    A POST's connection ends with its call. A session's GET stream stays open until `close`.
    """

    def __init__(self, url: str, definitions: Iterable[Json]) -> None:
        """`definitions` are the server's tools, whose schemas may ask for headers."""
        parts = urlsplit(url)
        self._address, self._path = parts.netloc, parts.path or "/"
        self._schemas = {tool["name"]: tool.get("inputSchema") for tool in definitions}
        self._session_headers: dict[str, str] = {}
        self._received: queue.SimpleQueue[Json | ConnectionLost] = queue.SimpleQueue()
        self._requests: list[_Request] = []
        self._listener: _Request | None = None

    def send(self, message: Json) -> None:
        # In the stateless revision, it is `end_call` that cancels a request, by hanging up.
        if message.get("method") == "notifications/cancelled" and not self._session_headers:
            return
        self._requests.append(request := self._start("POST", message))
        # The next message must not overtake a notification, such as `initialized`.
        if "id" not in message:
            request.answered.wait(_SHORT_WAIT_SECONDS)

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
        is_listening = self._listener and not self._listener.closed
        if "Mcp-Session-Id" in self._session_headers and not is_listening:
            self._listener = self._start("GET")
            self._listener.answered.wait(_SHORT_WAIT_SECONDS)

    def end_call(self) -> None:
        while self._requests:
            self._requests.pop().close()

    def close(self) -> None:
        if "Mcp-Session-Id" in self._session_headers:
            with contextlib.suppress(ConnectionLost):
                self._requests.append(request := self._start("DELETE"))
                request.answered.wait(_SHORT_WAIT_SECONDS)
        if self._listener:
            self._listener.close()
        self.end_call()

    def _start(self, method: str, message: Json | None = None) -> _Request:
        headers = {"Accept": "application/json, text/event-stream", **self._session_headers}
        if message:
            headers |= {"Content-Type": "application/json", **self._routing_headers(message)}
        body = json.dumps(message, separators=(",", ":")).encode() if message else None
        request = _Request(self._address)
        # A server may refuse a request before it has read it all, and its response says why.
        with contextlib.suppress(OSError):
            request.connection.request(method, self._path, body, headers)
        question = message if message and "method" in message and "id" in message else None
        threading.Thread(target=self._read, args=(request, question), daemon=True).start()
        return request

    def _read(self, request: _Request, question: Json | None) -> None:
        try:
            position = _StreamPosition()
            with request.connection.getresponse() as response:
                request.answered.set()
                if question and response.status >= 300:
                    self._received.put(self._refusal(response, question))
                    return
                session = response.getheader("Mcp-Session-Id")
                if session and question and question["method"] == "initialize":
                    self._session_headers["Mcp-Session-Id"] = session
                is_answered = self._pass_on(response, question, position)
            while question and not is_answered and not request.closed:
                is_answered = self._resume(request, question, position)
        except ConnectionLost as error:
            if not request.closed:
                self._received.put(error)
        except (OSError, ValueError, RecursionError, http.client.HTTPException) as error:
            if question and not request.closed:
                self._received.put(ConnectionLost(f"The MCP server's response broke off: {error}."))
        finally:
            request.close()
            request.answered.set()

    def _pass_on(
        self, response: http.client.HTTPResponse, question: Json | None, position: _StreamPosition
    ) -> bool:
        """Queues a response's messages up to the answer to `question`. Says whether that came."""
        is_stream = response.headers.get_content_type() == "text/event-stream"
        if not (question or is_stream):
            return False
        for data in _events(response, position) if is_stream else [_read_body(response)]:
            for message in messages_in(json.loads(data)):
                is_answer = question and message.get("id") in (question["id"], None)
                is_answer = is_answer and "method" not in message
                if question and is_answer and question["method"] == "initialize":
                    self._remember_version(message.get("result"))
                self._received.put(message)
                if is_answer:
                    return True
        return False

    def _resume(self, request: _Request, question: Json, position: _StreamPosition) -> bool:
        """A server may close a stream before it answers, and leave the client to fetch the rest."""
        if not position.event_id:
            raise ConnectionLost("The MCP server's response ended with no answer.")
        request.connection.close()
        time.sleep(max(position.retry_seconds, _MIN_RETRY_SECONDS))
        if not request.closed:
            request.connect()
        if request.closed:  # The call may also have ended during `connect`.
            return False
        headers = {"Accept": "text/event-stream", "Last-Event-ID": position.event_id}
        request.connection.request("GET", self._path, None, headers | self._session_headers)
        with request.connection.getresponse() as response:
            if response.status >= 300:  # Never SessionExpired, which would repeat the call.
                raise ConnectionLost(
                    "The MCP server's response ended with no answer, and could not be resumed "
                    f"(HTTP {response.status}). The request may have run."
                )
            return self._pass_on(response, question, position)

    def _remember_version(self, result: object) -> None:
        if isinstance(result, dict) and result.get("protocolVersion") in HANDSHAKE_VERSIONS:
            self._session_headers["MCP-Protocol-Version"] = result["protocolVersion"]

    def _refusal(self, response: http.client.HTTPResponse, request: Json) -> Json:
        """An HTTP error as the JSON-RPC error that answers `request`."""
        if response.status == 404 and self._session_headers.pop("Mcp-Session-Id", None):  # type: ignore[arg-type]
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


def _events(response: http.client.HTTPResponse, position: _StreamPosition) -> Iterator[str]:
    """The data of each server-sent event that holds a message, until the stream ends or breaks."""
    lines = io.TextIOWrapper(response, "utf-8-sig", "replace")
    data, kind, event_id = io.StringIO(), "", position.event_id
    with contextlib.suppress(OSError, http.client.IncompleteRead):
        while line := lines.readline(MAX_MESSAGE_BYTES + 1):
            if data.tell() + len(line) > MAX_MESSAGE_BYTES:
                raise too_large()
            field, _, value = line.removesuffix("\n").partition(":")
            value = value.removeprefix(" ")
            if field == "data":
                data.write(f"{value}\n")
            elif field == "event":
                kind = value
            elif field == "id" and "\0" not in value:
                event_id = value.encode().decode("latin-1")  # so that UTF-8 is sent back
            elif field == "retry" and value.isdecimal():
                position.retry_seconds = int(value[:10]) / 1000
            elif line == "\n":
                position.event_id = event_id
                if kind in ("", "message") and (text := data.getvalue().strip()):
                    yield text
                data, kind = io.StringIO(), ""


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
        for name, property_schema in part(schema, "properties", dict).items():
            yield from _parameter_headers(property_schema, value.get(name))
    elif "x-mcp-header" in schema and isinstance(value, str | int | float):
        if not _HEADER_NAME.fullmatch(header := str(schema["x-mcp-header"])):
            raise ServerError(f"The tool's x-mcp-header {header!r:.80} is not a header's name.")
        text = value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
        yield f"Mcp-Param-{header}", _header_value(text)


def _header_value(text: str) -> str:
    is_plain = text.isascii() and text.isprintable() and text == text.strip()
    if is_plain and not text.startswith("=?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
