"""A weighted semaphore that callers share fairly, and that a slow holder loses."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial


@dataclass(eq=False, slots=True)
class _Turn:
    caller: str
    size: int
    granted: asyncio.Future[None] | None = None


@dataclass
class _Queue:
    """One caller's waiting turns."""

    turns: deque[_Turn] = field(default_factory=deque)
    newest_next: bool = False


class Turns:
    """One caller can hold half of the capacity, and callers who wait are served in rotation.

    A caller's oldest and newest waiters go alternately. So none waits for ever, and a small call
    does not wait for all of a burst of large ones. A turn that has lasted `seconds` stops counting.
    """

    def __init__(self, capacity: int, seconds: float) -> None:
        self._capacity = capacity
        self._seconds = seconds
        self._expiries: dict[_Turn, float] = {}
        """When each turn that is held stops counting, soonest first."""
        self._used: Counter[str] = Counter()
        self._queues: dict[str, _Queue] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, caller: str, size: int = 1) -> Callable[[], None]:
        """Returns the function that ends the turn. Calling that again does nothing."""
        turn = _Turn(caller, min(size, self._capacity // 2))
        if not self._queues and self._is_within_share(turn) and self._has_room(turn):
            self._grant(turn)
            return partial(self._end, turn)
        turn.granted = asyncio.get_running_loop().create_future()
        self._queues.setdefault(caller, _Queue()).turns.append(turn)
        self._advance()
        try:
            await turn.granted
        except asyncio.CancelledError:
            self._end(turn)
            raise
        return partial(self._end, turn)

    def _is_within_share(self, turn: _Turn) -> bool:
        return self._used[turn.caller] + turn.size <= self._capacity // 2

    def _has_room(self, turn: _Turn) -> bool:
        return self._used.total() + turn.size <= self._capacity

    def _grant(self, turn: _Turn) -> None:
        self._expiries[turn] = time.monotonic() + self._seconds
        self._used[turn.caller] += turn.size

    def _end(self, turn: _Turn) -> None:
        if self._expiries.pop(turn, None) is not None:
            self._used[turn.caller] -= turn.size
            if not self._used[turn.caller]:
                del self._used[turn.caller]
        if self._queues:
            self._advance()

    def _advance(self) -> None:
        while self._serve_next():
            pass
        if self._timer:
            self._timer.cancel()
        if self._queues:  # So some turn is held.
            oldest, expiry = next(iter(self._expiries.items()))
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(expiry - time.monotonic(), self._end, oldest)

    def _serve_next(self) -> bool:
        """Takes one waiter out of its queue. False if none can go."""
        for caller, queue in self._queues.items():
            end = -1 if queue.newest_next else 0
            turn = queue.turns[end]
            assert turn.granted
            if not turn.granted.cancelled():
                if not self._is_within_share(turn):
                    continue
                if not self._has_room(turn):
                    return False
                self._grant(turn)
                turn.granted.set_result(None)
                queue.newest_next = not queue.newest_next
            del queue.turns[end], self._queues[caller]
            if queue.turns:
                self._queues[caller] = queue
            return True
        return False
