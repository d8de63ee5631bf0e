"""Serves a host's requests while the runtime is still starting, which takes minutes the first time.

Hosts give up on a server that has not listed its tools within 10 to 30 seconds. So the list comes
from a second runtime, which builds no image and runs no call, and calls wait with progress.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass

from toolcell import AsyncClient
from toolcell_orchestrator.servers.mcp.connections import Request

_USUAL_START_SECONDS = 2
_PROGRESS_SECONDS = 2
_WAITING = "Toolcell is starting. The first start builds the sandbox image, which takes minutes."


@dataclass
class StartingRuntime:
    """A runtime that this process has started, and that serves once `serving` is done."""

    serving: Future[None]
    start_lister: Callable[[], str]
    """Blocks until the runtime that only lists tools is serving, and returns its address."""
    _lister: asyncio.Task[str] | None = None

    @asynccontextmanager
    async def for_calls(self, client: AsyncClient, request: Request) -> AsyncIterator[AsyncClient]:
        for step in itertools.count(1):
            if await self._serves_within(_PROGRESS_SECONDS):
                break
            # Progress must rise, and what the call itself reports later may start from near 0.
            await request.session.report_progress(step / 1e9, None, _WAITING)
        yield client

    @asynccontextmanager
    async def for_lists(self, client: AsyncClient, request: Request) -> AsyncIterator[AsyncClient]:
        if await self._serves_within(0 if self._lister else _USUAL_START_SECONDS):
            yield client
            return
        self._lister = self._lister or asyncio.create_task(asyncio.to_thread(self.start_lister))
        async with AsyncClient(await asyncio.shield(self._lister)) as lister:
            yield lister

    async def _serves_within(self, seconds: float) -> bool:
        if not self.serving.done():
            await asyncio.wait([asyncio.wrap_future(self.serving)], timeout=seconds)
        return self.serving.done()
