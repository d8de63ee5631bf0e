"""Whether the engine answers. It is asked only when something has gone wrong or is slow."""

import asyncio
import logging
from collections.abc import Callable

from toolcell_runtime.core.errors import unavailable
from toolcell_runtime.sandbox.engines.engine import Engine, EngineError

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Health:
    def __init__(self, engine: Engine, on_recovery: Callable[[], None]) -> None:
        self.problem = ""
        self._engine = engine
        self._on_recovery = on_recovery
        self._watch: asyncio.Task[None] | None = None
        self._verdict = asyncio.Event()

    def require(self) -> None:
        if self.problem:
            raise unavailable("ENGINE_UNAVAILABLE", f"Nothing ran. {self.problem}")

    async def check(self) -> None:
        """Bring `problem` up to date. Concurrent checks share one question."""
        if not self._watch or self._watch.done():
            self._verdict.clear()
            self._watch = asyncio.create_task(self._ask_until_it_answers())
        await self._verdict.wait()

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        self._verdict.set()

    async def _ask_until_it_answers(self) -> None:
        while True:
            try:
                await self._engine.ping()
                break
            except EngineError as error:
                if not self.problem:
                    _log.error("%s Calls are refused until it does.", error)
                self.problem = str(error)
                self._verdict.set()
                await asyncio.sleep(_RETRY_SECONDS)
        self._verdict.set()
        if self.problem:
            _log.info("The container engine answers again.")
            self.problem = ""
            self._on_recovery()
