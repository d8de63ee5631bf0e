"""Matches the calls of a script that runs again with those that it made before it paused."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Iterable


class Replay:
    """Gives out each earlier call once, by its fingerprint and then in the order of occurrence.

    No new call may begin until all have been given out. Only then is it certain that the script
    is on the path that it took before, whatever order its threads run in.
    """

    def __init__(self, earlier: Iterable[tuple[bytes, str]], turned_away: Iterable[str]) -> None:
        """`earlier` has fingerprints and call ids, and `turned_away` has tools' names."""
        self._earlier: defaultdict[bytes, deque[str]] = defaultdict(deque)
        for fingerprint, call_id in earlier:
            self._earlier[fingerprint].append(call_id)
        self._turned_away = Counter(turned_away)
        self.left = sum(map(len, self._earlier.values()))
        self._caught_up = asyncio.Event()

    def take(self, fingerprint: bytes) -> str | None:
        """The id of the earlier call that this one repeats."""
        if not (calls := self._earlier.get(fingerprint)):
            return None
        self.left -= 1
        if not self.left:
            self._caught_up.set()
        return calls.popleft()

    def was_turned_away(self, tool: str) -> bool:
        """Whether to refuse a call again, since the script went on without it the last time."""
        if not (self.left and self._turned_away[tool]):
            return False
        self._turned_away[tool] -= 1
        return True

    async def catch_up(self, patience_seconds: float) -> bool:
        """Waits for the rest to be taken. False once none has been for `patience_seconds`."""
        while left := self.left:
            try:
                async with asyncio.timeout(patience_seconds):
                    await self._caught_up.wait()
            except TimeoutError:
                if self.left == left:
                    return False
        return True
