"""Reads calls' requests a few at a time, so that many large ones are never in memory together.

gRPC holds a sender back until its request is read, and does not say how large the request is.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from toolcell_runtime.core.errors import malformed

_AT_ONCE = 6
_TURN_SECONDS = 2.0


class RequestReader:
    """One caller can have half of the turns."""

    def __init__(self) -> None:
        self._of_all = _Turns(_AT_ONCE)
        self._by_caller: defaultdict[str, _Turns] = defaultdict(lambda: _Turns(_AT_ONCE // 2))

    async def read(self, caller: str, context: Any) -> bytes:
        """The handler must be mounted as one that takes a stream, or gRPC reads for it."""
        async with self._by_caller[caller].turn(), self._of_all.turn():
            data = await context.read()
        if not isinstance(data, bytes):
            raise malformed("The request has no message.")
        return data


class _Turns:
    """A semaphore that a slow holder loses, so that it cannot keep others out.

    It goes to the oldest and the newest waiter by turns. So nobody waits for ever, and a small
    call does not wait for all of a burst of large ones.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: set[asyncio.Future[None]] = set()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._newest_next = False

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        self._waiting.append(ticket := loop.create_future())
        self._advance()
        timer = None
        try:
            await ticket
            timer = loop.call_later(_TURN_SECONDS, self._release, ticket)
            yield
        finally:
            if timer:
                timer.cancel()
            self._release(ticket)

    def _release(self, ticket: asyncio.Future[None]) -> None:
        self._holders.discard(ticket)
        self._advance()

    def _advance(self) -> None:
        while self._waiting and len(self._holders) < self._count:
            ticket = self._waiting.pop() if self._newest_next else self._waiting.popleft()
            if not ticket.cancelled():
                self._newest_next = not self._newest_next
                self._holders.add(ticket)
                ticket.set_result(None)
