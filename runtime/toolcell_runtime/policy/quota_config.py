"""The `[quotas]` section."""

from pydantic import Field

from toolcell_runtime.core.sections import Name, Section

_MOST = 2**40


class Quota(Section):
    concurrent_calls: int | None = Field(None, ge=1, le=_MOST)
    """The most calls that are running or queued at once."""
    cpu_seconds_per_day: float | None = Field(None, gt=0, le=_MOST)
    """The CPU time of calls and of workspaces' processes in one day, from 00:00 UTC."""
    workspaces: int | None = Field(None, ge=0, le=_MOST)
    """The most workspaces that have a sandbox or saved files."""
    stored_mib: float | None = Field(None, gt=0, le=_MOST)
    """The most that calls' bodies and files, conversations, workspaces and snapshots may store."""


class RoleQuota(Quota):
    each: Quota = Quota()
    """The quotas of each caller or end user that has the role."""


class QuotasConfig(Section):
    store_mib: float | None = Field(None, gt=0, le=_MOST)
    """New calls are refused while the store, with its files, holds this much."""
    callers: dict[str, Quota] = Field(default_factory=dict)
    """The quotas of one caller. `"*"` gives the default for each caller."""
    end_users: dict[str, Quota] = Field(default_factory=dict)
    """The quotas of one end user, across all callers. `"*"` gives the default for each end user."""
    roles: dict[Name, RoleQuota] = Field(default_factory=dict)
    """The quotas that all callers and end users with one role share."""
