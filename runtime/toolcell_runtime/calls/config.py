"""The sections of toolcell.toml that say how much work one instance takes on."""

from pydantic import Field

from toolcell_runtime.core.sections import Section


class QueueConfig(Section):
    max_running: int = Field(256, ge=1)
    """The most calls that run at once."""
    max_queued: int = Field(1000, ge=0)
    """The most calls that wait for a turn. Together they may hold 1 GiB. Past either limit, the
    caller with the most waiting calls gets `RESOURCE_EXHAUSTED`."""
    max_wait_seconds: float = Field(120, gt=0, le=86_400)
    """A call that has waited this long for a turn gets `RESOURCE_EXHAUSTED`."""
    memory_mib: int | None = Field(None, ge=1)
    """The most that the memory limits of running calls and workspaces may add up to. One call can
    always run. If unset, 75% of the Docker host's memory, divided among the runtimes of this store
    that use the host."""
    drain_seconds: float = Field(35, ge=0)
    """How long running calls have to finish after SIGTERM, before they are cancelled."""


class WorkspacesConfig(Section):
    idle_seconds: float = Field(600, gt=0, le=7 * 86_400)
    """After this long without a call, a workspace's files are saved and its sandbox is removed."""
    lifetime_seconds: float = Field(3600, gt=0, le=7 * 86_400)
    """The same happens this long after its sandbox started, whatever it is doing. A change applies
    to sandboxes started later."""
    cpu_seconds: float = Field(1800, gt=0, le=86_400 * 64)
    """The CPU time of all of a workspace's processes over its life. Past it they are killed, and
    only its files can still be used. A change applies to workspaces opened later."""
    max_per_caller: int = Field(16, ge=0)
    """The most workspaces of one caller that have a sandbox on one runtime. All workspaces together
    also take at most 75% of `queue.memory_mib`. Idle ones are saved to make room."""
    saved_days: float = Field(7, ge=0, le=36_500)
    """How many days a saved workspace waits for its next call before it is deleted. With 0 nothing
    is saved: a workspace ends with its sandbox, and snapshots are refused."""
    snapshot_days: float = Field(30, gt=0, le=36_500)
    """How many days a snapshot is kept."""
    max_saved_mib: int = Field(1024, ge=1, le=65_536)
    """The largest work folder that can be saved, or copied to a snapshot."""
    max_saved_per_caller: int = Field(20_000, ge=1)
    """A caller with this many saved workspaces that hold files cannot open another. As many
    empty ones are kept besides, and past that the oldest are deleted."""
    max_snapshots: int = Field(100, ge=0)
    """The most snapshots that a caller has for one end user."""
    saved_mib_per_caller: int = Field(51_200, ge=1)
    """A caller whose saved workspaces and snapshots add up to this cannot open a workspace or make
    a snapshot."""


class ScriptsConfig(Section):
    max_calls: int = Field(1000, ge=0, le=20_000)
    """The most calls that one script can make, across all its pauses. Any further one raises
    `tools.CallError`."""
    max_concurrency: int = Field(8, ge=1, le=32)
    """The most calls of one script that run at once. The rest wait."""


class CallsConfig(Section):
    queue: QueueConfig = QueueConfig()
    """How many calls one runtime runs at once, and how many may wait for a turn."""
    workspaces: WorkspacesConfig = WorkspacesConfig()
    """Limits on workspaces: sandboxes that a caller keeps for several calls."""
    scripts: ScriptsConfig = ScriptsConfig()
    """Limits on the calls that a `run_script` call makes."""
