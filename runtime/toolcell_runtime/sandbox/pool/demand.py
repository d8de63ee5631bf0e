"""Which tool the next warm container is worth most to. Pure: the time is passed in."""

import math
from collections import deque

BURST = 8
"""The first tool keeps this many warm unasked, if the cap allows: one model turn's calls."""
HINT_WORTH = 1e6

_HALF_LIFE_SECONDS = 120
# About how long a pool takes to refill, and so how much use its warm containers must cover.
_REFILL_SECONDS = 2
_HINT_SECONDS = 30


class Demand:
    def __init__(self, standing: bool = True) -> None:
        """Unless `standing`, only a hint is a reason to keep anything warm."""
        self._standing = standing
        self._hints: deque[float] = deque(maxlen=BURST)
        self.floor = 0
        self._unasked = 0
        self._prior = 0.0
        self._uses = 0.0
        self._peak = 0.0
        self._at = 0.0
        self._recent: deque[float] = deque(maxlen=4096)

    def place(self, rank: int, min_warm: int) -> None:
        """`rank` is the tool's place among those served, from 0."""
        self.floor = min_warm if self._standing else 0
        self._unasked = 1 if rank else BURST
        # Any tool in recent use outranks one that was never called, but for the first.
        self._prior = 1e-3 / rank if rank else 4.0

    def hint(self, now: float) -> None:
        """One more call is on its way."""
        self._hints.append(now)

    def record(self, now: float) -> None:
        if self._hints:
            self._hints.pop()
        recent = self._recent
        recent.append(now)
        while recent[0] < now - _REFILL_SECONDS:
            recent.popleft()
        fade = self._fade(now)
        self._uses = self._uses * fade + 1
        self._peak = max(self._peak * fade, len(recent))
        self._at = now

    def worth(self, nth: int, now: float) -> float:
        """The value of having an nth warm container. Zero if the tool has no use for it."""
        if 0 < nth <= self.floor:
            return math.inf
        if 0 < nth <= len(self._hints) and now < self._hints[-nth] + _HINT_SECONDS:
            return HINT_WORTH
        if not self._standing:
            return 0.0
        fade = self._fade(now)
        if nth > max(self._unasked, round(self._peak * fade) + 1):
            return 0.0
        # A steep fall, so that a rare tool's first container beats a busy tool's tenth.
        return (self._uses * fade + self._prior) / nth**2

    def _fade(self, now: float) -> float:
        return math.exp2(min(self._at - now, 0) / _HALF_LIFE_SECONDS)
