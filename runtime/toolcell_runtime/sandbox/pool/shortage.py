"""Notices when calls keep finding no warm sandbox, and says what would help. Pure."""

import math
from collections import deque

_MISSES = 30
_WINDOW_SECONDS = 60
_ADVICE_SECONDS = 600


class Shortage:
    """The pool is short once 30 calls in a minute have waited, and for ten minutes after that."""

    def __init__(self, faster_engine: str) -> None:
        self._faster_engine = faster_engine
        self._misses: deque[float] = deque(maxlen=_MISSES)
        self._until = -math.inf

    def record_miss(self, now: float) -> str:
        """Returns the advice if a shortage begins with this miss."""
        self._misses.append(now)
        if len(self._misses) < _MISSES or self._misses[0] < now - _WINDOW_SECONDS:
            return ""
        began, self._until = now > self._until, now + _ADVICE_SECONDS
        return self.advice(now) if began else ""

    def advice(self, now: float) -> str:
        if now > self._until or not self._faster_engine:
            return ""
        return (
            f"The pool keeps running dry: {_MISSES} calls in a minute waited for a container to "
            f'start. With engine = "{self._faster_engine}" under [sandbox], sandboxes start many '
            "times faster. Read what that trades in docs/security.md first."
        )
