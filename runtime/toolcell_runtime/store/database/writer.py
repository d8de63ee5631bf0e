"""Group commit on one thread, so that a slow or locked disk never holds up the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.store.database.chain import Chain, Fenced
from toolcell_runtime.store.drivers import Connection, Driver

WAIT_SECONDS = 10
_BATCH = 256

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


def _unwritable() -> RequestError:
    return unavailable(
        "LEDGER_UNAVAILABLE", "The ledger cannot be written. The runtime's log has the cause."
    )


@dataclass(slots=True)
class _Job:
    work: Callable[[Connection], Any]
    done: asyncio.Future[Any]
    deadline: float
    timer: asyncio.TimerHandle


def _resolve(job: _Job, result: object, error: Exception | None) -> None:
    job.timer.cancel()
    if job.done.done():
        return
    if error:
        job.done.set_exception(error)
    else:
        job.done.set_result(result)


class Writer:
    """Owns the connection that writes. Writes that are waiting share one transaction."""

    def __init__(self, driver: Driver, chain: Chain) -> None:
        self.problem = ""
        """Why the latest write failed, or "" if it did not."""
        self._driver = driver
        self._chain = chain
        self._loop = asyncio.get_running_loop()
        self._db: Connection | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="store-writer", daemon=True)
        self._thread.start()

    def write(self, work: Callable[[Connection], _T]) -> asyncio.Future[_T]:
        """Run `work` in a transaction, in the order of these calls, and resolve once it is durable.

        It runs even if the future is cancelled. It shares the transaction and may be run again
        after a rollback, so it changes nothing but the database, and reports a conflict by value.
        """
        if self._closed:
            raise _unwritable()
        done: asyncio.Future[_T] = self._loop.create_future()
        timer = self._loop.call_later(WAIT_SECONDS, self._time_out, done)
        self._jobs.put(_Job(work, done, time.monotonic() + WAIT_SECONDS, timer))
        return done

    async def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join, WAIT_SECONDS)

    def _time_out(self, done: asyncio.Future[Any]) -> None:
        if not done.done():
            self.problem = self.problem or (
                f"A write has taken more than {WAIT_SECONDS} seconds. The database is locked or "
                "overloaded, or waits for a synchronous standby that is not connected."
            )
            _log.error("A write to the store has taken more than %d seconds.", WAIT_SECONDS)
            done.set_exception(_unwritable())

    def _serve(self) -> None:
        while True:
            batch = [self._jobs.get()]
            while len(batch) < _BATCH and not self._jobs.empty():
                batch.append(self._jobs.get())
            self._commit([job for job in batch if job])
            if batch[-1] is None:
                return self._disconnect()
            del batch  # Or an idle runtime would hold its last call's bodies.

    def _commit(self, jobs: list[_Job], retry: bool = True) -> None:
        now = time.monotonic()
        jobs = [job for job in jobs if job.deadline > now]
        if not jobs:
            return
        began = committing = False
        try:
            db = self._db = self._db or self._driver.connect()
            db.run(self._driver.begin)
            began = True
            self._chain.begin(db)
            results = [job.work(db) for job in jobs]
            self._chain.prepare_commit(db)
            committing = True
            db.run("COMMIT")
        except Exception as error:
            broken = not self._roll_back(error)
            if retry and not committing and (broken or isinstance(error, Fenced)):
                self._commit(jobs, retry=False)
            elif len(jobs) > 1 and began and not committing:
                # One write that is too large for the disk, or deadlocked, must not fail the rest.
                for job in jobs:
                    self._commit([job], retry)
            else:
                self._fail(jobs, error)
            return
        self._chain.committed()
        if self.problem:
            self.problem = ""
            _log.warning("The store can be written again.")
        for job, result in zip(jobs, results, strict=True):
            self._loop.call_soon_threadsafe(_resolve, job, result, None)

    def _roll_back(self, cause: Exception) -> bool:
        """Returns whether the connection can still be written to."""
        if self._db and self._driver.is_demoted(self._db, cause):
            self._disconnect()
            return False
        try:
            if self._db:
                self._db.raw.rollback()
        except self._driver.error:
            self._disconnect()
            return False
        return True

    def _fail(self, jobs: list[_Job], error: Exception) -> None:
        is_bug = not isinstance(error, self._driver.error | Fenced)
        if not is_bug and self.problem != str(error):
            self.problem = str(error)
            _log.error("The store (%s) cannot be written: %s", self._driver.name, error)
        for job in jobs:
            self._loop.call_soon_threadsafe(_resolve, job, None, error if is_bug else _unwritable())

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
            self._db = None
