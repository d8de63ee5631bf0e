"""The sections of toolcell.toml that say how much work one instance takes on."""

from pydantic import Field

from toolcell_runtime.core.sections import Section


class QueueConfig(Section):
    max_running: int = Field(256, ge=1)
    max_queued: int = Field(1000, ge=0)
    max_wait_seconds: float = Field(120, gt=0, le=86_400)
    memory_mib: int | None = Field(None, ge=1)
    drain_seconds: float = Field(35, ge=0)


class WorkspacesConfig(Section):
    idle_seconds: float = Field(600, gt=0, le=7 * 86_400)
    lifetime_seconds: float = Field(3600, gt=0, le=7 * 86_400)
    max_per_caller: int = Field(16, ge=0)
