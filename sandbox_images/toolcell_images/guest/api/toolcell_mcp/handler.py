"""Starts the server that the tool's folder describes, and passes each call to it.

server.json says how to reach the server, and tools.json holds the definitions that were accepted.
Progress, and any change in the server's tools, are reported as lines of JSON on stdout.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import sys
import time

from toolcell_tool import ToolError, current_call, upstream_url

from .drift import contract_of, differences
from .session import NoAnswer, ServerError, Session, part
from .stdio import StdioTransport
from .transport import ConnectionLost, Json, SessionExpired, Transport

# Giving up this long before the runtime does leaves time to say why.
_MARGIN_SECONDS = 1
_MAX_WARM_UP_SECONDS = 20
_UNTHROTTLED_REPORTS = 1000


class Server:
    """The sandbox's one server: started when first needed, and again if it is lost."""

    def __init__(self, settings: Json, accepted: dict[str, Json]) -> None:
        self._settings = settings
        self._accepted = accepted
        self._session: Session | None = None
        self._changed: dict[str, str] = {}
        self._unreported: dict[str, str] = {}
        self._warmed_up = False

    def warm_up(self) -> None:
        """Starts the server while the sandbox waits, if it can do without secrets and egress."""
        settings, first = self._settings, not self._warmed_up
        self._warmed_up = True
        if "upstream" in settings:
            from . import streamable_http  # noqa: F401
        elif first and not (settings.get("secrets") or settings.get("start_in_call")):
            # It may fail, or list other tools, for want of a network. The call then tries again.
            with contextlib.suppress(ToolError):
                self._start(min(_deadline(), time.time() + _MAX_WARM_UP_SECONDS))
            if self._changed:
                self.stop()

    def call(self, tool: str, arguments: Json) -> Json:
        was_running = self._session is not None
        try:
            try:
                return self._call(tool, arguments)
            except SessionExpired:
                self.stop()
                return self._call(tool, arguments)
        except ConnectionLost:
            self.stop()
            raise
        except KeyboardInterrupt:
            if not was_running:  # What a cancelled call started is killed with it.
                self.stop()
            raise
        finally:
            if self._session:
                self._session.transport.end_call()
            # Otherwise a remote server would keep the session. A local one ends with the sandbox.
            if "upstream" in self._settings and not current_call().in_workspace:
                self.stop()

    def _call(self, tool: str, arguments: Json) -> Json:
        session = self._session or self._start(_deadline())
        if session.tools_changed:
            self._changed = differences(self._accepted, session.list_tools(_deadline()))
        if self._unreported:
            print(json.dumps({"changed_tools": self._unreported}))
            self._unreported = {}
        if tool in self._changed:
            # Not in the error, which a model reads: the server's new text has not been reviewed.
            print(self._changed[tool], file=sys.stderr)
            raise ToolError(
                f"The MCP server's definition of {tool} differs from the accepted one, so it was "
                "not called. The diff is in this call's stderr. To review and accept the change, "
                "an operator runs `toolcell add mcp` for this server again."
            )
        session.transport.begin_call()
        traceparent = current_call().traceparent
        meta = {"traceparent": traceparent} if traceparent else {}
        return session.call_tool(self._accepted[tool]["name"], arguments, meta, _Progress().report)

    def connect(self, deadline: float) -> tuple[Session, dict[str, Json]]:
        """Starts or reaches the server, and returns the session with the tools that it lists."""
        session = Session(transport := self._transport())
        try:
            session.open(deadline, stateless=self._settings.get("stateless", False))
            return session, session.list_tools(deadline)
        except BaseException as error:
            log = transport.end_of_log() if isinstance(transport, StdioTransport) else ""
            transport.close()
            if isinstance(error, NoAnswer):
                raise NoAnswer(f"{error}{log}") from None
            raise

    def stop(self) -> None:
        if self._session:
            self._session.transport.close()
        self._session = None

    def _start(self, deadline: float) -> Session:
        # A caller's files may change what a local server lists, which says nothing to others.
        same_for_all = "upstream" in self._settings or not os.listdir()
        self._session, listed = self.connect(deadline)
        changed = differences(self._accepted, listed)
        # `_unreported` may hold what was found during warm-up, before any caller's files came.
        self._unreported = changed if same_for_all or changed == self._unreported else {}
        self._changed = changed
        return self._session

    def _transport(self) -> Transport:
        settings = self._settings
        if "upstream" in settings:
            from .streamable_http import HttpTransport

            url = upstream_url(settings["upstream"]) + settings.get("path", "")
            return HttpTransport(url, self._accepted.values())
        command = settings["command"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("TOOLCELL_SECRET_")}
        for variable, secret in settings.get("secrets", {}).items():
            environment[variable] = value = current_call().secrets[secret]
            command = [word.replace(f"${{{variable}}}", value) for word in command]
        return StdioTransport(command, environment, settings.get("folder", "."))


class _Progress:
    """Prints one call's progress. A flood is thinned, so that it cannot reach the output limit."""

    def __init__(self) -> None:
        self._count = 0
        self._last = 0.0

    def report(self, params: Json) -> None:
        self._count += 1
        if self._count <= _UNTHROTTLED_REPORTS or time.monotonic() > self._last + 1:
            self._last = time.monotonic()
            keys = ("progress", "total", "message")
            sys.stdout.write(json.dumps({key: params.get(key) for key in keys}) + "\n")


def call(arguments: Json) -> Json:
    """Calls the tool that the current call names, and returns its MCP result."""
    result = _server().call(current_call().tool, arguments)
    content = [_without_nulls(block) for block in part(result, "content", list)]
    structured = result.get("structuredContent")
    if result.get("isError"):
        texts = [str(block["text"]) for block in content if "text" in block]
        raise ToolError("\n".join(texts) or json.dumps(structured or "The tool failed."))
    return {"content": content} | ({} if structured is None else {"structuredContent": structured})


def discover(_: Json) -> Json:
    """Lists the server's tools, for `toolcell add mcp`."""
    session, listed = Server(_read("server.json"), {}).connect(_deadline())
    session.transport.close()
    shutil.rmtree(".", ignore_errors=True)  # What the server wrote as it started is of no use.
    return {"tools": [*map(contract_of, listed.values())], "stateless": session.stateless}


@functools.cache
def _server() -> Server:
    return Server(_read("server.json"), _read("tools.json"))


vars(call)["rehearse"] = lambda: _server().warm_up()


def _read(name: str) -> Json:
    with open(os.path.join(os.environ["TOOLCELL_TOOL_FOLDER"], name), "rb") as file:
        content: Json = json.load(file)
    return content


def _deadline() -> float:
    return current_call().deadline - _MARGIN_SECONDS


def _without_nulls(block: object) -> Json:
    """Some servers write null for the optional parts of a content block."""
    if not isinstance(block, dict):
        raise ServerError("The MCP server sent content that is not an object.")
    return {
        key: _without_nulls(value) if key == "resource" else value
        for key, value in block.items()
        if value is not None
    }
