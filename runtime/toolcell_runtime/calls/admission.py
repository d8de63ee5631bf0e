"""Decides whose call runs next, and refuses quickly when too many wait.

The rules:
- The memory limits of all running calls and open workspaces fit the budget, so that sandboxes
  cannot push the host into swap. One call may always run, however large.
- Of the calls that could run, the one whose caller has the fewest running goes first.
- A call that waits on a concurrency limit (its tool's, or its workspace's) delays no other call.
  One that waits for memory delays all later ones, or small calls would starve it.
- A full queue sheds the newest call of the caller with the most waiting.
- A running script lends its place to one of its calls at a time, and its ticket includes the memory
  for that call. So scripts finish even if they hold every place. Their calls are never shed.
"""

import asyncio
import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

from toolcell_runtime.calls.config import QueueConfig
from toolcell_runtime.core.errors import RequestError, overloaded
from toolcell_runtime.core.limits import MIB

MAX_QUEUED_BYTES = 1024 * MIB
_HOST_MEMORY_SHARE = 0.75

ConcurrencyLimits = tuple[tuple[str, int], ...]
"""Named caps on how many calls run at once."""


@dataclass(eq=False)
class Ticket:
    """What one call needs in order to run, and the bytes that it holds while it waits."""

    caller: str
    memory_mib: int
    limits: ConcurrencyLimits = ()
    size: int = 0
    script: "Ticket | None" = None
    """The ticket of the running script that made the call."""
    lent_to: "Ticket | None" = None
    """For a script: the call that is running in its place."""
    arrival: int = field(default_factory=itertools.count().__next__)

    @property
    def can_borrow(self) -> bool:
        return self.script is not None and self.script.lent_to is None

    @property
    def queue_key(self) -> "_QueueKey":
        return self.caller, self.limits, self.script


_QueueKey = tuple[str, ConcurrencyLimits, Ticket | None]


class Admission:
    """The queue of one replica. It counts the running calls and the memory that they may use."""

    def __init__(self, config: QueueConfig, host_memory_bytes: int) -> None:
        self.config = config
        self.running = 0
        self._reserved_mib = 0
        self._by_caller: Counter[str] = Counter()
        self._by_limit: Counter[str] = Counter()
        self._queues: dict[_QueueKey, deque[Ticket]] = {}
        self._waiting: dict[Ticket, asyncio.Future[RequestError | None]] = {}
        self._waiting_calls = self._waiting_bytes = 0
        """These two leave out scripts' calls, which are never shed."""
        self.set_host_memory(host_memory_bytes)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    @property
    def budget_mib(self) -> float:
        return self.config.memory_mib or self._host_mib * _HOST_MEMORY_SHARE

    def set_host_memory(self, host_memory_bytes: int) -> None:
        """0 means that sandboxes do not share one host."""
        self._host_mib = host_memory_bytes / MIB or float("inf")
        self._advance()

    def configure(self, config: QueueConfig) -> None:
        """A limit that was raised lets queued calls in at once."""
        self.config = config
        self._advance()

    async def enter(self, ticket: Ticket) -> None:
        """Wait for the ticket's turn. Unless this raises, `leave` must follow."""
        if not self._waiting and self._is_within(ticket.limits) and self._has_room(ticket):
            self._count(ticket, 1)
            return
        turn = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(ticket.queue_key, deque()).append(ticket)
        self._count_waiting(ticket, 1)
        self._advance()
        self._shed()
        try:
            if not turn.done():
                await asyncio.wait([turn], timeout=self.config.max_wait_seconds)
        except asyncio.CancelledError:
            if not turn.done():
                self._withdraw(ticket)
            elif turn.result() is None:
                self.leave(ticket)
            raise
        if not turn.done():
            self._withdraw(ticket)
            waited = self.config.max_wait_seconds
            raise overloaded("QUEUE_TIMEOUT", f"The call waited {waited:g} s and got no turn.")
        if refusal := turn.result():
            raise refusal

    def leave(self, ticket: Ticket) -> None:
        self._count(ticket, -1)
        self._advance()

    def reserve(self, memory_mib: int) -> None:
        """Count memory that is held between calls. A negative amount gives it back."""
        self._reserved_mib += memory_mib
        self._advance()

    def _is_within(self, limits: ConcurrencyLimits) -> bool:
        return all(self._by_limit[name] < cap for name, cap in limits)

    def _has_room(self, ticket: Ticket) -> bool:
        if ticket.can_borrow:
            return True
        fits = not ticket.memory_mib or self._reserved_mib + ticket.memory_mib <= self.budget_mib
        return self.running < self.config.max_running and (fits or not self.running)

    def _count_waiting(self, ticket: Ticket, change: int) -> None:
        if not ticket.script:
            self._waiting_calls += change
            self._waiting_bytes += change * ticket.size

    def _count(self, ticket: Ticket, change: int) -> None:
        if ticket.script and ticket.script.lent_to is (None if change > 0 else ticket):
            ticket.script.lent_to = ticket if change > 0 else None
        else:
            self.running += change
            self._reserved_mib += change * ticket.memory_mib
        _add(self._by_caller, ticket.caller, change)
        for name, _ in ticket.limits:
            _add(self._by_limit, name, change)

    def _advance(self) -> None:
        while heads := [
            queue[0] for queue in self._queues.values() if self._is_within(queue[0].limits)
        ]:
            ticket = min(heads, key=lambda head: (self._by_caller[head.caller], head.arrival))
            if not self._has_room(ticket):
                # The memory of a workspace's call, or of one in its script's place, is counted.
                counted = (head for head in heads if not head.memory_mib or head.can_borrow)
                held = list(filter(self._has_room, counted))
                if not held:
                    return
                ticket = held[0]
            self._count(ticket, 1)
            self._remove(ticket).set_result(None)

    def _shed(self) -> None:
        while (
            self._waiting_calls > self.config.max_queued or self._waiting_bytes > MAX_QUEUED_BYTES
        ):
            by_count = self._waiting_calls > self.config.max_queued
            load: Counter[str] = Counter()
            queues = [queue for queue in self._queues.values() if not queue[0].script]
            for queue in queues:
                load[queue[0].caller] += (
                    len(queue) if by_count else sum(ticket.size for ticket in queue)
                )
            tails = (queue[-1] for queue in queues)
            victim = max(tails, key=lambda tail: (load[tail.caller], tail.arrival))
            message = "The queue is full, so the call was not run. Retry shortly."
            self._remove(victim).set_result(overloaded("QUEUE_FULL", message))

    def _withdraw(self, ticket: Ticket) -> None:
        self._remove(ticket)
        self._advance()

    def _remove(self, ticket: Ticket) -> asyncio.Future[RequestError | None]:
        key = ticket.queue_key
        self._queues[key].remove(ticket)
        if not self._queues[key]:
            del self._queues[key]
        self._count_waiting(ticket, -1)
        return self._waiting.pop(ticket)


def _add(counter: Counter[str], name: str, change: int) -> None:
    counter[name] += change
    if not counter[name]:
        del counter[name]
