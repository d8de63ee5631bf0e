"""Runs reads on a few threads, so that they neither wait for writes nor block the event loop."""

import asyncio
import logging
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from toolcell_runtime.core.errors import unavailable
from toolcell_runtime.store.drivers import Connection, Driver

_THREADS = 4
_WAIT_SECONDS = 30

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Readers:
    """The Database's reading side. A read that fails or takes too long raises RequestError."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._threads = ThreadPoolExecutor(_THREADS, "store-reader")
        self._connections = ConnectionPool(driver)
        self._problem = ""

    async def read(self, work: Callable[[Connection], _T]) -> _T:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                return await loop.run_in_executor(self._threads, self._connections.run, work)
        except (self._driver.error, TimeoutError) as error:
            if self._problem != (problem := str(error) or "it does not answer"):
                self._problem = problem
                _log.error("The store (%s) cannot be read: %s", self._driver.name, problem)
            raise unavailable(
                "STORE_UNAVAILABLE", "The store cannot be read. The runtime's log has the cause."
            ) from None

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        self._connections.close()


class ConnectionPool:
    """Lends a connection to each thread that asks, and keeps it for the next."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._idle: queue.LifoQueue[Connection] = queue.LifoQueue()

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def run(self, work: Callable[[Connection], _T]) -> _T:
        try:
            return self._run_on(self._idle.get_nowait(), work, was_idle=True)
        except (queue.Empty, self._driver.error):
            # An idle connection may have died with its server, or lead to a former primary.
            return self._run_on(self._driver.connect(), work)

    def _run_on(
        self, db: Connection, work: Callable[[Connection], _T], was_idle: bool = False
    ) -> _T:
        usable = True
        try:
            result = work(db)
            if was_idle and self._driver.is_demoted(db):
                raise self._driver.error("the server is read-only, so its data may be out of date")
            return result
        except self._driver.error:
            usable = False
            db.close()
            raise
        finally:
            if usable:
                self._idle.put(db)
