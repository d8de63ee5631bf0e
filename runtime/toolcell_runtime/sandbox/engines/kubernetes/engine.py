"""Starts sandboxes as pods. A tool runs only once its pod is shown to have no network access."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Mapping
from typing import Self

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import (
    STORE_LABEL,
    EngineError,
    Receiver,
    owner_of,
)
from toolcell_runtime.sandbox.engines.kubernetes.api import Json, Pods
from toolcell_runtime.sandbox.engines.kubernetes.channel import Channel, make_identity
from toolcell_runtime.sandbox.engines.kubernetes.manifest import pod_for
from toolcell_runtime.sandbox.engines.kubernetes.pod import Pod, states, wait_until
from toolcell_runtime.sandbox.spec import BrokenTool, Spec

_ANSWER_SECONDS = 5
_STILL_STARTING = (None, "ContainerCreating")


class KubernetesEngine:
    """An `Engine` whose containers are the pods of one namespace."""

    memory_bytes = 0

    def __init__(self, pods: Pods, config: SandboxConfig, labels: Mapping[str, str]) -> None:
        self._pods = pods
        self._config = config
        self._labels = labels
        self._store_selector = f"{STORE_LABEL}={labels[STORE_LABEL]}"
        self._own_selector = ",".join(f"{key}={value}" for key, value in labels.items())
        self._held: set[str] = set()
        self._context, self._certificate = make_identity()

    @classmethod
    async def open(cls, config: SandboxConfig, labels: Mapping[str, str]) -> Self:
        pods = await Pods.connect(config.kubernetes, config.start_seconds * 0.9)
        engine = cls(pods, config, labels)
        try:
            await engine.ping()
        except EngineError as error:
            await pods.close()
            raise SetupError(
                f"Cannot list the pods of namespace {pods.namespace}. {error}"
            ) from None
        return engine

    async def start(self, spec: Spec, receiver: Receiver) -> Pod:
        if spec.program.base_image.startswith("sha256:"):
            raise BrokenTool(
                "A cluster cannot use this machine's images. Set [images] lock, and run "
                "`toolcell build --push REPOSITORY`."
            )
        name = f"toolcell-sandbox-{secrets.token_hex(8)}"
        manifest = pod_for(name, spec, self._config, self._labels, self._certificate)
        async with contextlib.AsyncExitStack() as undo:
            self._held.add(name)
            undo.push_async_callback(self._discard, name)
            await self._pods.create(manifest)
            await self._wait_until_running(name)
            socket = await self._pods.attach(name, "relay")
            channel = Channel(socket, self._context, self._config.kubernetes.silence_seconds / 4)
            undo.push_async_callback(channel.close)
            await self._check_isolation(channel)
            undo.pop_all()
        return Pod(self._pods, name, channel, receiver, lambda: self._held.discard(name))

    async def _wait_until_running(self, name: str) -> None:
        delay = "its node has not started it"

        def running(pod: Json) -> bool:
            nonlocal delay
            for condition in pod["status"].get("conditions", ()):
                if condition["type"] == "PodScheduled":
                    delay = condition.get("message") or "its node has not started it"
            if pod["status"]["phase"] == "Failed" and "reason" in pod["status"]:
                raise EngineError(f"The node refused the pod: {pod['status'].get('message')}")
            for container, state in states(pod).items():
                cause = state.get("terminated") or state.get("waiting") or {}
                if cause.get("reason") not in _STILL_STARTING:
                    raise BrokenTool(
                        f"The pod's {container} container cannot start: {cause['reason']}. "
                        f"{cause.get('message', '')}".strip()
                    )
            return bool(pod["status"]["phase"] == "Running")

        try:
            # A little short of the pool's own deadline, so that the caller learns the cause.
            async with asyncio.timeout(self._config.start_seconds * 0.9):
                if not await wait_until(self._pods, name, running):
                    raise EngineError("The pod was deleted before it ran.")
        except TimeoutError:
            raise EngineError(f"The pod did not run in time: {delay}") from None

    async def _check_isolation(self, channel: Channel) -> None:
        """Raises unless the relay found the pod's folders safe and its network cut off."""
        line = b""
        try:
            async with asyncio.timeout(self._config.start_seconds):
                await channel.handshake()
                while not line.endswith(b"\n"):
                    if not (data := await channel.read()):
                        raise channel.ended_early()
                    line += data
        except TimeoutError:
            raise EngineError("The pod's relay does not answer.") from None
        findings = json.loads(line)
        if findings["folder"]:
            raise BrokenTool(
                f"A granted folder holds {findings['folder']}, which is a socket, a pipe or "
                "Toolcell's own state. Grant a claim without it."
            )
        if findings["reached"]:
            raise EngineError(
                "Sandbox pods are not cut off from the network: one reached "
                f"{findings['reached']}. Apply the NetworkPolicy in deploy/kubernetes, on a "
                "network plugin that enforces it."
            )
        if findings["network"]:
            await self._check_canaries()

    async def _check_canaries(self) -> None:
        """A pod's failure to reach a canary proves isolation only if the runtime can reach it."""
        unproven = "Cannot establish that sandbox pods are cut off from the network"
        if not (canaries := self._config.kubernetes.canary_addresses()):
            raise EngineError(f"{unproven}: set [sandbox.kubernetes] canaries.")
        for host, port in canaries:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    _, writer = await asyncio.open_connection(host, port)
                writer.close()
            except OSError as error:
                raise EngineError(
                    f"{unproven}: the runtime cannot reach the canary {host}:{port} either."
                ) from error

    async def _discard(self, name: str) -> None:
        self._held.discard(name)
        with contextlib.suppress(EngineError):
            await self._pods.delete(name)

    async def check(self, specs: list[Spec]) -> None:
        """Each pod checks its own limits as it starts."""

    async def ping(self) -> None:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._pods.ping(self._own_selector)
        except TimeoutError:
            raise EngineError("Kubernetes does not answer.") from None

    async def owners(self) -> Mapping[str, str]:
        pods = await self._pods.labels(self._store_selector)
        return {
            name: owner_of(labels, self._labels, held=name in self._held)
            for name, labels in pods.items()
        }

    async def sweep(self, container_id: str) -> None:
        await self._pods.delete(container_id)

    async def close(self) -> None:
        try:
            await asyncio.gather(*map(self._discard, await self._pods.labels(self._own_selector)))
        finally:
            await self._pods.close()
