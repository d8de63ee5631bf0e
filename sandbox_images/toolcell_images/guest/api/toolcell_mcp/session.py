"""The client's side of MCP: the handshake, requests, and answers to the server's own requests.

It speaks the revisions that begin with `initialize`, and the stateless one that replaced them.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable

from toolcell_tool import ToolError

from .transport import ConnectionLost, Json, Transport

HANDSHAKE_VERSION = "2025-11-25"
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
            if STATELESS_VERSION not in offer.get("supportedVersions", ()):
                raise ServerError(f"The MCP server does not speak protocol {STATELESS_VERSION}.")
            return
        hello = {"protocolVersion": HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": _CLIENT}
        self._request("initialize", hello, deadline)
        self._send(method="notifications/initialized")

    def list_tools(self, deadline: float) -> dict[str, Json]:
        self.tools_changed = False
        tools: dict[str, Json] = {}
        params: Json = {}
        while True:
            page = self._request("tools/list", params, deadline)
            for tool in page.get("tools") or ():
                if isinstance(tool, dict) and isinstance(tool.get("name"), str):
                    tools[tool["name"]] = tool
            if len(tools) > MAX_TOOLS:
                raise ServerError(f"The MCP server has over {MAX_TOOLS} tools.")
            if not (cursor := page.get("nextCursor")):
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
        method, params = str(message["method"]), message.get("params") or {}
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
        elif on_progress and params.get("progressToken") == request_id:
            on_progress(params)

    def _send(self, **fields: object) -> None:
        self.transport.send({"jsonrpc": "2.0", **fields})


def _result_of(method: str, answer: Json) -> Json:
    result, error = answer.get("result"), answer.get("error")
    if isinstance(result, dict):
        return result
    if isinstance(error, dict):
        raise ServerError(f"The MCP server refused {method}: {error.get('message')}")
    raise ServerError(f"The MCP server's answer to {method} has no result.")


def _inputs_for(result: Json) -> Json:
    """What to add to a call that a stateless server has sent back with requests of its own."""
    responses = {}
    for key, request in (result.get("inputRequests") or {}).items():
        if (method := request.get("method")) not in _ANSWERS:
            raise ServerError(f"The MCP server needs {method}, which Toolcell does not offer.")
        responses[key] = _ANSWERS[method]
    inputs = {"inputResponses": responses or None, "requestState": result.get("requestState")}
    return {key: value for key, value in inputs.items() if value is not None}
