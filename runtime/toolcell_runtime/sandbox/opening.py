"""A pool's whole life: check the engine, sweep up after the dead, and leave nothing behind."""

import asyncio
import importlib.util
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import Engine, EngineError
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
    protected: Callable[[], Iterable[Path]] = tuple,
    standing: bool = True,
    connect: bool = True,
) -> AsyncIterator[Pool]:
    """Raises SetupError if the engine is missing, or cannot enforce a limit.

    No granted folder may overlap `home` or what `protected` gives. Unless `standing`, only
    `Pool.warm` starts a sandbox early. Unless `connect`, there is no engine and no call can run.
    """
    if not connect:
        # A pool does not touch an engine that has a problem, and nothing will clear this one.
        pool = Pool(cast(Engine, SimpleNamespace(memory_bytes=0)), config)
        pool.health.problem = "This runtime was started without a container engine."
        yield pool
        return
    engine = await _open_engine(config, lambda: (home, *protected()), store_id, instance_id)
    pool = Pool(engine, config, standing=standing)
    sweeper = asyncio.create_task(_keep_sweeping(engine, pool, instance_id, live_instances))
    try:
        yield pool
    finally:
        sweeper.cancel()
        await pool.close()
        try:
            await engine.close()
        except EngineError as error:
            _log.warning("Sandboxes may be left for a later runtime to sweep: %s", error)


async def _open_engine(
    config: SandboxConfig, protected: Callable[[], Iterable[Path]], store_id: str, instance_id: str
) -> Engine:
    if config.engine == "kubernetes":
        if not importlib.util.find_spec("kubernetes_asyncio"):
            raise SetupError("The Kubernetes engine needs `pip install 'toolcell[kubernetes]'`.")
        from toolcell_runtime.sandbox.engines.kubernetes.engine import KubernetesEngine

        return await KubernetesEngine.open(config, store_id=store_id, instance_id=instance_id)
    from toolcell_runtime.sandbox.engines.docker.engine import open_engine

    return await open_engine(config, protected, store_id, instance_id)


async def _keep_sweeping(
    engine: Engine, pool: Pool, instance_id: str, live_instances: LiveInstances
) -> None:
    while True:
        try:
            # Listed first: an instance holds its lease before it starts any container.
            owners = await engine.owners()
            if others := {name: owner for name, owner in owners.items() if owner != instance_id}:
                live = await live_instances()
                for name, owner in others.items():
                    if owner not in live:
                        await engine.sweep(name)
        except EngineError:
            await pool.health.check()
        except Exception as error:
            _log.warning("The sweep for dead runtimes' sandboxes will be tried again: %s", error)
        await asyncio.sleep(_SWEEP_SECONDS)
