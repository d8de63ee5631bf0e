"""Sends an MCP client's call: in its workspace if it has one, and with a server's progress."""

from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec

from toolcell import AsyncClient, Call, Dialect, Tool
from toolcell.requests import CallOptions
from toolcell.results import Output
from toolcell_orchestrator.servers.mcp.connections import Connection, Request

_STARTED_AGAIN = "The {} server was started again before this call, so its earlier state is gone."
_NEW_WORKSPACE = "The workspace had ended, so this call ran in a new one, without earlier files."


class _Progress(msgspec.Struct):
    """A line that the client in the sandbox prints for each of the server's notifications."""

    progress: float
    total: float | None = None
    message: str | None = None


@dataclass(frozen=True)
class OutgoingCall:
    request: Request
    client: AsyncClient
    tool: Tool
    arguments: str
    request_id: str | None

    async def run(self, connection: Connection) -> tuple[Call, list[str]]:
        """The call, and any sentences to add to its result."""
        if (key := await connection.key_of(self.client, self.tool)) is None:
            return await self._send(None), []
        call = await self._send_in(connection, key)
        # Desktop clients idle for longer than a workspace lasts. Nothing ran, so try a new one.
        if call.workspace_ended and not (call.attempts or self.request_id):
            note = _STARTED_AGAIN.format(self.tool.server) if self.tool.server else _NEW_WORKSPACE
            return await self._send_in(connection, key), [note]
        return call, []

    async def _send_in(self, connection: Connection, key: str) -> Call:
        workspace_id = await connection.id_for(self.client, key, self.tool)
        call = await self._send(workspace_id)
        if call.workspace_ended:
            connection.forget(workspace_id)
        return call

    async def _send(self, workspace_id: str | None) -> Call:
        options = CallOptions(
            dialect=Dialect.MCP, request_id=self.request_id, workspace=workspace_id
        )
        if not self.tool.server or "progress_token" not in (self.request.meta or {}):
            return await self.client.call(self.tool.name, self.arguments, **options)
        unfinished = b""
        async with aclosing(
            self.client.stream(self.tool.name, self.arguments, **options)
        ) as events:
            async for event in events:
                if isinstance(event, Call):
                    call = event
                elif isinstance(event, Output) and event.stream == "stdout":
                    *lines, unfinished = (unfinished + event.data).split(b"\n")
                    for line in lines:
                        await self._report(line)
        return call

    async def _report(self, line: bytes) -> None:
        with suppress(msgspec.DecodeError):
            step = msgspec.json.decode(line, type=_Progress)
            await self.request.session.report_progress(step.progress, step.total, step.message)
