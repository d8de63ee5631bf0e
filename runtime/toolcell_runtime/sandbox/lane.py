"""One spec's share of the pool."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from toolcell_runtime.sandbox.demand import Demand
from toolcell_runtime.sandbox.sandbox import Sandbox
from toolcell_runtime.sandbox.spec import Spec

_FIRST_REST_SECONDS = 0.25
_LONGEST_REST_SECONDS = 60


class ToolStatus(NamedTuple):
    warm: int = 0
    starting: int = 0
    busy: int = 0
    hits: int = 0
    misses: int = 0
    problem: str = ""


@dataclass(frozen=True)
class PoolStatus:
    engine_problem: str
    tools: dict[str, ToolStatus]


@dataclass(eq=False)
class Lane:
    spec: Spec
    demand: Demand
    served: bool = False
    ready: deque[Sandbox] = field(default_factory=deque)
    waiters: deque["asyncio.Future[Sandbox]"] = field(default_factory=deque)
    starting: int = 0
    busy: int = 0
    hits: int = 0
    misses: int = 0
    failure: Exception | None = None
    """Why the last start failed, until one succeeds."""
    stumbled: bool = False
    setbacks: int = 0
    rests_until: float = 0.0

    @property
    def supply(self) -> int:
        """Sandboxes, ready or on their way, that no call waits for. Negative if calls lack one."""
        return len(self.ready) + self.starting - len(self.waiters)

    def back_off(self, now: float) -> None:
        """Setbacks within one rest count once: they are the same fault."""
        if now > self.rests_until + 2 * _LONGEST_REST_SECONDS:
            self.setbacks = 0
        if now >= self.rests_until:
            rest = _FIRST_REST_SECONDS * 2 ** min(self.setbacks, 16)
            self.rests_until = now + min(rest, _LONGEST_REST_SECONDS)
            self.setbacks += 1

    def status(self) -> ToolStatus:
        problem = str(self.failure or "")
        return ToolStatus(
            len(self.ready), self.starting, self.busy, self.hits, self.misses, problem
        )
