"""One sandbox pod, from the moment it is attached."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any

from toolcell_runtime.sandbox.engines.engine import ContainerExit, EngineError, Receiver
from toolcell_runtime.sandbox.engines.kubernetes.api import Json, Pods
from toolcell_runtime.sandbox.engines.kubernetes.channel import Channel
from toolcell_runtime.sandbox.engines.kubernetes.manifest import IN_USE

_STATUS_SECONDS = 20
# Most calls end sooner, and so cost the API server no further write.
PROTECT_AFTER_SECONDS = 1

_log = logging.getLogger(__name__)


def states(pod: Json) -> dict[str, dict[str, Any]]:
    """Each container's state: one of the keys `waiting`, `running` and `terminated`."""
    return {entry["name"]: entry["state"] for entry in pod["status"].get("containerStatuses", ())}


async def wait_until(pods: Pods, name: str, done: Callable[[Json], bool]) -> Json | None:
    """The pod once `done` holds for it, or None once it is gone."""
    async with aclosing(pods.watch(name)) as changes:
        async for pod in changes:
            if done(pod):
                return pod
    return None


class Pod:
    """A `Container`. It passes what the channel reads to the receiver until the stream ends."""

    engine = "kubernetes"

    def __init__(
        self,
        pods: Pods,
        name: str,
        channel: Channel,
        receiver: Receiver,
        release: Callable[[], None],
    ) -> None:
        self._release = release
        self.id = name
        self.settings: Mapping[str, object] = {}
        self.write = channel.write
        self.drain = channel.drain
        self._pods = pods
        self._channel = channel
        self._reader = asyncio.create_task(self._read(receiver))
        self._protecting: asyncio.Task[None] | None = None

    def mark_in_use(self) -> None:
        self._protecting = asyncio.create_task(self._protect())

    async def _protect(self) -> None:
        await asyncio.sleep(PROTECT_AFTER_SECONDS)
        try:
            await self._pods.annotate(self.id, IN_USE)
        except EngineError as error:
            _log.warning("An autoscaler may evict %s while it is in use. %s", self.id, error)

    async def _read(self, receiver: Receiver) -> None:
        try:
            while data := await self._channel.read():
                receiver.data_received(data)
        finally:
            receiver.stream_ended()
        await self._channel.close()

    async def kill(self) -> None:
        await self.remove()
        # A deleted pod runs on until its node says otherwise.
        await self._stopped()

    async def exit_status(self) -> ContainerExit:
        pod = await self._stopped()
        if pod is None or "deletionTimestamp" in pod["metadata"]:
            raise EngineError("The pod was deleted.")
        if reason := pod["status"].get("reason"):
            raise EngineError(f"The pod was stopped: {reason}. {pod['status'].get('message', '')}")
        state = states(pod).get("tool", {}).get("terminated", {})
        if state.get("reason") == "OOMKilled":
            return ContainerExit(state["exitCode"], out_of_memory=True)
        # A supervisor exits with 0 when its input ends, so the channel failed first.
        if not state.get("exitCode"):
            stderr = self._channel.stderr_tail.decode(errors="replace").strip()
            raise EngineError(f"The pod's channel broke. {stderr}".strip())
        return ContainerExit(state["exitCode"])

    async def remove(self) -> None:
        self._release()
        if self._protecting:
            self._protecting.cancel()
        await self._channel.close()
        self._reader.cancel()
        await self._pods.delete(self.id)

    async def _stopped(self) -> Json | None:
        def stopped(pod: Json) -> bool:
            return pod["status"]["phase"] == "Failed" or "terminated" in states(pod).get("tool", {})

        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                return await wait_until(self._pods, self.id, stopped)
        except TimeoutError:
            raise EngineError(f"The node does not report that {self.id} has stopped.") from None
