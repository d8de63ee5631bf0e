"""Opens the engine that `[sandbox] engine` names."""

import importlib.util
from collections.abc import Mapping
from typing import NoReturn

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import Engine, EngineError
from toolcell_runtime.sandbox.folders import ProtectedPaths


async def open_engine(
    config: SandboxConfig, labels: Mapping[str, str], protected: ProtectedPaths
) -> Engine:
    """Each engine is imported only if chosen, since its libraries may not be installed."""
    match config.engine:
        case "docker":
            from toolcell_runtime.sandbox.engines.docker.engine import DockerEngine

            return await DockerEngine.open(config, labels, protected)
        case "fork":
            from toolcell_runtime.sandbox.engines.fork.engine import ForkEngine

            return await ForkEngine.open(config, labels, protected)
        case "kubernetes":
            if not importlib.util.find_spec("kubernetes_asyncio"):
                raise SetupError(
                    "The Kubernetes engine needs `pip install 'toolcell[kubernetes]'`."
                )
            from toolcell_runtime.sandbox.engines.kubernetes.engine import KubernetesEngine

            return await KubernetesEngine.open(config, labels)


class NoEngine:
    """The engine of a runtime that runs no tools. Every request to it fails."""

    PROBLEM = "This runtime was started without a container engine."
    memory_bytes = 0

    async def _fail(self, *_: object, **__: object) -> NoReturn:
        raise EngineError(self.PROBLEM)

    start = check = ping = owners = sweep = close = _fail
