"""The pool's state for one spec."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from toolcell.backoff import backoff_seconds
from toolcell_runtime.sandbox.pool.demand import Demand
from toolcell_runtime.sandbox.pool.round_robin import RoundRobin
from toolcell_runtime.sandbox.pool.sizing import ToolCounts
from toolcell_runtime.sandbox.protocol.sandbox import Sandbox
from toolcell_runtime.sandbox.spec import Spec

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 60


class ToolStatus(NamedTuple):
    warm: int = 0
    starting: int = 0
    busy: int = 0
    hits: int = 0
    misses: int = 0
    problem: str = ""


@dataclass(eq=False)
class ToolPool:
    """One spec's ready sandboxes, waiting calls and failed starts. Only `Pool` changes it."""

    spec: Spec
    demand: Demand
    served: bool = False
    ready: deque[Sandbox] = field(default_factory=deque)
    waiters: RoundRobin[asyncio.Future[Sandbox]] = field(default_factory=RoundRobin)
    starting: int = 0
    busy: int = 0
    hits: int = 0
    misses: int = 0
    bytes_each: int = 0
    """The memory that its latest sandbox took to load."""
    failure: Exception | None = None
    """Why the last start failed, until one succeeds."""
    start_was_retried: bool = False
    backoffs: int = 0
    retry_at: float = 0.0

    @property
    def spare(self) -> int:
        """Sandboxes, ready or starting, that no call waits for. Negative if calls lack one."""
        return len(self.ready) + self.starting - len(self.waiters)

    def counts(self, starts: int, now: float) -> ToolCounts:
        """A tool that is failing asks for one start at a time, and for none while it backs off."""
        if now < self.retry_at:
            starts = 0
        elif self.failure:
            starts = 0 if self.starting else 1
        spare, demand = self.spare, self.demand
        priorities = demand.priorities(spare, starts, now)
        return ToolCounts(spare, len(self.ready), demand.min_warm, self.bytes_each, priorities)

    def back_off(self, now: float) -> None:
        """Delay the next start. Failures during one delay count once: they have the same cause."""
        if now > self.retry_at + 2 * _LONGEST_BACKOFF_SECONDS:
            self.backoffs = 0
        if now >= self.retry_at:
            delay = backoff_seconds(self.backoffs, _FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)
            self.retry_at = now + delay
            self.backoffs += 1

    def fail_waiters(self, error: Exception) -> None:
        while self.waiters:
            self.waiters.pop().set_exception(error)

    def status(self) -> ToolStatus:
        problem = str(self.failure or "")
        return ToolStatus(
            len(self.ready), self.starting, self.busy, self.hits, self.misses, problem
        )
