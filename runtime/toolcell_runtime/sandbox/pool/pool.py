"""The warm pool: starts sandboxes ahead of calls, and gives each to one call.

The rules it keeps:
- A sandbox leaves by `take` once and never comes back.
- It has just answered a ping when it is taken. So a dead container or a stalled engine is met
  while nothing has run, and costs the caller a short wait or UNAVAILABLE, never UNKNOWN.
- A start that a call waits for begins at once. Refills and removals wait for a pause in calls,
  so that they do not compete with a call for the CPU.
- Callers take turns at starts and at new sandboxes. A tool that has just given out its last one
  is refilled even while calls of other tools wait.
- An idle pool sets no timer.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from toolcell_runtime.core.errors import SetupError, unavailable
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import Engine, EngineError
from toolcell_runtime.sandbox.pool.demand import Demand
from toolcell_runtime.sandbox.pool.health import Health
from toolcell_runtime.sandbox.pool.round_robin import RoundRobin
from toolcell_runtime.sandbox.pool.shortage import Shortage
from toolcell_runtime.sandbox.pool.sizing import warm_targets
from toolcell_runtime.sandbox.pool.tool_pool import ToolPool, ToolStatus
from toolcell_runtime.sandbox.protocol.sandbox import Sandbox
from toolcell_runtime.sandbox.spec import BrokenTool, Spec

_log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.025
_HEALTH_CHECK_SECONDS = 1.0
_PING_WAITS = 3
# For warm sandboxes: half of the memory that running calls leave free by default.
_HOST_MEMORY_SHARE = 0.125


class PoolStatus(NamedTuple):
    engine_problem: str
    tools: dict[str, ToolStatus]
    advice: str = ""


class Pool:
    """All the sandboxes of one runtime. `open_pool` owns it, and sizing.py decides its size."""

    def __init__(self, engine: Engine, config: SandboxConfig, *, keep_warm: bool = True) -> None:
        self._keep_warm = keep_warm
        self.memory_bytes = engine.memory_bytes
        """This runtime's share of the host's memory, or 0 if sandboxes do not share one host."""
        self.on_memory_change: Callable[[int], None] = lambda _: None
        self.health = Health(engine, self._reconcile)
        self.engine_for = config.engine_for
        self._engine = engine
        self._config = config
        self._longest_delay = config.capabilities.refill_delay_seconds
        self._pause = min(_PAUSE_SECONDS, self._longest_delay / 2)
        # No other engine can keep an OCI runtime that the operator has chosen.
        self._shortage = Shortage("" if config.runtime else config.capabilities.faster_engine)
        self._loop = asyncio.get_running_loop()
        self._tools: dict[Spec, ToolPool] = {}
        self._start_queue = RoundRobin[ToolPool]()
        self._taken: dict[Sandbox, ToolPool] = {}
        self._emptied: set[ToolPool] = set()
        self._retired: deque[Sandbox] = deque()
        self._tasks = TaskSet()
        self._starting = self._removing = 0
        self._pause_timer: asyncio.TimerHandle | None = None
        self._retry_timer: asyncio.TimerHandle | None = None
        self._last_call = self._delayed_since = 0.0
        self._closed = False

    def serve(self, specs: Sequence[Spec]) -> None:
        """Name the tools now served, most wanted first."""
        by_name = {tool.spec.tool: tool for tool in self._tools.values() if tool.served}
        for tool in by_name.values():
            tool.served = False
        for rank, spec in enumerate(specs):
            tool = self._tool_pool(spec)
            tool.served = True
            if earlier := by_name.get(spec.tool):
                tool.demand, tool.hits, tool.misses = earlier.demand, earlier.hits, earlier.misses
            tool.demand.configure(rank, spec.min_warm)
        self._reconcile()

    async def check_engine(self) -> None:
        """Raises SetupError if the engine cannot enforce a limit on the tools that are served."""
        try:
            await self._engine.check([spec for spec, tool in self._tools.items() if tool.served])
        except (EngineError, BrokenTool) as error:
            raise SetupError(str(error)) from error

    def share_host_with(self, other_runtimes: int) -> None:
        if (share := self._engine.memory_bytes // (1 + other_runtimes)) != self.memory_bytes:
            self.memory_bytes = share
            self.on_memory_change(share)
            self._reconcile()

    def warm(self, spec: Spec) -> None:
        """Hint that a call is likely soon, so that a sandbox is started for it."""
        tool = self._tools.get(spec)
        if tool and tool.served:
            tool.demand.record_hint(time.monotonic())
            self._reconcile()

    def expect(self, spec: Spec) -> None:
        """`take` is about to be called: begin its ping now, to overlap the work in between."""
        self._last_call = time.monotonic()
        if tool := self._tools.get(spec):
            for sandbox in tool.ready:
                if not sandbox.recently_pinged:
                    sandbox.ping()
                    return

    async def take(self, spec: Spec, caller: str = "") -> Sandbox:
        """A live sandbox, to be given to `retire` afterwards.

        Raises RequestError(UNAVAILABLE) in bounded time, or BrokenTool.
        """
        self.health.require()
        tool = self._tool_pool(spec)
        self._last_call = now = time.monotonic()
        tool.demand.record_call(now)
        tool.busy += 1
        try:
            while True:
                if tool.ready:
                    sandbox = tool.ready.popleft()
                else:
                    sandbox = await self._wait_for_start(tool, caller)
                sandbox.on_death = None
                if await self._answers_ping(sandbox):
                    break
        except BaseException:
            tool.busy -= 1
            raise
        finally:
            self._reconcile_in_pause()
        if not tool.spare and not tool.waiters:
            self._emptied.add(tool)
        tool.hits += sandbox.warm
        tool.misses += not sandbox.warm
        if not sandbox.warm and (advice := self._shortage.record_miss(now)):
            _log.warning("%s", advice)
        self._taken[sandbox] = tool
        sandbox.container.mark_in_use()
        return sandbox

    def retire(self, sandbox: Sandbox) -> None:
        if tool := self._taken.pop(sandbox, None):
            tool.busy -= 1
            self._last_call = time.monotonic()
            self._discard(sandbox)

    def status(self) -> PoolStatus:
        tools = {spec.tool: tool.status() for spec, tool in self._tools.items() if tool.served}
        return PoolStatus(self.health.problem, tools, self._shortage.advice(time.monotonic()))

    async def close(self) -> None:
        """Stop all work. The engine's own `close` removes the containers."""
        self._closed = True
        self.health.close()
        for tool in self._tools.values():
            tool.fail_waiters(unavailable("SHUTTING_DOWN", "The runtime is stopping."))
        for timer in filter(None, (self._pause_timer, self._retry_timer)):
            timer.cancel()
        await self._tasks.cancel()

    def _tool_pool(self, spec: Spec) -> ToolPool:
        if not (tool := self._tools.get(spec)):
            tool = self._tools[spec] = ToolPool(spec, Demand(self._keep_warm))
        return tool

    async def _answers_ping(self, sandbox: Sandbox) -> bool:
        try:
            for _ in range(_PING_WAITS):
                pong = sandbox.ping()
                if not pong or (await asyncio.wait((pong,), timeout=_HEALTH_CHECK_SECONDS))[0]:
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

    async def _wait_for_start(self, tool: ToolPool, caller: str) -> Sandbox:
        began = time.monotonic()
        if tool.failure and began < tool.retry_at:
            raise _error_for_caller(tool.failure)
        waiter: asyncio.Future[Sandbox] = self._loop.create_future()
        tool.waiters.append(caller, waiter)
        self._start_queue.append(caller, tool)
        self._reconcile()
        try:
            while not (await asyncio.wait((waiter,), timeout=_HEALTH_CHECK_SECONDS))[0]:
                await self.health.check()
                self.health.require()
                # Longer than a start's own time limit, whose error names the cause.
                if time.monotonic() - began > self._config.start_seconds + 5:
                    raise unavailable("NO_SANDBOX", "Nothing ran: no sandbox started in time.")
        except BaseException:
            if not waiter.done():
                tool.waiters.remove(caller, waiter)
            elif not waiter.exception():
                self._offer(tool, waiter.result())
            raise
        return waiter.result()

    def _offer(self, tool: ToolPool, sandbox: Sandbox) -> None:
        if tool.waiters:
            tool.waiters.pop().set_result(sandbox)
            return

        def replace() -> None:
            tool.ready.remove(sandbox)
            tool.back_off(time.monotonic())
            self._discard(sandbox)

        sandbox.warm = True
        sandbox.on_death = replace
        tool.ready.append(sandbox)

    def _discard(self, sandbox: Sandbox) -> None:
        sandbox.alive = False
        sandbox.on_death = None
        self._retired.append(sandbox)
        self._reconcile_in_pause()

    def _reconcile_in_pause(self) -> None:
        if not self._pause_timer and not self._closed:
            self._delayed_since = time.monotonic()
            self._pause_timer = self._loop.call_later(self._pause, self._check_for_pause)

    def _check_for_pause(self) -> None:
        due = min(self._last_call + self._pause, self._delayed_since + self._longest_delay)
        if (wait := due - time.monotonic()) > 0.001:
            self._pause_timer = self._loop.call_later(wait, self._check_for_pause)
        else:
            self._pause_timer = None
            self._reconcile()

    def _reconcile_after_task(self) -> None:
        if self._start_queue or time.monotonic() > self._last_call + self._pause:
            self._reconcile()
        else:
            self._reconcile_in_pause()

    def _reconcile(self) -> None:
        """Remove used sandboxes, start those that calls wait for, and then refill."""
        if self._closed:
            return
        slots = self._config.parallel_starts
        while self._retired and self._removing < 2 * slots:
            self._removing += 1
            self._tasks.start(self._remove(self._retired.popleft()))
        # Starts wait for removals, so that used containers cannot pile up.
        if len(self._retired) >= slots or self.health.problem:
            return
        if self._emptied and self._start_queue and self._starting < slots:
            self._resize(1, only=self._emptied)
            self._emptied.clear()
        while self._starting < slots and (tool := self._next_waiting()):
            self._begin_start(tool)
        if self._starting < slots:
            self._emptied.clear()
            self._drop_unserved()
            self._resize(slots - self._starting)

    def _next_waiting(self) -> ToolPool | None:
        """The tool of the next call that waits with no start under way for it."""
        while self._start_queue:
            if (tool := self._start_queue.pop()).spare < 0:
                return tool
        # A call whose start failed has left the queue, and still waits.
        return next((tool for tool in self._tools.values() if tool.spare < 0), None)

    def _drop_unserved(self) -> None:
        for tool in [tool for tool in self._tools.values() if not tool.served]:
            while tool.ready:
                self._discard(tool.ready.pop())
            if not (tool.busy or tool.starting):
                del self._tools[tool.spec]

    def _resize(self, starts: int, only: Container[ToolPool] | None = None) -> None:
        """With `only`, no other tool gets a start."""
        now = time.monotonic()
        tools = [tool for tool in self._tools.values() if tool.served]
        memory = self.memory_bytes * _HOST_MEMORY_SHARE or math.inf
        counts = [tool.counts(starts if only is None or tool in only else 0, now) for tool in tools]
        targets = warm_targets(counts, self._config.warm, memory, starts)
        for tool, target in zip(tools, targets, strict=True):
            while tool.spare > target:
                self._discard(tool.ready.pop())
            while tool.spare < target:
                self._begin_start(tool)
        if retries := [tool.retry_at for tool in tools if tool.retry_at > now]:
            if self._retry_timer:
                self._retry_timer.cancel()
            self._retry_timer = self._loop.call_later(min(retries) - now + 0.01, self._reconcile)

    def _begin_start(self, tool: ToolPool) -> None:
        tool.starting += 1
        self._starting += 1
        self._tasks.start(self._start(tool))

    async def _start(self, tool: ToolPool) -> None:
        sandbox = Sandbox(tool.spec)
        try:
            await sandbox.start(self._engine)
            loaded_bytes = await sandbox.load(
                self._config.start_seconds, is_awaited=lambda: bool(tool.waiters)
            )
        except Exception as error:
            if sandbox.id:
                self._discard(sandbox)
            await self._handle_failure(tool, error)
        else:
            tool.bytes_each = loaded_bytes or tool.bytes_each
            tool.start_was_retried = False
            if tool.failure:
                tool.failure, tool.backoffs, tool.retry_at = None, 0, 0.0
            self._offer(tool, sandbox)
        finally:
            tool.starting -= 1
            self._starting -= 1
        self._reconcile_after_task()

    async def _handle_failure(self, tool: ToolPool, error: Exception) -> None:
        if not isinstance(error, BrokenTool):
            await self.health.check()
            if not self.health.problem and not tool.start_was_retried:
                # A start can fail by chance, so try once more before failing the waiting calls.
                tool.start_was_retried = True
                _log.warning("A sandbox for %s did not start: %s", tool.spec.tool, error)
                return
        if not self.health.problem:
            if str(error) != str(tool.failure):
                expected = isinstance(error, BrokenTool | EngineError)
                _log.error("%s cannot start: %s", tool.spec.tool, error, exc_info=not expected)
            tool.failure = error
            tool.back_off(time.monotonic())
        tool.fail_waiters(_error_for_caller(error))

    async def _remove(self, sandbox: Sandbox) -> None:
        try:
            await sandbox.container.remove()
        except EngineError as error:
            _log.warning("Sandbox %s is not yet removed: %s", sandbox.id[:12], error)
        finally:
            self._removing -= 1
        self._reconcile_after_task()


def _error_for_caller(failure: Exception) -> Exception:
    if isinstance(failure, BrokenTool):
        return BrokenTool(str(failure))
    return unavailable("NO_SANDBOX", f"Nothing ran: no sandbox could be started. {failure}")
