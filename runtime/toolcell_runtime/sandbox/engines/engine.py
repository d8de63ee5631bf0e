"""The interface between the pool and whatever runs containers.

An engine starts a hardened container whose PID 1 is the supervisor, and carries bytes to and from
it. It knows nothing of calls.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from toolcell_runtime.sandbox.spec import Spec

STORE_LABEL = "toolcell.store"
INSTANCE_LABEL = "toolcell.instance"
TOOL_LABEL = "toolcell.tool"


class EngineError(Exception):
    """The engine failed or did not answer. The message is for the operator."""


@dataclass(frozen=True)
class ContainerExit:
    """What the engine knows of a container that ended by itself."""

    exit_code: int | None
    out_of_memory: bool = False
    stderr_tail: str = ""
    """The end of the supervisor's own stderr."""


class Receiver(Protocol):
    def data_received(self, data: bytes) -> None:
        """Bytes from the supervisor's stdout, cut anywhere."""

    def stream_ended(self) -> None: ...


class Container(Protocol):
    """Each coroutine but `drain` ends in bounded time, if need be with EngineError."""

    id: str
    engine: str
    """What the ledger names as the engine of a call that runs here."""
    settings: Mapping[str, object]
    """Overrides the SETUP frame's. `process_rlimit` makes the supervisor set RLIMIT_NPROC, and
    `preloaded` says that the tool needs no warm-up call."""

    def mark_in_use(self) -> None:
        """It has left the pool for a call or a workspace. Must not wait for anything."""

    def write(self, data: bytes) -> None:
        """Queue whole frames for the supervisor's stdin. Does nothing once the stream has ended."""

    async def drain(self) -> None:
        """Wait until little is queued, or the stream has ended."""

    async def kill(self) -> None:
        """Return once nothing runs in it, without the supervisor's help."""

    async def exit_status(self) -> ContainerExit:
        """Why the stream ended. EngineError if the engine, not the container, was the cause."""

    async def remove(self) -> None:
        """Close the stream and leave nothing behind. Can be repeated."""


class Engine(Protocol):
    memory_bytes: int
    """The host's memory, or 0 if sandboxes do not share one host."""

    async def start(self, spec: Spec, receiver: Receiver) -> Container:
        """Return a running, attached container with the three labels.

        Raises BrokenTool if the spec is at fault, else EngineError. What a failed or cancelled
        start leaves behind is for `sweep` to find.
        """

    async def check(self, specs: list[Spec]) -> None:
        """Raise EngineError if a limit cannot be enforced, where finding out takes an image."""

    async def ping(self) -> None:
        """Raise EngineError, within a few seconds, unless the engine answers."""

    async def owners(self) -> Mapping[str, str]:
        """The id of each container with this store's label, and its `owner_of`."""

    async def sweep(self, container_id: str) -> None:
        """Remove a container, if it still exists."""

    async def close(self) -> None:
        """Remove every container of this instance, those of unfinished starts included."""


def owner_of(labels: Mapping[str, str], own_labels: Mapping[str, str], *, held: bool) -> str:
    """The instance that started a container, or "" if it is ours and a start or removal failed."""
    owner = labels.get(INSTANCE_LABEL, "")
    return "" if owner == own_labels[INSTANCE_LABEL] and not held else owner
