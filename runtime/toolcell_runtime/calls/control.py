"""The one mutable part of a call in progress, and the exception that ends a call early."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.admission import Ticket
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.sandbox import Stream
from toolcell_runtime.telemetry import Timeline


class CallRejected(Exception):
    """The call stops here, with an outcome, before any tool code has run."""

    def __init__(self, outcome: call_pb2.Outcome.ValueType, error: str, **fields: Any) -> None:
        self.call = call_pb2.Call(outcome=outcome, error=error, **fields)


class OutputSink(Protocol):
    """Receives a call's id and output as they come, for a transport that streams them."""

    def started(self, call_id: str) -> None: ...

    def output(self, stream: Stream, data: bytes) -> None: ...


class CallControl:
    """Lets others follow and cancel a call while its own task runs it."""

    def __init__(
        self, request: CallRequest, timeline: Timeline, sink: OutputSink | None = None
    ) -> None:
        self.request = request
        """The checks replace it with what they find. It is recorded if the call ends early."""
        self.timeline = timeline
        self.sink = sink
        self.cancelled: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Its result is the reason."""
        self.recorded = asyncio.Event()
        """Set once the ledger says that the call runs."""
        self.ticket: Ticket | None = None
        """Its place in the queue, and then among the running calls."""
        self.script_ticket: Ticket | None = None
        """The ticket of the running script that made this call, if one did."""
        self.http: record_pb2.HttpRequests | None = None
        """The HTTP requests that the tool made. They go to the ledger, and not to the caller."""
        self.replying: asyncio.Task[Any] | None = None
        """The task that waits to send the caller its answer, if one does."""
        self.end_reply_turn: Callable[[], None] | None = None
        """Gives back the memory budget's turn for its result before the answer is sent."""
        self._waiting: asyncio.Task[Any] | None = None

    def cancel(self, reason: str) -> None:
        if not self.cancelled.done():
            self.cancelled.set_result(reason)
            if self._waiting:
                self._waiting.cancel()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks a wait that `cancel` ends with CallRejected. Other waits, such as writes, go on."""
        if not self.cancelled.done():
            task = self._waiting = asyncio.current_task()
            try:
                yield
                return
            except asyncio.CancelledError:
                if not (task and self.cancelled.done()):
                    raise
                task.uncancel()
            finally:
                self._waiting = None
        raise CallRejected(call_pb2.OUTCOME_CANCELLED, self.cancelled.result())
