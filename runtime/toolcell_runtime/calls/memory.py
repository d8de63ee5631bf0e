"""The one budget for the memory that calls' payloads take, on every transport."""

import asyncio
from collections.abc import Callable
from typing import Any

from toolcell_runtime.core.budget import Budget, Reservation
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.turns import Turns

SMALL_BYTES = MIB // 32
"""A payload of up to this size is not counted. The limits on the number of calls bound those."""

_REQUESTS_AT_ONCE = 6
_HELD_BYTES = 128 * MIB
_COPIED_BYTES = 32 * MIB
_REFUSAL = "Too many calls with large arguments are open, so nothing ran. Retry shortly."


class MemoryBudget:
    """Has a part for each stage of a payload. One caller can use half of each part.

    - Receiving: requests are read a few at a time, since their size is not known until then.
    - Holding: a call keeps one copy of its arguments until it ends. Past this part, a call with
      large arguments is refused before anything runs.
    - Copying: recording a payload, reading it back and sending it make about five copies for a
      moment. That waits for a turn and is never refused, so a call that ran gets its outcome.

    Files are on disk, and count only while they are part of a request or a reply.
    """

    def __init__(self, held_bytes: int = _HELD_BYTES) -> None:
        self._receiving = Turns(_REQUESTS_AT_ONCE, seconds=2)
        self._held = Budget(held_bytes, "TOO_MANY_LARGE_CALLS", _REFUSAL, uncounted=SMALL_BYTES)
        self._copying = Turns(_COPIED_BYTES, seconds=10)

    async def turn_to_receive(self, caller: str) -> Callable[[], None]:
        """Returns the function that ends the turn."""
        return await self._receiving.take(caller)

    def holding(self, caller: str, size: int = 0) -> Reservation:
        """For a `with` block. Raises RequestError if there is no room for `size` bytes."""
        take = self._held.reserving(caller)
        take(size)
        return take

    async def turn_to_copy(self, caller: str, size: int) -> Callable[[], None]:
        """Returns the function that ends the turn."""
        return await self._copying.take(caller, size) if size > SMALL_BYTES else _do_nothing

    async def turn_to_reply(
        self, caller: str, size: int, replying: asyncio.Task[Any] | None = None
    ) -> Callable[[], None]:
        """A turn to copy that ends with `replying` if that still runs, and else with this task.

        Returns the function that ends it sooner.
        """
        if size <= SMALL_BYTES:
            return _do_nothing
        end_turn = await self._copying.take(caller, size)
        task = replying if replying and not replying.done() else asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: end_turn())
        return end_turn


def _do_nothing() -> None:
    pass
