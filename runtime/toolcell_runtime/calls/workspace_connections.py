"""The outbound connections of a workspace, which can begin and end outside any call."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from toolcell.v1 import call_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import SCRIPT_PORT
from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.sandbox import Tunnel

log = logging.getLogger(__name__)

# A command's connections close a moment after it ends, and its record should have them whole.
_SETTLE_SECONDS = 0.02
_RECORD_SECONDS = 1.0

_Serve = Callable[[int, Tunnel], Awaitable[None]]


@dataclass(eq=False)
class _Account:
    """One broker: its open tunnels, and which of its connections are in the ledger."""

    broker: Broker
    redact: Callable[[str], str] = str
    script: _Serve | None = None
    """If the call is a script: what serves its requests to call tools."""
    tunnels: set[asyncio.Task[None]] = field(default_factory=set)
    recorded: set[int] = field(default_factory=set)

    def ended(self) -> set[int]:
        return {n for n, each in enumerate(self.broker.connections) if each.end_unix_nano}


class WorkspaceConnections:
    """Gives each connection to the newest running call, or to the workspace if none runs.

    A connection that has not ended within a call is passed to `record` once it has.
    """

    def __init__(
        self, background: Broker, record: Callable[[list[call_pb2.Connection]], Awaitable[None]]
    ) -> None:
        self._record = record
        self._background = _Account(background)
        self._calls: list[_Account] = []
        self._outside_calls = {self._background}
        self._recording: asyncio.Task[None] | None = None

    def replace_background(self, broker: Broker) -> None:
        """For when a secret or a certificate has been replaced."""
        self._background = _Account(broker)
        self._outside_calls.add(self._background)

    async def serve(self, port: int, tunnel: Tunnel) -> None:
        if port == SCRIPT_PORT:  # Scripts take turns, so at most one is running.
            if script := next((each.script for each in self._calls if each.script), None):
                await script(port, tunnel)
            return
        account, task = (self._calls or [self._background])[-1], asyncio.current_task()
        assert task
        account.tunnels.add(task)
        self._start_recording()
        try:
            await account.broker.serve(port, tunnel)
        finally:
            account.tunnels.discard(task)

    @asynccontextmanager
    async def during_call(
        self, broker: Broker, redact: Callable[[str], str], script: _Serve | None = None
    ) -> AsyncIterator[None]:
        self._calls.append(account := _Account(broker, redact, script))
        try:
            yield
            await asyncio.sleep(0)  # A tunnel that has just opened takes its first step.
        finally:
            self._calls.remove(account)
            if account.tunnels:
                await self._settle(account)

    async def flush(self) -> None:
        """Record every connection that has ended. If the ledger fails, a later flush does."""
        due = {account: account.ended() - account.recorded for account in self._outside_calls}
        connections = [_redacted(each, n) for each, numbers in due.items() for n in sorted(numbers)]
        for account, numbers in due.items():
            account.recorded |= numbers
        try:
            if connections:
                await self._record(connections)
        except RequestError as error:
            log.error("A workspace's connections are not recorded yet: %s", error)
            for account, numbers in due.items():
                account.recorded -= numbers
        self._outside_calls = {self._background, *filter(_has_work, self._outside_calls)}

    async def _settle(self, account: _Account) -> None:
        try:
            await asyncio.wait(account.tunnels, timeout=_SETTLE_SECONDS)
        finally:
            account.recorded = account.ended()
            self._outside_calls.add(account)
            self._start_recording()
        if len(account.recorded) == len(account.broker.connections):
            # What is left are idle HTTP connections, whose next request belongs to another call.
            for task in account.tunnels:
                task.cancel()

    def _start_recording(self) -> None:
        if not self._recording or self._recording.done():
            self._recording = asyncio.create_task(self._keep_recording())

    async def _keep_recording(self) -> None:
        while True:
            await asyncio.sleep(_RECORD_SECONDS)
            await self.flush()
            if not any(map(_has_work, self._outside_calls)):
                return


def _has_work(account: _Account) -> bool:
    return bool(account.tunnels or account.ended() - account.recorded)


def _redacted(account: _Account, number: int) -> call_pb2.Connection:
    connection = call_pb2.Connection()
    connection.CopyFrom(account.broker.connections[number])
    connection.host, connection.reason = map(account.redact, (connection.host, connection.reason))
    return connection
