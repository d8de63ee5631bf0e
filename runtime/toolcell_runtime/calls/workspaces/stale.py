"""What a reload or a revoked token does to a running workspace."""

from collections.abc import Iterable

from toolcell_runtime.calls.snapshot import Snapshot, revoked_between
from toolcell_runtime.calls.workspaces.running import RunningWorkspaces
from toolcell_runtime.calls.workspaces.workspace import REVOKED, SUSPENDED, TOOL_CHANGED, Workspace
from toolcell_runtime.policy import Policy


def end_stale_workspaces(
    running: RunningWorkspaces, workspaces: Iterable[Workspace], old: Snapshot, new: Snapshot
) -> None:
    """A sandbox must not outlast the code, the grant or the token that it was started with.

    If its caller or its tool may run no more, its processes are killed and its files stay.
    """
    revoked = revoked_between(old, new)
    for workspace in workspaces:
        tool = new.catalog.tools.get(workspace.tool.name)
        stopped_tokens = revoked.intersection(workspace.opened_by.token_ids)
        if stopped_tokens - new.policy.access.token_ids:
            running.end(workspace, REVOKED)
        elif stopped_tokens:  # A suspension can be undone.
            running.save(workspace, SUSPENDED, must_stop=True)
        elif not tool or tool.version != workspace.tool.version:
            running.save(workspace, TOOL_CHANGED, must_stop=True)
        else:
            if tool is not old.catalog.tools.get(tool.name):
                workspace.use_tool(tool, workspace.tool.egress.masked_secrets)
            if workspace.sandbox and _has_lost_a_right(workspace, old, new):
                workspace.sandbox.stop_processes()
                workspace.tell_next_call("An operator's change stopped the workspace's processes.")


def _has_lost_a_right(workspace: Workspace, old: Snapshot, new: Snapshot) -> bool:
    """Whether its owner may no longer call one of the tools that have run in it."""
    who = workspace.opened_by.as_intent()

    def allowed(policy: Policy) -> set[str]:
        caller = policy.caller_of(who)
        return set(filter(caller.may_call, workspace.tools_used)) - policy.access.disabled_tools

    return old.policy is not new.policy and bool(allowed(old.policy) - allowed(new.policy))
