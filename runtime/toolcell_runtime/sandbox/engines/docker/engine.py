"""Sandboxes as Docker containers.

A container exits when its stream closes, and Docker then removes it. So a runtime that is killed
leaves only the containers that it had created and not yet started.
"""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from http import HTTPStatus
from typing import Any, Self

import docker

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.images.docker_host import DockerHost, connect, find
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.docker import hardening
from toolcell_runtime.sandbox.engines.docker.api import ApiError, call_docker, in_thread
from toolcell_runtime.sandbox.engines.docker.attach import Attachment
from toolcell_runtime.sandbox.engines.engine import (
    INSTANCE_LABEL,
    STORE_LABEL,
    TOOL_LABEL,
    ContainerExit,
    EngineError,
    Receiver,
    owner_of,
)
from toolcell_runtime.sandbox.folders import ProtectedPaths, check_folder
from toolcell_runtime.sandbox.spec import BrokenTool, Spec

_PING_SECONDS = 3
_KILL_SECONDS = 10
_REMOVE_SECONDS = 30
# How long a container gets to exit by itself, which spares Docker starting a process to kill it.
_EXIT_SECONDS = 2
_FOLDER_CHECK_SECONDS = 10

Adjust = Callable[[dict[str, Any], hardening.Host], dict[str, Any]]


class DockerEngine:
    """An `Engine` on one Docker daemon, which is known to enforce every limit."""

    def __init__(
        self,
        client: docker.APIClient,
        docker_host: DockerHost,
        host: hardening.Host,
        config: SandboxConfig,
        protected: ProtectedPaths,
        labels: Mapping[str, str],
    ) -> None:
        self.memory_bytes = host.memory_bytes
        self.client = client
        self.held: dict[str, DockerContainer] = {}
        """By name, from before each is created until it is removed or given up on."""
        self._docker_host = docker_host
        self.host = host
        self._config = config
        self._protected = protected
        self._labels = labels
        self._images: dict[str, Mapping[str, Any]] = {}
        self._checked_folders: dict[str, tuple[float, str]] = {}
        self._starts = TaskSet()

    @classmethod
    async def open(
        cls, config: SandboxConfig, labels: Mapping[str, str], protected: ProtectedPaths
    ) -> Self:
        docker_host = find()
        client = await in_thread(lambda: connect(docker_host))
        if docker_host.host.startswith("unix://"):
            # The library pools connections by URL, so it would keep idle ones for each container.
            client.headers["Connection"] = "close"
        try:
            host = hardening.examine(
                await call_docker(client.info, _REMOVE_SECONDS), config.runtime
            )
        except EngineError as error:
            raise SetupError(str(error)) from error
        return cls(client, docker_host, host, config, protected, labels)

    async def start(
        self, spec: Spec, receiver: Receiver, adjust: Adjust = lambda request, _: request
    ) -> "DockerContainer":
        """`adjust` changes the request to create the container, as for a fork engine's helper."""
        settings = hardening.supervisor_settings(spec, self.host)
        container = DockerContainer(self, Attachment(receiver), settings)
        self.held[container.name] = container
        # Shielded, since the engine goes on with a request whether or not anyone waits for it.
        await asyncio.shield(self._starts.start(self._start(spec, container, adjust)))
        return container

    async def _start(self, spec: Spec, container: "DockerContainer", adjust: Adjust) -> None:
        seconds = self._config.start_seconds
        try:
            container.id = await call_docker(
                lambda: self._create(spec, container.name, adjust), seconds
            )
            try:
                async with asyncio.timeout(seconds):
                    await container.stream.open(
                        self._docker_host, self.client.api_version, container.id
                    )
            except OSError as error:
                raise EngineError("The Docker engine does not answer.") from error
            await call_docker(lambda: self.client.start(container.id), seconds)
        except Exception as error:
            container.stream.close()
            del self.held[container.name]
            if isinstance(error, ApiError) and container.id:
                await self.sweep(container.id)
            if isinstance(error, ApiError) and error.status == HTTPStatus.BAD_REQUEST:
                raise BrokenTool(f"{spec.tool} could not be started. {error}") from error
            raise

    def _create(self, spec: Spec, name: str, adjust: Adjust) -> str:
        image = spec.program.image
        client: Any = self.client  # These two methods have no types.
        try:
            if image not in self._images:
                self._images[image] = client.inspect_image(image).get("Config") or {}
            folders = {name: self._check_folder(source) for name, source in spec.folders}
            labels = {**self._labels, TOOL_LABEL: spec.tool}
            body = hardening.container(spec, self.host, self._images[image], folders, labels)
            created = client.create_container_from_config(adjust(body, self.host), name)
        except docker.errors.ImageNotFound as error:
            raise BrokenTool(f"{spec.tool}'s image is gone. Run `toolcell build`.") from error
        except SetupError as error:
            raise BrokenTool(str(error)) from error
        if dropped := hardening.dropped_limits(created.get("Warnings") or ()):
            self.client.remove_container(created["Id"], force=True)
            raise EngineError(f"Docker cannot enforce a limit: {' '.join(dropped)}")
        return str(created["Id"])

    def _check_folder(self, source: str) -> str:
        until, path = self._checked_folders.get(source, (0.0, ""))
        if time.monotonic() > until:
            path = str(check_folder(source, self._protected()))
            self._checked_folders[source] = (time.monotonic() + _FOLDER_CHECK_SECONDS, path)
        return path

    async def folder_identities(self, spec: Spec) -> tuple[tuple[int, int], ...]:
        """Checks the granted folders as a start does, and returns each one's device and inode."""

        def identify() -> tuple[tuple[int, int], ...]:
            try:
                found = [os.stat(self._check_folder(source)) for _, source in spec.folders]
            except (SetupError, OSError) as error:
                raise BrokenTool(str(error)) from error
            return tuple((status.st_dev, status.st_ino) for status in found)

        return await in_thread(identify) if spec.folders else ()

    async def check(self, specs: list[Spec]) -> None:
        """`open` has already asked Docker about each limit."""

    async def ping(self) -> None:
        await call_docker(self.client.ping, _PING_SECONDS)

    async def owners(self) -> Mapping[str, str]:
        owners = {}
        for found in await self._list(STORE_LABEL):
            held = any(name.lstrip("/") in self.held for name in found["Names"] or ())
            owners[found["Id"]] = owner_of(found["Labels"], self._labels, held=held)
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

        await call_docker(remove, seconds)

    async def close(self) -> None:
        try:
            for container in list(self.held.values()):
                if container.id:
                    container.stream.close()
            await self.ping()
            await asyncio.gather(*self._starts, return_exceptions=True)
            await asyncio.gather(*(self.sweep(c["Id"]) for c in await self._list(INSTANCE_LABEL)))
        finally:
            for container in self.held.values():
                container.stream.close()
            self.client.close()
            await self._starts.cancel()

    async def _list(self, label: str) -> list[dict[str, Any]]:
        wanted = [f"{key}={self._labels[key]}" for key in {STORE_LABEL, label}]
        found = await call_docker(
            lambda: self.client.containers(all=True, filters={"label": wanted}), _REMOVE_SECONDS
        )
        return list(found)


class DockerContainer:
    """A `Container`. Its name is chosen first, so that the sweep can tell it from an orphan."""

    engine = "docker"

    def __init__(
        self, engine: DockerEngine, stream: Attachment, settings: Mapping[str, object]
    ) -> None:
        self.id = ""
        self.name = f"toolcell-{secrets.token_hex(8)}"
        self.settings = settings
        self.stream = stream
        self.write = stream.write
        self.drain = stream.drain
        self._engine = engine
        self._client = engine.client

    def mark_in_use(self) -> None:
        """Docker evicts nothing, so it need not know."""

    async def kill(self) -> None:
        self.stream.close()
        await self._engine.sweep(self.id, _KILL_SECONDS)

    async def exit_status(self) -> ContainerExit:
        # A supervisor may have closed its stream and lived on.
        await self.kill()
        events = await call_docker(self._events, _KILL_SECONDS)
        # The supervisor exits with 0 only when its stream is closed, and we did not close it.
        exit_code = int(events.get("die", {}).get("exitCode", 0))
        if not exit_code and "oom" not in events:
            raise EngineError("The Docker engine dropped the sandbox's stream.")
        return ContainerExit(
            exit_code, "oom" in events, self.stream.stderr_tail.decode(errors="replace")
        )

    def _events(self) -> dict[str, Mapping[str, str]]:
        """Docker keeps a removed container's events, but not its state."""
        now = self._client.info()["SystemTime"]
        until: Any = f"{datetime.fromisoformat(now).timestamp():.6f}"  # The API takes fractions.
        found = self._client.events(1, until, {"container": self.id}, decode=True)
        return {event["Action"]: event["Actor"]["Attributes"] for event in found}

    async def remove(self) -> None:
        self.stream.close()
        try:
            await call_docker(
                lambda: self._client.wait(self.id, _EXIT_SECONDS, "removed"), _EXIT_SECONDS
            )
        except EngineError as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.NOT_FOUND):
                await self._engine.sweep(self.id)
        finally:
            self._engine.held.pop(self.name, None)
