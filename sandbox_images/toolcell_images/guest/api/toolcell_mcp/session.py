"""The client's side of MCP: the handshake, requests, and answers to the server's own requests.

It speaks the revisions that begin with `initialize`, and the stateless one that replaced them.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

from toolcell_tool import ToolError

from .transport import ConnectionLost, Json, Transport

# The first is asked for, and a server may answer with any.
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05", "2024-10-07")
STATELESS_VERSION = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
METHOD_NOT_FOUND = -32601
INTERNAL_ERROR = -32603
MAX_TOOLS = 1000

_CLIENT = {"name": "toolcell", "version": "1"}
_STATELESS_META = {
    VERSION_KEY: STATELESS_VERSION,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": _CLIENT,
}
# The client declares no capability, but servers ask anyway. No person or model is there to reply.
_ANSWERS: dict[str, Json] = {
    "ping": {},
    "roots/list": {"roots": [{"uri": "file:///tmp/work", "name": "work"}]},
    "elicitation/create": {"action": "decline"},
}
_MAX_INPUT_ROUNDS = 10


class ServerError(ToolError):
    """The server answered a request with an error. The session goes on."""


class NoAnswer(ToolError):
    """The server did not answer in time."""


class Session:
    """One conversation with a server, with one request in flight at a time."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.stateless = False
        self.tools_changed = False
        """Whether the server has announced a change since its tools were last listed."""
        self._ids = itertools.count(1)

    def open(self, deadline: float, *, stateless: bool) -> None:
        """Tries the kind of protocol that `stateless` names first, and then the other."""
        try:
            self._handshake(deadline, stateless)
        except ServerError as first:
            try:
                self._handshake(deadline, not stateless)
            except ServerError:
                raise first from None

    def _handshake(self, deadline: float, stateless: bool) -> None:
        self.stateless = stateless
        if stateless:
            offer = self._request("server/discover", {}, deadline)
            if STATELESS_VERSION not in part(offer, "supportedVersions", list):
                raise ServerError(f"The MCP server does not speak protocol {STATELESS_VERSION}.")
            return
        hello = {
            "protocolVersion": HANDSHAKE_VERSIONS[0],
            "capabilities": {},
            "clientInfo": _CLIENT,
        }
        version = self._request("initialize", hello, deadline).get("protocolVersion")
        if version not in HANDSHAKE_VERSIONS:
            known = ", ".join((STATELESS_VERSION, *HANDSHAKE_VERSIONS))
            raise ServerError(
                f"The MCP server speaks protocol {version!r:.40}, and Toolcell speaks only {known}."
            )
        self._send(method="notifications/initialized")

    def list_tools(self, deadline: float) -> dict[str, Json]:
        self.tools_changed = False
        tools: dict[str, Json] = {}
        params: Json = {}
        while True:
            page = self._request("tools/list", params, deadline)
            for tool in part(page, "tools", list):
                if isinstance(tool, dict) and isinstance(tool.get("name"), str):
                    tools[tool["name"]] = tool
            if len(tools) > MAX_TOOLS:
                raise ServerError(f"The MCP server has over {MAX_TOOLS} tools.")
            cursor = page.get("nextCursor")
            # Only the stateless revision counts "" as a cursor. Older servers end a list with it.
            if cursor in (None, params.get("cursor")) or not (cursor or self.stateless):
                return tools
            params = {"cursor": cursor}

    def call_tool(
        self, name: str, arguments: Json, meta: Json, on_progress: Callable[[Json], None]
    ) -> Json:
        """Waits until the server answers, or until the runtime stops the call."""
        params = first = {"name": name, "arguments": arguments, "_meta": meta}
        for _ in range(_MAX_INPUT_ROUNDS):
            result = self._request("tools/call", params, time.time() + 86_400, on_progress)
            if result.get("resultType") != "input_required":
                return result
            params = first | _inputs_for(result)
        raise ServerError("The MCP server keeps asking for input that Toolcell cannot give.")

    def _request(
        self,
        method: str,
        params: Json,
        deadline: float,
        on_progress: Callable[[Json], None] | None = None,
    ) -> Json:
        request_id = next(self._ids)
        meta = params.get("_meta", {}) | (_STATELESS_META if self.stateless else {})
        if on_progress:
            meta["progressToken"] = request_id
        self._send(id=request_id, method=method, params=params | ({"_meta": meta} if meta else {}))
        try:
            while (message := self.transport.receive(deadline)) is not None:
                if "method" in message:
                    self._handle(message, request_id, on_progress)
                # An error has no id if the server could not read the request.
                elif message.get("id") in (request_id, None):
                    return _result_of(method, message)
        except KeyboardInterrupt:  # The runtime is stopping a call in a workspace.
            if method != "initialize":  # MCP forbids cancelling it.
                with contextlib.suppress(ConnectionLost):
                    self._send(method="notifications/cancelled", params={"requestId": request_id})
            raise
        raise NoAnswer(f"The MCP server did not answer {method} in time.")

    def _handle(
        self, message: Json, request_id: int, on_progress: Callable[[Json], None] | None
    ) -> None:
        """Handles a request or a notification from the server."""
        method, params = str(message["method"]), message.get("params")
        if "id" in message:
            if method in _ANSWERS:
                self._send(id=message["id"], result=_ANSWERS[method])
            else:
                refusal = {
                    "code": METHOD_NOT_FOUND,
                    "message": f"Toolcell does not offer {method}.",
                }
                self._send(id=message["id"], error=refusal)
        elif method == "notifications/tools/list_changed":
            self.tools_changed = True
        elif on_progress and isinstance(params, dict) and params.get("progressToken") == request_id:
            on_progress(params)

    def _send(self, **fields: object) -> None:
        self.transport.send({"jsonrpc": "2.0", **fields})


def part(result: Json, key: str, kind: type) -> Any:
    """A list or an object in a server's result. It is empty if the server left it out."""
    value = kind() if result.get(key) is None else result[key]
    if not isinstance(value, kind):
        raise ServerError(f"The MCP server sent a result whose `{key}` has the wrong type.")
    return value


def _result_of(method: str, answer: Json) -> Json:
    result, error = answer.get("result"), answer.get("error")
    if isinstance(result, dict):
        kind = result.get("resultType") or "complete"
        if kind == "complete" or (kind == "input_required" and method == "tools/call"):
            return result
        raise ServerError(f"The MCP server's answer to {method} has the unknown type {kind!r:.40}.")
    if isinstance(error, dict):
        raise ServerError(f"The MCP server refused {method}: {error.get('message')}")
    raise ServerError(f"The MCP server's answer to {method} has no result.")


def _inputs_for(result: Json) -> Json:
    """What to add to a call that a stateless server has sent back with requests of its own."""
    responses = {}
    for key, request in part(result, "inputRequests", dict).items():
        method = str(request.get("method") if isinstance(request, dict) else request)
        if method not in _ANSWERS:
            raise ServerError(f"The MCP server needs {method}, which Toolcell does not offer.")
        responses[key] = _ANSWERS[method]
    inputs = {"inputResponses": responses or None, "requestState": result.get("requestState")}
    return {key: value for key, value in inputs.items() if value is not None}
