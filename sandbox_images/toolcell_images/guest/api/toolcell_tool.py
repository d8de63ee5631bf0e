"""What a tool's handler can import from Toolcell."""

from __future__ import annotations

import os

__all__ = ["Call", "ToolError", "current_call", "local_port", "upstream_url"]


class ToolError(Exception):
    """Fails the call with a message meant for the model.

    `transient` says that trying again may work. The operator decides whether it is tried.
    """

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class Call:
    """The call in progress. Outside one, each field is empty."""

    call_id = ""
    tool = ""
    """The name of the tool that was called, for a handler that serves several."""
    caller = ""
    end_user = ""
    traceparent = ""
    """The W3C trace context."""
    deadline = float("inf")
    """When the call is stopped, on the clock of time.time()."""
    in_workspace = False
    """Whether this process is kept for another call."""

    def __init__(self) -> None:
        self.secrets: dict[str, str] = {}
        """Those that the operator lets this tool hold, by name."""


_current = Call()


def current_call() -> Call:
    return _current


def upstream_url(name: str) -> str:
    """The base URL of a granted upstream. The broker adds its secret."""
    return _granted("UPSTREAM", name)


def local_port(host: str, port: int) -> int:
    """The port on 127.0.0.1 that leads to a granted host and port."""
    return int(_granted("PORT", f"{host}:{port}"))


def _granted(kind: str, name: str) -> str:
    suffix = "".join(c if c.isascii() and c.isalnum() else "_" for c in name).upper()
    if value := os.environ.get(f"TOOLCELL_{kind}_{suffix}"):
        return value
    raise ToolError(f"{name} is not granted to this tool.")
