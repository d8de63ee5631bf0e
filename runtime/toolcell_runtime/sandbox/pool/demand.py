"""Turns a tool's recent calls into the priority of keeping sandboxes warm for it. Pure."""

import math
from collections import deque

from toolcell_runtime.sandbox.pool.sizing import HINT_PRIORITY, MIN_WARM_PRIORITY

# The calls that one model turn may make at once. The first tool keeps this many warm unasked.
_BURST = 8
_HALF_LIFE_SECONDS = 120
# About how long a pool takes to refill, and so how much use its warm containers must cover.
_REFILL_SECONDS = 2
_HINT_SECONDS = 30


class Demand:
    """One tool's use, kept across its versions. Unless `keep_warm`, only hints count."""

    def __init__(self, keep_warm: bool = True) -> None:
        self.min_warm = 0
        self._keep_warm = keep_warm
        self._default_count = 0
        self._base_priority = self._uses = self._peak = self._last_call = 0.0
        self._hints: deque[float] = deque(maxlen=_BURST)
        self._recent_calls: deque[float] = deque(maxlen=4096)

    def configure(self, rank: int, min_warm: int) -> None:
        """`rank` is the tool's place among those served, from 0."""
        self.min_warm = min_warm if self._keep_warm else 0
        self._default_count = 1 if rank else _BURST
        # Any tool in recent use outranks one that was never called, except the first tool.
        self._base_priority = 1e-3 / rank if rank else 4.0

    def record_hint(self, now: float) -> None:
        self._hints.append(now)

    def record_call(self, now: float) -> None:
        if self._hints:
            self._hints.pop()
        recent = self._recent_calls
        recent.append(now)
        while recent[0] < now - _REFILL_SECONDS:
            recent.popleft()
        decay = self._decay(now)
        self._uses = self._uses * decay + 1
        self._peak = max(self._peak * decay, len(recent))
        self._last_call = now

    def priorities(self, current: int, more: int, now: float) -> list[float]:
        """Of each of the `current` sandboxes, then of up to `more` that the tool has a use for."""
        decay, found = self._decay(now), []
        useful = max(self._default_count, round(self._peak * decay) + 1) if self._keep_warm else 0
        for nth in range(1, current + more + 1):
            if nth <= self.min_warm:
                found.append(MIN_WARM_PRIORITY)
            elif nth <= len(self._hints) and now < self._hints[-nth] + _HINT_SECONDS:
                found.append(HINT_PRIORITY)
            elif nth <= useful:
                # A steep fall, so that a rare tool's first sandbox beats a busy tool's tenth.
                found.append((self._uses * decay + self._base_priority) / nth**2)
            else:
                break
        return found + [0.0] * (current - len(found))

    def _decay(self, now: float) -> float:
        return math.exp2(min(self._last_call - now, 0) / _HALF_LIFE_SECONDS)
