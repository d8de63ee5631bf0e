"""One spec's share of the pool."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from toolcell.backoff import backoff_seconds
from toolcell_runtime.sandbox.pool.demand import HINT_WORTH, Demand
from toolcell_runtime.sandbox.protocol.sandbox import Sandbox
from toolcell_runtime.sandbox.spec import Spec

_FIRST_REST_SECONDS = 0.25
_LONGEST_REST_SECONDS = 60
# A warm container moves to another tool only for a clear gain, or two tools would trade it forever.
_CLEAR_GAIN = 2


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
class ToolPool:
    spec: Spec
    demand: Demand
    served: bool = False
    ready: deque[Sandbox] = field(default_factory=deque)
    waiters: deque["asyncio.Future[Sandbox]"] = field(default_factory=deque)
    starting: int = 0
    busy: int = 0
    hits: int = 0
    misses: int = 0
    footprint: int = 0
    """The bytes that its latest sandbox took to warm."""
    failure: Exception | None = None
    """Why the last start failed, until one succeeds."""
    stumbled: bool = False
    setbacks: int = 0
    rests_until: float = 0.0

    @property
    def supply(self) -> int:
        """Sandboxes, ready or on their way, that no call waits for. Negative if calls lack one."""
        return len(self.ready) + self.starting - len(self.waiters)

    @property
    def held(self) -> int:
        """The bytes that it holds beyond its minimum."""
        return max(self.supply - self.demand.floor, 0) * self.footprint

    def back_off(self, now: float) -> None:
        """Setbacks within one rest count once: they are the same fault."""
        if now > self.rests_until + 2 * _LONGEST_REST_SECONDS:
            self.setbacks = 0
        if now >= self.rests_until:
            rest = backoff_seconds(self.setbacks, _FIRST_REST_SECONDS, _LONGEST_REST_SECONDS)
            self.rests_until = now + rest
            self.setbacks += 1

    def refuse(self, error: Exception) -> None:
        while self.waiters:
            self.waiters.popleft().set_exception(error)

    def status(self) -> ToolStatus:
        problem = str(self.failure or "")
        return ToolStatus(
            len(self.ready), self.starting, self.busy, self.hits, self.misses, problem
        )


def next_move(
    lanes: Sequence[ToolPool], cap: int, memory: float, now: float
) -> tuple[ToolPool | None, ToolPool | None]:
    """The lane that should start a warm sandbox, and the one that should give one up.

    Together they hold at most `cap` sandboxes and, beyond their minimums, `memory` bytes.
    """
    room = cap - sum(lane.supply for lane in lanes)
    free = memory - sum(lane.held for lane in lanes)
    losses = {lane: lane.demand.worth(lane.supply, now) for lane in lanes if lane.ready}
    poorest = min(losses, key=losses.__getitem__, default=None)
    if room < 0:  # A call gave up on a sandbox that was started for it.
        return None, poorest
    if free < 0 and (spare := [lane for lane in losses if lane.held]):
        return None, max(spare, key=lambda lane: lane.held)
    gain, best = 0.0, None
    for lane in lanes:
        if lane.rests_until <= now and not (lane.failure and lane.starting):
            worth = lane.demand.worth(lane.supply + 1, now)
            if worth > gain and _can_fit(lane.footprint - free, worth, losses, now):
                gain, best = worth, lane
    if not best:
        return None, None
    if best.footprint > free and gain < math.inf:
        return None, poorest
    if room:
        return best, None
    if poorest and gain > _CLEAR_GAIN * losses[poorest]:
        return best, poorest
    return None, None


def _can_fit(lacking: float, worth: float, holders: Iterable[ToolPool], now: float) -> bool:
    """Whether the bytes that a sandbox lacks are held by some worth clearly less, all together."""
    if lacking <= 0 or worth == math.inf:
        return True
    if worth >= HINT_WORTH:  # A head start for one call is no reason to empty the pool.
        return False
    held = [
        (lane.demand.worth(lane.supply - place, now), lane.footprint)
        for lane in holders
        for place in range(len(lane.ready))
    ]
    for loss, footprint in sorted(held, key=itemgetter(0)):
        worth, lacking = worth - _CLEAR_GAIN * loss, lacking - footprint
        if lacking <= 0:
            return worth > 0
    return False
