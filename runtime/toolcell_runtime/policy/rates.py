"""Per-caller rate limits, as token buckets."""

import math
from collections.abc import Mapping

from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.policy.config import Role


class RateLimiter:
    """One bucket for each caller. It outlives configurations, so that a reload refills none."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}

    def spend(self, roles: Mapping[str, Role], now: float) -> None:
        """Take one call from each named caller's bucket, or from none."""
        spent = {}
        for name, role in roles.items():
            rate = role.calls_per_second
            burst = role.burst or math.ceil(2 * rate)
            level, then = self._buckets.get(name, (burst, now))
            level = min(burst, level + (now - then) * rate)
            if level < 1:
                raise RequestError(
                    ErrorCode.RESOURCE_EXHAUSTED,
                    "RATE_LIMITED",
                    f"{name} may make {rate:g} calls a second, and {burst} at once.",
                    retry_after=(1 - level) / rate,
                )
            spent[name] = (level - 1, now)
        self._buckets.update(spent)
