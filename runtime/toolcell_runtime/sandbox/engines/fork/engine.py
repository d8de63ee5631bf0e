"""Forks the sandboxes of Toolcell's own images, and gives all others a Docker container.

A helper exits when its stream closes, as a sandbox's container does, and its sandboxes end with it.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Self

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.docker.engine import DockerEngine
from toolcell_runtime.sandbox.engines.engine import Container, EngineError, Receiver
from toolcell_runtime.sandbox.engines.fork.helper import Helper
from toolcell_runtime.sandbox.engines.fork.preloading import plan_for
from toolcell_runtime.sandbox.folders import ProtectedPaths
from toolcell_runtime.sandbox.spec import Spec

# A template or a helper ends after it has had no sandbox for one to two such periods.
_IDLE_SECONDS = 300


class ForkEngine:
    """An `Engine` with one helper container for each image and set of granted folders in use."""

    def __init__(self, docker: DockerEngine, config: SandboxConfig) -> None:
        self.memory_bytes = docker.memory_bytes
        self.ping, self.owners, self.sweep = docker.ping, docker.owners, docker.sweep
        self._docker = docker
        self._config = config
        self._helpers: dict[object, asyncio.Task[Helper]] = {}
        self._tasks = TaskSet()
        self._tasks.start(self._end_idle_helpers())

    @classmethod
    async def open(
        cls, config: SandboxConfig, labels: Mapping[str, str], protected: ProtectedPaths
    ) -> Self:
        docker = await DockerEngine.open(config, labels, protected)
        if docker.host.gvisor:
            await docker.close()
            raise SetupError(
                f"Docker's default runtime is gVisor ({docker.host.runtime}), which the fork "
                'engine cannot use. Set engine = "docker" under [sandbox].'
            )
        return cls(docker, config)

    async def start(self, spec: Spec, receiver: Receiver) -> Container:
        if self._config.engine_for(spec) != "fork":
            return await self._docker.start(spec, receiver)
        helper = await self._helper_for(spec)
        if helper.problem:
            raise EngineError(helper.problem)
        return helper.fork(plan_for(spec), receiver)

    async def check(self, specs: list[Spec]) -> None:
        """A helper makes a trial sandbox as it starts, so this starts one."""
        for spec in specs:
            if self._config.engine_for(spec) == "fork" and not spec.folders:
                await self._helper_for(spec)
                return

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._docker.close()

    async def _helper_for(self, spec: Spec) -> Helper:
        # A helper would go on showing a folder that has been replaced, so that gets a new helper.
        key = spec.program.image, spec.folders, await self._docker.folder_identities(spec)
        starting = self._helpers.get(key)
        if not starting or _has_ended(starting):
            starting = self._helpers[key] = self._tasks.start(self._start_helper(spec, starting))
        return await asyncio.shield(starting)

    async def _start_helper(self, spec: Spec, earlier: asyncio.Task[Helper] | None) -> Helper:
        if earlier and not earlier.exception():
            await earlier.result().remove()
        helper = Helper()
        await helper.start(self._docker, spec, self._config.start_seconds)
        return helper

    async def _end_idle_helpers(self) -> None:
        while True:
            since = time.monotonic()
            await asyncio.sleep(_IDLE_SECONDS)
            idle = []
            for key, starting in list(self._helpers.items()):
                if starting.done() and not starting.exception():
                    helper = starting.result()
                    if helper.problem or helper.drop_templates(unused_since=since):
                        del self._helpers[key]
                        idle.append(helper)
            for helper in idle:
                with contextlib.suppress(EngineError):  # The sweep of orphans will find it.
                    await helper.remove()


def _has_ended(starting: asyncio.Task[Helper]) -> bool:
    return starting.done() and bool(starting.exception() or starting.result().problem)
