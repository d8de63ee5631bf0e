"""The outbound connections of a workspace, which can begin and end outside any call."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from copy import deepcopy
from dataclasses import dataclass, field

from toolcell.v1 import call_pb2
from toolcell.v1.record_pb2 import HttpRequests
from toolcell_runtime.contracts.validation.redaction import replace
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import SCRIPT_PORT
from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.egress.request_log import RequestLog
from toolcell_runtime.sandbox import Tunnel
from toolcell_runtime.store.ledger.redaction import redact_requests

log = logging.getLogger(__name__)

# A command's connections close a moment after it ends, and its record should have them whole.
_SETTLE_SECONDS = 0.02
_RECORD_SECONDS = 1.0
_MAX_HIDDEN = 200

_Serve = Callable[[int, Tunnel], Awaitable[None]]
_Record = Callable[[list[call_pb2.Connection], HttpRequests], Awaitable[None]]


@dataclass(eq=False)
class _BrokerUse:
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
    """Gives each connection and request to the newest running call, or else to the workspace.

    One that has not ended within a call is passed to `record` once it has.
    """

    def __init__(self, background: Broker, record: _Record) -> None:
        self._hidden: deque[set[str]] = deque(maxlen=_MAX_HIDDEN)
        self._record = record
        self._background = _BrokerUse(background)
        self._calls: list[_BrokerUse] = []
        self._outside_calls = {self._background}
        self._recording: asyncio.Task[None] | None = None

    @property
    def hidden(self) -> set[str]:
        """The sensitive values of its latest calls, which a process may use at any later time."""
        return set().union(*self._hidden)

    def hide(self, spellings: set[str]) -> None:
        if spellings and spellings not in self._hidden:
            self._hidden.append(spellings)

    def replace_background(self, broker: Broker) -> None:
        """For when a secret or a certificate has been replaced."""
        earlier, self._background = self._background.broker.http, _BrokerUse(broker)
        broker.http.put_back(earlier.take_ended())
        broker.http.adopt(earlier.unfinished)
        self._outside_calls.add(self._background)

    async def serve(self, port: int, tunnel: Tunnel) -> None:
        if port == SCRIPT_PORT:  # Scripts take turns, so at most one is running.
            if script := next((each.script for each in self._calls if each.script), None):
                await script(port, tunnel)
            return
        use, task = (self._calls or [self._background])[-1], asyncio.current_task()
        assert task
        use.tunnels.add(task)
        self._start_recording()
        try:
            await use.broker.serve(port, tunnel, self._request_log)
        finally:
            use.tunnels.discard(task)

    @asynccontextmanager
    async def during_call(
        self, broker: Broker, redact: Callable[[str], str], script: _Serve | None = None
    ) -> AsyncIterator[None]:
        self._calls.append(use := _BrokerUse(broker, redact, script))
        try:
            yield
            await asyncio.sleep(0)  # A tunnel that has just opened takes its first step.
        finally:
            self._calls.remove(use)
            self._background.broker.http.adopt(broker.http.unfinished)
            if use.tunnels:
                await self._settle(use)

    async def flush(self) -> None:
        """Record all that has ended. If the ledger fails, a later flush does."""
        due = {use: use.ended() - use.recorded for use in self._outside_calls}
        hidden, http = self.hidden, self._background.broker.http.take_ended()
        redact_requests(redacted := deepcopy(http), hidden)
        connections = [_redacted(each, n, hidden) for each in due for n in sorted(due[each])]
        for use, numbers in due.items():
            use.recorded |= numbers
        try:
            if connections or http.requests or http.omitted:
                await self._record(connections, redacted)
        except RequestError as error:
            log.error("A workspace's connections are not recorded yet: %s", error)
            for use, numbers in due.items():
                use.recorded -= numbers
            self._background.broker.http.put_back(http)
        self._outside_calls = {self._background, *filter(_has_work, self._outside_calls)}

    def _request_log(self) -> RequestLog:
        return (self._calls or [self._background])[-1].broker.http

    async def _settle(self, use: _BrokerUse) -> None:
        try:
            await asyncio.wait(use.tunnels, timeout=_SETTLE_SECONDS)
        finally:
            use.recorded = use.ended()
            self._outside_calls.add(use)
            self._start_recording()
        if len(use.recorded) == len(use.broker.connections):
            # What is left are idle HTTP connections, whose next request belongs to another call.
            for task in use.tunnels:
                task.cancel()

    def _start_recording(self) -> None:
        if not self._recording or self._recording.done():
            self._recording = asyncio.create_task(self._keep_recording())

    async def _keep_recording(self) -> None:
        while True:
            await asyncio.sleep(_RECORD_SECONDS)
            await self.flush()
            if self._background.broker.http.empty and not any(map(_has_work, self._outside_calls)):
                return


def _has_work(use: _BrokerUse) -> bool:
    return bool(use.tunnels or use.ended() - use.recorded)


def _redacted(use: _BrokerUse, number: int, hidden: set[str]) -> call_pb2.Connection:
    connection = call_pb2.Connection()
    connection.CopyFrom(use.broker.connections[number])
    connection.host = replace(use.redact(connection.host), hidden)
    connection.reason = replace(use.redact(connection.reason), hidden)
    return connection
