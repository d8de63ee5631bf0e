"""Tracks whether the engine answers. It is pinged only after a failure or a slow reply."""

import asyncio
import logging
from collections.abc import Callable

from toolcell_runtime.core.errors import unavailable
from toolcell_runtime.sandbox.engines.engine import Engine, EngineError

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Health:
    """While `problem` is set, calls are refused and the engine is pinged until it answers."""

    def __init__(self, engine: Engine, on_recovery: Callable[[], None]) -> None:
        self.problem = ""
        self._engine = engine
        self._on_recovery = on_recovery
        self._pinging: asyncio.Task[None] | None = None
        self._checked = asyncio.Event()

    def require(self) -> None:
        if self.problem:
            raise unavailable("ENGINE_UNAVAILABLE", f"Nothing ran. {self.problem}")

    async def check(self) -> None:
        """Bring `problem` up to date. Concurrent checks share one ping."""
        if not self._pinging or self._pinging.done():
            self._checked.clear()
            self._pinging = asyncio.create_task(self._ping_until_it_answers())
        await self._checked.wait()

    def close(self) -> None:
        if self._pinging:
            self._pinging.cancel()
        self._checked.set()

    async def _ping_until_it_answers(self) -> None:
        while True:
            try:
                await self._engine.ping()
                break
            except EngineError as error:
                if not self.problem:
                    _log.error("%s Calls are refused until it answers.", error)
                self.problem = str(error)
                self._checked.set()
                await asyncio.sleep(_RETRY_SECONDS)
        self._checked.set()
        if self.problem:
            _log.info("The container engine answers again.")
            self.problem = ""
            self._on_recovery()
