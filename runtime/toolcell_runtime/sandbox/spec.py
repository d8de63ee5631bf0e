"""What a sandbox is made from (Spec), is asked to do (Job), and returns (ExecutionResult)."""

import asyncio
import io
import tarfile
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, Protocol

from toolcell.v1 import call_pb2
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import Limits

if TYPE_CHECKING:
    from toolcell_runtime.images import Program

Stream = Literal["stdout", "stderr"]


class BrokenTool(Exception):
    """The tool cannot be loaded, because of its code, its image or its grant. No call ran."""


@dataclass(frozen=True)
class Spec:
    """The pool's key: sandboxes of equal specs are interchangeable."""

    tool: str
    version: str
    program: "Program"
    limits: Limits
    folders: tuple[tuple[str, str], ...] = ()
    """(name, source) pairs, each mounted read-only at /data/NAME."""
    ports: tuple[int, ...] = ()
    """Loopback listeners, whose connections reach `Job.on_connection`."""
    environment: tuple[tuple[str, str], ...] = ()
    """Must hold no secret, since a sandbox gets it before any call is authorised."""
    min_warm: int = 0
    built_in: bool = False
    """Whether its code ships with Toolcell, and no author has a say in its image."""
    interface: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)
    """The contract's types, which `version` covers. If empty, the handler takes and gives JSON."""

    def __hash__(self) -> int:
        # Hashed on every call, and specs that share these two are nearly always equal.
        return hash((self.tool, self.version))


@lru_cache(maxsize=32)
def unpack_bundle(bundle: bytes) -> list[tuple[str, int, bytes]]:
    """Each file's name, mode and content. Done here to spare each sandbox importing tarfile."""
    if not bundle:
        return []
    with tarfile.open(fileobj=io.BytesIO(bundle), mode="r:") as archive:
        return [
            (member.name, member.mode, file.read())
            for member in archive
            if (file := archive.extractfile(member))
        ]


class Tunnel(Protocol):
    """A TCP connection that the tool made to one of `Spec.ports`."""

    async def read(self) -> bytes:
        """The next bytes from the tool, or b"" at the end."""

    async def write(self, data: bytes) -> None:
        """Waits while the tool is behind. Raises ConnectionResetError once it has hung up."""

    def write_eof(self) -> None: ...

    def close(self) -> None:
        """What was written is still delivered."""


@dataclass(kw_only=True, slots=True)
class Job:
    arguments: bytes | str
    """A JSON object."""
    context: Mapping[str, str] = field(default_factory=dict)
    """call_id, caller, end_user and traceparent."""
    secrets: Mapping[str, str] = field(default_factory=dict)
    time_seconds: float
    output_bytes: int
    files_in: Files | None = None
    files_out: Files
    on_output: Callable[[Stream, bytes], None]
    on_output_cut: Callable[[Stream, bytes], None] = lambda stream, marker: None
    """In a workspace: output has been left out here, and the marker says so."""
    on_connection: Callable[[int, Tunnel], Awaitable[None]]
    cancelled: asyncio.Future[str]
    """Set its result, the reason, to end the call as CANCELLED."""


@dataclass(slots=True)
class Changes:
    """What a call changed besides regular files. Each field is as in Call."""

    links: dict[str, str] = field(default_factory=dict)
    removed_paths: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    state_reset: bool = False
    reset_before: bool = False
    """Whether the state was reset before the call began, as `notes` then explains."""


@dataclass(slots=True)
class ExecutionResult:
    outcome: call_pb2.Outcome.ValueType
    result: bytes = b""
    """JSON from the tool, not yet validated."""
    error: str = ""
    limit: str = ""
    exit_code: int | None = None
    transient: bool = False
    unexplained: bool = False
    """Whether the tool exited with a failing status and gave no message."""
    changes: Changes = field(default_factory=Changes)
    usage: call_pb2.Usage = field(default_factory=call_pb2.Usage)
