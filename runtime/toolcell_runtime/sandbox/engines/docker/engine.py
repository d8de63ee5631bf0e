"""Sandboxes as Docker containers.

Each removes itself when it exits, and exits when its stream closes, so even a runtime that is
killed leaves only those that it had created and not yet started.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

import docker

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.docker_host import DockerHost, connect, find
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.docker import hardening
from toolcell_runtime.sandbox.engines.docker.api import Rejected, ask, in_thread
from toolcell_runtime.sandbox.engines.docker.attach import Attachment
from toolcell_runtime.sandbox.engines.engine import (
    INSTANCE_LABEL,
    STORE_LABEL,
    TOOL_LABEL,
    ContainerExit,
    EngineError,
    Receiver,
)
from toolcell_runtime.sandbox.folders import check_folder
from toolcell_runtime.sandbox.spec import BrokenTool, Spec

_PING_SECONDS = 3
_KILL_SECONDS = 10
_REMOVE_SECONDS = 30
# Leaving a container to exit by itself saves the engine a process, the one that would kill it.
_EXIT_SECONDS = 2
_FOLDER_CHECK_SECONDS = 10


async def open_engine(
    config: SandboxConfig, protected: Callable[[], Iterable[Path]], store_id: str, instance_id: str
) -> "DockerEngine":
    endpoint = find()
    client = await in_thread(lambda: connect(endpoint))
    try:
        host = hardening.examine(await ask(client.info, _REMOVE_SECONDS), config.runtime)
    except EngineError as error:
        raise SetupError(str(error)) from error
    labels = {STORE_LABEL: store_id, INSTANCE_LABEL: instance_id}
    return DockerEngine(client, endpoint, host, config, protected, labels)


class DockerEngine:
    def __init__(
        self,
        client: docker.APIClient,
        endpoint: DockerHost,
        host: hardening.Host,
        config: SandboxConfig,
        protected: Callable[[], Iterable[Path]],
        labels: Mapping[str, str],
    ) -> None:
        self.memory_bytes = host.memory_bytes
        self.client = client
        self.held: dict[str, DockerContainer] = {}
        """By name, from before each is created until it is removed or given up on."""
        self._endpoint = endpoint
        self._host = host
        self._config = config
        self._protected = protected
        self._labels = labels
        self._images: dict[str, Mapping[str, Any]] = {}
        self._checked: dict[str, tuple[float, str]] = {}
        self._starts: set[asyncio.Task[None]] = set()

    async def start(self, spec: Spec, receiver: Receiver) -> "DockerContainer":
        settings = hardening.supervisor_settings(spec, self._host)
        container = DockerContainer(self, Attachment(receiver), settings)
        self.held[container.name] = container
        # Shielded, since the engine goes on with a request whether or not anyone waits for it.
        task = asyncio.create_task(self._start(spec, container))
        self._starts.add(task)
        task.add_done_callback(self._starts.discard)
        await asyncio.shield(task)
        return container

    async def _start(self, spec: Spec, container: "DockerContainer") -> None:
        seconds = self._config.start_seconds
        try:
            container.id = await ask(lambda: self._create(spec, container.name), seconds)
            try:
                async with asyncio.timeout(seconds):
                    await container.stream.open(
                        self._endpoint, self.client.api_version, container.id
                    )
            except OSError as error:
                raise EngineError("The Docker engine does not answer.") from error
            await ask(lambda: self.client.start(container.id), seconds)
        except Exception as error:
            container.stream.close()
            del self.held[container.name]
            if isinstance(error, Rejected) and container.id:
                await self.sweep(container.id)
            if isinstance(error, Rejected) and error.status == HTTPStatus.BAD_REQUEST:
                raise BrokenTool(f"{spec.tool} could not be started. {error}") from error
            raise

    def _create(self, spec: Spec, name: str) -> str:
        image = spec.program.image
        client: Any = self.client  # These two methods have no types.
        try:
            if image not in self._images:
                self._images[image] = client.inspect_image(image).get("Config") or {}
            folders = {name: self._folder(source) for name, source in spec.folders}
            labels = {**self._labels, TOOL_LABEL: spec.tool}
            body = hardening.container(spec, self._host, self._images[image], folders, labels)
            created = client.create_container_from_config(body, name)
        except docker.errors.ImageNotFound as error:
            raise BrokenTool(f"{spec.tool}'s image is gone. Run `toolcell build`.") from error
        except SetupError as error:
            raise BrokenTool(str(error)) from error
        if dropped := [text for text in created.get("Warnings") or () if "discarded" in text]:
            self.client.remove_container(created["Id"], force=True)
            raise EngineError(f"Docker cannot enforce a limit: {' '.join(dropped)}")
        return str(created["Id"])

    def _folder(self, source: str) -> str:
        until, path = self._checked.get(source, (0.0, ""))
        if time.monotonic() > until:
            path = str(check_folder(source, self._protected()))
            self._checked[source] = (time.monotonic() + _FOLDER_CHECK_SECONDS, path)
        return path

    async def ping(self) -> None:
        await ask(self.client.ping, _PING_SECONDS)

    async def owners(self) -> Mapping[str, str]:
        owners = {}
        for found in await self._list(STORE_LABEL):
            owner = found["Labels"].get(INSTANCE_LABEL, "")
            held = any(name.lstrip("/") in self.held for name in found["Names"] or ())
            owners[found["Id"]] = (
                "" if owner == self._labels[INSTANCE_LABEL] and not held else owner
            )
        return owners

    async def sweep(self, container_id: str, seconds: float = _REMOVE_SECONDS) -> None:
        def remove() -> None:
            with contextlib.suppress(docker.errors.NotFound):
                try:
                    self.client.remove_container(container_id, v=True, force=True)
                except docker.errors.APIError as error:
                    if error.status_code != HTTPStatus.CONFLICT:
                        raise
                    self.client.wait(container_id, int(seconds), "removed")

        await ask(remove, seconds)

    async def close(self) -> None:
        try:
            for container in list(self.held.values()):
                if container.id:
                    container.stream.close()
            await self.ping()
            await asyncio.gather(*self._starts, return_exceptions=True)
            await asyncio.gather(*(self.sweep(c["Id"]) for c in await self._list(INSTANCE_LABEL)))
        finally:
            for task in self._starts:
                task.cancel()
            for container in self.held.values():
                container.stream.close()
            self.client.close()

    async def _list(self, label: str) -> list[dict[str, Any]]:
        wanted = [f"{key}={self._labels[key]}" for key in {STORE_LABEL, label}]
        found = await ask(
            lambda: self.client.containers(all=True, filters={"label": wanted}), _REMOVE_SECONDS
        )
        return list(found)


class DockerContainer:
    def __init__(
        self, engine: DockerEngine, stream: Attachment, settings: Mapping[str, object]
    ) -> None:
        self.id = ""
        self.name = f"toolcell-{secrets.token_hex(8)}"
        self.settings = settings
        self.stream = stream
        self._engine = engine
        self._client = engine.client

    def write(self, data: bytes) -> None:
        self.stream.write(data)

    async def drain(self) -> None:
        await self.stream.writable.wait()

    async def kill(self) -> None:
        self.stream.close()
        await self._engine.sweep(self.id, _KILL_SECONDS)

    async def post_mortem(self) -> ContainerExit:
        # A supervisor may have closed its stream and lived on.
        await self.kill()
        events = await ask(self._events, _KILL_SECONDS)
        # The supervisor exits with 0 only when its stream is closed, and that was not our doing.
        exit_code = int(events.get("die", {}).get("exitCode", 0))
        if not exit_code and "oom" not in events:
            raise EngineError("The Docker engine dropped the sandbox's stream.")
        return ContainerExit(
            exit_code, "oom" in events, self.stream.last_words.decode(errors="replace")
        )

    def _events(self) -> dict[str, Mapping[str, str]]:
        """The engine's recent events outlive the container, where its state does not."""
        now = self._client.info()["SystemTime"]
        until: Any = f"{datetime.fromisoformat(now).timestamp():.6f}"  # The API takes fractions.
        found = self._client.events(1, until, {"container": self.id}, decode=True)
        return {event["Action"]: event["Actor"]["Attributes"] for event in found}

    async def remove(self) -> None:
        self.stream.close()
        try:
            try:
                await ask(
                    lambda: self._client.wait(self.id, _EXIT_SECONDS, "removed"), _EXIT_SECONDS
                )
            except EngineError as error:
                if not (isinstance(error, Rejected) and error.status == HTTPStatus.NOT_FOUND):
                    await self._engine.sweep(self.id)
        finally:
            self._engine.held.pop(self.name, None)
