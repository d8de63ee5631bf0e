"""Per-caller rate limits, as token buckets."""

import math
from collections.abc import Mapping

from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.policy.config import Role

_FEW_BUCKETS = 1000


class RateLimiter:
    """One bucket for each caller. It outlives configurations, so that a reload refills none."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float, float]] = {}
        """Each one's level, when it had that level, and when it will be full."""
        self._sweep_above = _FEW_BUCKETS

    def spend(self, roles: Mapping[str, Role], now: float) -> None:
        """Take one call from each named caller's bucket, or from none."""
        spent = {}
        for name, role in roles.items():
            rate = role.calls_per_second
            burst = role.burst or math.ceil(2 * rate)
            level, then, _ = self._buckets.get(name, (burst, now, now))
            level = min(burst, level + (now - then) * rate)
            if level < 1:
                raise RequestError(
                    ErrorCode.RESOURCE_EXHAUSTED,
                    "RATE_LIMITED",
                    f"{name} may make {rate:g} calls a second, and {burst} at once.",
                    retry_after=(1 - level) / rate,
                )
            spent[name] = (level - 1, now, now + (burst - level + 1) / rate)
        self._buckets.update(spent)
        # Any number of people can sign in, and a full bucket is the same as none.
        if len(self._buckets) > self._sweep_above:
            self._buckets = {name: each for name, each in self._buckets.items() if each[2] > now}
            self._sweep_above = _FEW_BUCKETS + 2 * len(self._buckets)
