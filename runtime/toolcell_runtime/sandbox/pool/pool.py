"""The warm pool: one cap on waiting containers, shared between tools by recent demand.

The rules it keeps:
- A sandbox leaves by `take` once and never comes back.
- It has just answered a ping when it is taken. So a dead container or a stalled engine is met
  while nothing has run, and costs the caller a short wait or UNAVAILABLE, never UNKNOWN.
- A start that a call waits for begins at once. Refill and teardown wait for a lull.
- An idle pool sets no timer.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any

from toolcell_runtime.core.errors import unavailable
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import Engine, EngineError
from toolcell_runtime.sandbox.pool.demand import Demand
from toolcell_runtime.sandbox.pool.health import Health
from toolcell_runtime.sandbox.pool.tool_pool import PoolStatus, ToolPool, next_move
from toolcell_runtime.sandbox.protocol.sandbox import Sandbox
from toolcell_runtime.sandbox.spec import BrokenTool, Spec

_log = logging.getLogger(__name__)

_LULL_SECONDS = 0.025
_LONGEST_DELAY_SECONDS = 0.25
_PATIENCE_SECONDS = 1.0
_PINGS_MISSED = 3
# Half of what running calls leave free by default.
_HOST_MEMORY_SHARE = 0.125


class Pool:
    def __init__(self, engine: Engine, config: SandboxConfig, *, standing: bool = True) -> None:
        self._standing = standing
        self.memory_bytes = engine.memory_bytes
        self.health = Health(engine, self._tend)
        self._engine = engine
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._lanes: dict[Spec, ToolPool] = {}
        self._wanted: deque[ToolPool] = deque()
        self._taken: dict[Sandbox, ToolPool] = {}
        self._retired: deque[Sandbox] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._starting = self._removing = 0
        self._timer: asyncio.TimerHandle | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._last_call = self._delayed_since = 0.0
        self._closed = False

    def serve(self, specs: Sequence[Spec]) -> None:
        """Name the tools now served, most wanted first."""
        by_tool = {lane.spec.tool: lane for lane in self._lanes.values() if lane.served}
        for lane in by_tool.values():
            lane.served = False
        for rank, spec in enumerate(specs):
            lane = self._lane(spec)
            lane.served = True
            if earlier := by_tool.get(spec.tool):
                lane.demand, lane.hits, lane.misses = earlier.demand, earlier.hits, earlier.misses
            lane.demand.place(rank, spec.min_warm)
        self._tend()

    def warm(self, spec: Spec) -> None:
        """A call is likely soon."""
        lane = self._lanes.get(spec)
        if lane and lane.served:
            lane.demand.hint(time.monotonic())
            self._tend()

    def expect(self, spec: Spec) -> None:
        """`take` is about to be called: begin its ping now, to overlap the work in between."""
        self._last_call = time.monotonic()
        if lane := self._lanes.get(spec):
            for sandbox in lane.ready:
                if not sandbox.proven:
                    sandbox.ping()
                    return

    async def take(self, spec: Spec, *, keep: bool = False) -> Sandbox:
        """Raises RequestError(UNAVAILABLE) in bounded time, or BrokenTool."""
        self.health.require()
        lane = self._lane(spec)
        self._last_call = now = time.monotonic()
        lane.demand.record(now)
        lane.busy += 1
        try:
            while True:
                sandbox = lane.ready.popleft() if lane.ready else await self._wait(lane)
                sandbox.on_death = None
                if await self._answers(sandbox):
                    break
        except BaseException:
            lane.busy -= 1
            raise
        finally:
            self._tend_in_a_lull()
        lane.hits += sandbox.warm
        lane.misses += not sandbox.warm
        sandbox.keep = keep
        self._taken[sandbox] = lane
        return sandbox

    def retire(self, sandbox: Sandbox) -> None:
        if lane := self._taken.pop(sandbox, None):
            lane.busy -= 1
            self._last_call = time.monotonic()
            self._discard(sandbox)

    def status(self) -> PoolStatus:
        tools = {spec.tool: lane.status() for spec, lane in self._lanes.items() if lane.served}
        return PoolStatus(self.health.problem, tools)

    async def close(self) -> None:
        """Stop all work. The engine's own `close` removes the containers."""
        self._closed = True
        self.health.close()
        for lane in self._lanes.values():
            lane.refuse(unavailable("SHUTTING_DOWN", "The runtime is stopping."))
        for pending in (self._timer, self._alarm, *self._tasks):
            if pending:
                pending.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _lane(self, spec: Spec) -> ToolPool:
        if not (lane := self._lanes.get(spec)):
            lane = self._lanes[spec] = ToolPool(spec, Demand(self._standing))
        return lane

    async def _answers(self, sandbox: Sandbox) -> bool:
        try:
            for _ in range(_PINGS_MISSED):
                pong = sandbox.ping()
                if not pong or (await asyncio.wait((pong,), timeout=_PATIENCE_SECONDS))[0]:
                    if sandbox.alive:
                        return True
                    break
                await self.health.check()
                self.health.require()
        except BaseException:
            self._discard(sandbox)
            raise
        self._discard(sandbox)
        return False

    async def _wait(self, lane: ToolPool) -> Sandbox:
        began = time.monotonic()
        if lane.failure and began < lane.rests_until:
            raise _refusal(lane.failure)
        waiter: asyncio.Future[Sandbox] = self._loop.create_future()
        lane.waiters.append(waiter)
        self._wanted.append(lane)
        self._tend()
        try:
            while not (await asyncio.wait((waiter,), timeout=_PATIENCE_SECONDS))[0]:
                await self.health.check()
                self.health.require()
                # Later than a start's own limit, whose failure says more.
                if time.monotonic() - began > self._config.start_seconds + 5:
                    raise unavailable("NO_SANDBOX", "Nothing ran: no sandbox started in time.")
        except BaseException:
            if not waiter.done():
                lane.waiters.remove(waiter)
            elif not waiter.exception():
                self._offer(lane, waiter.result())
            raise
        return waiter.result()

    def _offer(self, lane: ToolPool, sandbox: Sandbox) -> None:
        if lane.waiters:
            lane.waiters.popleft().set_result(sandbox)
            return

        def replace(_: Sandbox) -> None:
            lane.ready.remove(sandbox)
            lane.back_off(time.monotonic())
            self._discard(sandbox)

        sandbox.warm = True
        sandbox.on_death = replace
        lane.ready.append(sandbox)

    def _discard(self, sandbox: Sandbox) -> None:
        sandbox.alive = False
        sandbox.on_death = None
        self._retired.append(sandbox)
        self._tend_in_a_lull()

    def _tend_in_a_lull(self) -> None:
        if not self._timer and not self._closed:
            self._delayed_since = time.monotonic()
            self._timer = self._loop.call_later(_LULL_SECONDS, self._look_for_a_lull)

    def _look_for_a_lull(self) -> None:
        now = time.monotonic()
        wait = min(self._last_call + _LULL_SECONDS, self._delayed_since + _LONGEST_DELAY_SECONDS)
        if wait - now > 0.001:
            self._timer = self._loop.call_later(wait - now, self._look_for_a_lull)
        else:
            self._timer = None
            self._tend()

    def _tend(self) -> None:
        if self._closed:
            return
        slots = self._config.parallel_starts
        while self._retired and self._removing < 2 * slots:
            self._removing += 1
            self._spawn(self._remove(self._retired.popleft()))
        # Starts wait on teardown, so that dead containers cannot pile up.
        while self._starting < slots and len(self._retired) < slots and not self.health.problem:
            if not (lane := self._next_to_start()):
                break
            lane.starting += 1
            self._starting += 1
            self._spawn(self._start(lane))

    def _next_to_start(self) -> ToolPool | None:
        while self._wanted:
            if (lane := self._wanted.popleft()).supply < 0:
                return lane
        now = time.monotonic()
        lanes = self._served_lanes()
        if needy := next((lane for lane in self._lanes.values() if lane.supply < 0), None):
            return needy
        if resting := [lane.rests_until for lane in lanes if lane.rests_until > now]:
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_later(min(resting) - now + 0.01, self._tend)
        memory = self.memory_bytes * _HOST_MEMORY_SHARE or math.inf
        grow, shrink = next_move(lanes, self._config.warm, memory, now)
        if shrink:
            self._discard(shrink.ready.pop())
        return grow

    def _served_lanes(self) -> list[ToolPool]:
        """Clears away the others as they fall idle."""
        for lane in [lane for lane in self._lanes.values() if not lane.served]:
            while lane.ready:
                self._discard(lane.ready.pop())
            if not (lane.busy or lane.starting):
                del self._lanes[lane.spec]
        return [lane for lane in self._lanes.values() if lane.served]

    async def _start(self, lane: ToolPool) -> None:
        sandbox = Sandbox(lane.spec)
        try:
            await sandbox.start(self._engine)
            lane.footprint = await sandbox.prepare(self._config.start_seconds)
        except Exception as error:
            if sandbox.id:
                self._discard(sandbox)
            await self._note_failure(lane, error)
        else:
            lane.stumbled = False
            if lane.failure:
                lane.failure, lane.setbacks, lane.rests_until = None, 0, 0.0
            if sandbox.alive:
                self._offer(lane, sandbox)
            else:
                self._discard(sandbox)
                await self._note_failure(lane, BrokenTool(f"{lane.spec.tool} ended as it loaded."))
        finally:
            lane.starting -= 1
            self._starting -= 1
        self._tend_now_or_in_a_lull()

    async def _note_failure(self, lane: ToolPool, error: Exception) -> None:
        if not isinstance(error, BrokenTool):
            await self.health.check()
            if not self.health.problem and not lane.stumbled:
                # One start can fail by chance, and those who wait are better served by another.
                lane.stumbled = True
                _log.warning("A sandbox for %s did not start: %s", lane.spec.tool, error)
                return
        if not self.health.problem:
            if str(error) != str(lane.failure):
                expected = isinstance(error, BrokenTool | EngineError)
                _log.error("%s cannot start: %s", lane.spec.tool, error, exc_info=not expected)
            lane.failure = error
            lane.back_off(time.monotonic())
        lane.refuse(_refusal(error))

    async def _remove(self, sandbox: Sandbox) -> None:
        try:
            await sandbox.container.remove()
        except EngineError as error:
            _log.warning("Sandbox %s is left for the sweep: %s", sandbox.id[:12], error)
        finally:
            self._removing -= 1
        self._tend_now_or_in_a_lull()

    def _tend_now_or_in_a_lull(self) -> None:
        if self._wanted or time.monotonic() > self._last_call + _LULL_SECONDS:
            self._tend()
        else:
            self._tend_in_a_lull()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _refusal(failure: Exception) -> Exception:
    if isinstance(failure, BrokenTool):
        return BrokenTool(str(failure))
    return unavailable("NO_SANDBOX", f"Nothing ran: no sandbox could be started. {failure}")
