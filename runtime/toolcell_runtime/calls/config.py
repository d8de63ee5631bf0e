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
    always run. If unset, 75% of the Docker host's memory."""
    drain_seconds: float = Field(35, ge=0)
    """How long running calls have to finish after SIGTERM, before they are cancelled."""


class WorkspacesConfig(Section):
    idle_seconds: float = Field(600, gt=0, le=7 * 86_400)
    """A workspace ends after this long without a call."""
    lifetime_seconds: float = Field(3600, gt=0, le=7 * 86_400)
    """A workspace ends this long after it opened. A change applies to workspaces opened later."""
    cpu_seconds: float = Field(1800, gt=0, le=86_400 * 64)
    """The CPU time of all of a workspace's processes over its life. Past it they are killed, and
    only its files can still be used. A change applies to workspaces opened later."""
    max_per_caller: int = Field(16, ge=0)
    """The most workspaces that one caller has open. All workspaces together also take at most 75%
    of `queue.memory_mib`."""


class CallsConfig(Section):
    queue: QueueConfig = QueueConfig()
    """How many calls one runtime runs at once, and how many may wait for a turn."""
    workspaces: WorkspacesConfig = WorkspacesConfig()
    """Limits on workspaces: sandboxes that a caller keeps for several calls."""
