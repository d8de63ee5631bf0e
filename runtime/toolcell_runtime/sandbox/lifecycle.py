"""Opens a pool on the configured engine, removes orphaned containers, and closes both."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import INSTANCE_LABEL, STORE_LABEL, Engine, EngineError
from toolcell_runtime.sandbox.engines.selection import NoEngine, open_engine
from toolcell_runtime.sandbox.folders import ProtectedPaths
from toolcell_runtime.sandbox.pool.pool import Pool

_log = logging.getLogger(__name__)

_SWEEP_SECONDS = 15

LiveInstances = Callable[[], Awaitable[Container[str]]]


@asynccontextmanager
async def open_pool(
    config: SandboxConfig,
    home: Path,
    *,
    store_id: str,
    instance_id: str,
    live_instances: LiveInstances,
    protected: ProtectedPaths = tuple,
    keep_warm: bool = True,
    connect: bool = True,
) -> AsyncIterator[Pool]:
    """Raises SetupError if the engine is missing, or cannot enforce a limit.

    No granted folder may overlap `home` or the paths that `protected` returns. Unless `keep_warm`,
    only `Pool.warm` starts a sandbox early. Unless `connect`, every call is refused.
    """
    if not connect:
        pool = Pool(NoEngine(), config)
        pool.health.problem = NoEngine.PROBLEM
        yield pool
        return
    labels = {STORE_LABEL: store_id, INSTANCE_LABEL: instance_id}
    engine = await open_engine(config, labels, lambda: (home, *protected()))
    pool = Pool(engine, config, keep_warm=keep_warm)
    sweeper = asyncio.create_task(_sweep_orphans(engine, pool, instance_id, live_instances))
    try:
        yield pool
    finally:
        sweeper.cancel()
        await pool.close()
        try:
            await engine.close()
        except EngineError as error:
            _log.warning("Some sandboxes may remain until a runtime next starts: %s", error)


def open_separate_pool(
    config: SandboxConfig, home: Path, purpose: str
) -> AbstractAsyncContextManager[Pool]:
    """With labels of its own, so that no runtime sweeps its sandboxes and it sweeps no others."""
    name = f"{purpose}-{secrets.token_hex(6)}"

    async def live_instances() -> list[str]:
        return [name]

    return open_pool(config, home, store_id=name, instance_id=name, live_instances=live_instances)


async def _sweep_orphans(
    engine: Engine, pool: Pool, instance_id: str, live_instances: LiveInstances
) -> None:
    """Keep removing this store's containers that no live runtime owns.

    The containers that are left show how many runtimes share the host.
    """
    while True:
        try:
            # Listed first: an instance holds its lease before it starts any container.
            owners = await engine.owners()
            others = {name: owner for name, owner in owners.items() if owner != instance_id}
            live = await live_instances() if others else ()
            pool.share_host_with(len({owner for owner in others.values() if owner in live}))
            for name, owner in others.items():
                if owner not in live:
                    await engine.sweep(name)
        except EngineError:
            await pool.health.check()
        except Exception as error:
            _log.warning("Orphaned sandboxes could not be removed, and will be retried: %s", error)
        await asyncio.sleep(_SWEEP_SECONDS)
