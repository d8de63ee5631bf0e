"""What a session needs from its connection to a server."""

from __future__ import annotations

from typing import Any, Protocol

from toolcell_tool import ToolError

Json = dict[str, Any]

# A result may be 8 MiB, and JSON's escapes can triple that.
MAX_MESSAGE_BYTES = 32 * 1024 * 1024


class ConnectionLost(ToolError):
    """The server exited or cannot be reached, so the session is over."""


class SessionExpired(ConnectionLost):
    """A remote server has forgotten the session, and did not run the request."""


class Transport(Protocol):
    def send(self, message: Json) -> None: ...

    def receive(self, deadline: float) -> Json | None:
        """The server's next message, or None at the deadline. Raises ConnectionLost."""

    def begin_call(self) -> None:
        """Called before a tool call is sent."""

    def end_call(self) -> None:
        """Called after a tool call, however it ended."""

    def close(self) -> None: ...


def messages_in(value: object) -> list[Json]:
    """The JSON-RPC messages in a parsed line or body, which older servers may batch."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict) and "jsonrpc" in item]


def too_large() -> ConnectionLost:
    return ConnectionLost(f"The MCP server sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB.")
