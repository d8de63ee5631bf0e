"""Keeps a flood of RPCs that run nothing from filling the ledger.

No limit slows the calls that the runtime turns away, such as those over their caller's rate. So
only a caller's first few are recorded as calls. The rest are counted, and the counts are recorded
as one event at the end of each interval, until an interval passes with none.
Questions about whether a call needs approval are counted in the same way, from the first.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import Ledger

log = logging.getLogger(__name__)

EVENT = "calls.turned_away"
QUESTIONS_EVENT = "approvals.questions"
RECORDED_IN_FULL = 5
INTERVAL_SECONDS = 10.0


@dataclass
class _Tally:
    left_in_full: int
    counts: Counter[str] = field(default_factory=Counter)
    first_unix_nano: int = 0
    last_unix_nano: int = 0


class FloodCounter:
    """Counts each caller's requests. Its task runs only while there are some."""

    def __init__(
        self,
        ledger: Ledger,
        event: str = EVENT,
        in_full: int = RECORDED_IN_FULL,
        interval_seconds: float = INTERVAL_SECONDS,
    ) -> None:
        self._ledger = ledger
        self._event = event
        self._in_full = in_full
        self._interval_seconds = interval_seconds
        self._tallies: dict[str, _Tally] = {}
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def count(self, caller: str, reason: str) -> bool:
        """Whether the call was counted. If not, it must be recorded in full."""
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._record_until_quiet())
        tally = self._tallies.setdefault(caller, _Tally(self._in_full))
        if tally.left_in_full:
            tally.left_in_full -= 1
            return False
        tally.counts[reason] += 1
        tally.last_unix_nano = time.time_ns()
        tally.first_unix_nano = tally.first_unix_nano or tally.last_unix_nano
        return True

    async def close(self) -> None:
        """Record the counts that are not yet recorded."""
        self._closing.set()
        if self._task:
            await self._task

    async def _record_until_quiet(self) -> None:
        last = False
        while self._tallies and not last:
            with contextlib.suppress(TimeoutError):
                last = await asyncio.wait_for(self._closing.wait(), self._interval_seconds)
            await self._record()

    async def _record(self) -> None:
        floods = {caller: tally for caller, tally in self._tallies.items() if tally.counts}
        self._tallies = {caller: _Tally(left_in_full=0) for caller in floods}
        for caller, tally in floods.items():
            details = {
                "caller": caller,
                "counts": tally.counts,
                "first_unix_nano": tally.first_unix_nano,
                "last_unix_nano": tally.last_unix_nano,
            }
            try:
                await self._ledger.record_event(self._event, "", details)
            except RequestError as refusal:
                log.warning("A %s event is not recorded yet: %s", self._event, refusal)
                later = self._tallies[caller]
                later.counts += tally.counts
                later.first_unix_nano = tally.first_unix_nano
                later.last_unix_nano = later.last_unix_nano or tally.last_unix_nano
