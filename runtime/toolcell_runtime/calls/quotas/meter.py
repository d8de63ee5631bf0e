"""Counts use across replicas, without making a call wait for the store.

A count is what the store said when it was last read, plus what this replica has added since. So a
replica knows its own use at once, and that of the others one round of writing and reading later.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Generic, TypeVar

from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot
from toolcell_runtime.core.caller import Account, Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.policy.quotas import QuotaTable, Subject
from toolcell_runtime.store import Store, size, usage
from toolcell_runtime.store.drivers import Connection

log = logging.getLogger(__name__)

ROUND_SECONDS = 1.0
_PAUSE_FOR_EACH_SECOND_OF_READING = 10

_Key = TypeVar("_Key")


class _Count(Generic[_Key]):
    """Amounts as the store last gave them, and what has been added here since."""

    def __init__(self) -> None:
        self.read: Counter[_Key] = Counter()
        self.added: Counter[_Key] = Counter()

    def __getitem__(self, key: _Key) -> int:
        return self.read[key] + self.added[key]

    def add(self, keys: Iterable[_Key], amount: int) -> None:
        for key in keys:
            self.added[key] += amount
            if not self.added[key]:
                del self.added[key]

    def replace(self, read: Counter[_Key], included: Counter[_Key]) -> None:
        """`included` is the part of `added` that the store had when it was read."""
        self.read = read
        self.added -= included


class _Held(_Count[Subject]):
    """Open calls or workspaces. `read` has none of this replica's."""

    def __init__(self) -> None:
        super().__init__()
        self.by_account: Counter[Account] = Counter()

    def take(self, account: Account, subjects: Iterable[Subject]) -> Callable[[], None]:
        """Counts one more. Returns the function that gives it back."""

        def change(amount: int) -> None:
            self.add(subjects, amount)
            self.by_account[account] += amount
            if not self.by_account[account]:
                del self.by_account[account]

        change(1)
        return partial(change, -1)


class Meter:
    """One replica's view of what everyone uses. The store is read only for quotas that are set."""

    def __init__(self, live: LiveSnapshot, store: Store) -> None:
        self.table = QuotaTable(live.current.policy.config)
        self.calls = _Held()
        self.workspaces = _Held()
        self.cpu_micros: _Count[tuple[int, Subject]] = _Count()
        """By day and subject."""
        self.stored_bytes: _Count[Subject] = _Count()
        self._store_bytes: _Count[None] = _Count()
        self.file_days = store.file_days
        self._store = store
        self._published: object = (Counter(), Counter())
        self._exchanging, self._measuring = asyncio.Lock(), asyncio.Lock()
        store.blobs.on_stored = self.count_stored
        live.subscribe(self._on_change)

    @property
    def store_bytes(self) -> int:
        """The size of the whole store. It is measured only while it has a cap."""
        return self._store_bytes[None]

    @property
    def store_cap(self) -> int:
        """In bytes, or 0 if there is none."""
        return math.ceil((self.table.store_mib or 0) * MIB)

    def count(self, account: Account, tool: str, used: usage.Totals) -> None:
        day = usage.today()
        totals = self._store.usage.totals(day, account, tool)
        totals.calls += used.calls
        totals.failures += used.failures
        totals.cpu_micros += used.cpu_micros
        totals.wall_micros += used.wall_micros
        self.cpu_micros.add(((day, each) for each in self.table.of(account)), used.cpu_micros)

    def count_stored(self, caller: Caller, new_bytes: int) -> None:
        """Counts what has just been stored, until the next measurement includes it."""
        self.stored_bytes.add(self.table.of(caller.account), new_bytes)
        self._store_bytes.add([None], new_bytes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Reads the counts before the block begins, keeps them current, and stores the last."""
        tasks = TaskSet()
        try:
            # Storage has rounds of its own, since in a large store it takes longer to measure.
            for job in self.exchange, self.measure_storage:
                await job()
                tasks.start(_repeat(job))
            yield
        finally:
            await tasks.cancel()
            with suppress(RequestError):
                await self._store.usage.flush()

    async def exchange(self) -> float:
        """Writes this replica's use, and reads the others'. Returns how long the reading took."""
        async with self._exchanging:
            log, in_use, day = self._store.usage, self.table.keys_in_use, usage.today()
            included = self.cpu_micros.added.copy()
            await log.flush()
            await self._publish_held()
            started, cpu = time.monotonic(), Counter[Subject]()
            if "concurrent_calls" in in_use:
                self.calls.read = await self._read(log.calls_elsewhere)
            if "cpu_seconds_per_day" in in_use:
                cpu = await self._read(partial(usage.cpu_micros, day=day))
            self.cpu_micros.replace(Counter({(day, s): n for s, n in cpu.items()}), included)
            return time.monotonic() - started

    async def measure_storage(self) -> float:
        """Returns how long the reading took."""
        async with self._measuring:
            database, stored, total = self._store.database, Counter[Subject](), Counter[None]()
            has_quota, has_cap = "stored_mib" in self.table.keys_in_use, self.store_cap
            if has_quota or has_cap:
                with suppress(RequestError):  # So that freed space is free at once.
                    await self._store.blobs.delete_unused()
            included = self.stored_bytes.added.copy(), self._store_bytes.added.copy()
            started = time.monotonic()
            if has_quota:
                stored = await self._read(usage.stored_bytes)
            self.stored_bytes.replace(stored, included[0])
            if has_cap:
                total[None] = await database.read(partial(size.used_bytes, database.driver))
            self._store_bytes.replace(total, included[1])
            return time.monotonic() - started

    async def recount_workspaces(self) -> None:
        """Done whenever one is opened, which unlike a call can afford a query."""
        self.workspaces.read = await self._read(self._store.usage.workspaces_elsewhere)

    async def survey(self) -> dict[str, Counter[Account]]:
        """Everyone's use as the store has it now, by the key of its quota, in the counts' units."""
        await self.exchange()
        log, read = self._store.usage, self._store.database.read
        return {
            "concurrent_calls": await read(log.calls_elsewhere) + self.calls.by_account,
            "cpu_seconds_per_day": await read(partial(usage.cpu_micros, day=usage.today())),
            "workspaces": await read(log.workspaces_elsewhere) + self.workspaces.by_account,
            "stored_mib": await read(usage.stored_bytes),
        }

    async def _publish_held(self) -> None:
        held = self.calls.by_account.copy(), self.workspaces.by_account.copy()
        # The rows of a replica that has lost its lease may have been deleted.
        state = (*held, self._store.saved_files.lease_losses) if any(held) else held
        if state != self._published:
            self._published = None  # A write that fails may still have been made.
            await self._store.usage.publish_held(*held)
            self._published = state

    async def _read(self, amounts: Callable[[Connection], Counter[Account]]) -> Counter[Subject]:
        table = self.table

        def by_subject(db: Connection) -> Counter[Subject]:
            found: Counter[Subject] = Counter()
            for account, amount in amounts(db).items():
                for subject in table.of(account):
                    found[subject] += amount
            return found

        return await self._store.database.read(by_subject)

    def _on_change(self, old: Snapshot, new: Snapshot) -> None:
        if new.policy.config is not old.policy.config:
            self.table = QuotaTable(new.policy.config)


async def _repeat(job: Callable[[], Awaitable[float]]) -> None:
    """A job that reads for long runs less often, so that it takes a small share of the time."""
    seconds = 0.0
    while True:
        await asyncio.sleep(max(ROUND_SECONDS, seconds * _PAUSE_FOR_EACH_SECOND_OF_READING))
        try:
            seconds = await job()
        except RequestError:
            pass  # The cause is in the log already. The last counts stay in force.
        except Exception:
            log.exception("Usage could not be counted.")
