"""What a reload, a revoked token or `toolcell disable` does to the calls that are under way."""

from toolcell.v1.record_pb2 import Intent
from toolcell_runtime.calls.registry import CallRegistry
from toolcell_runtime.calls.snapshot import Snapshot, revoked_between
from toolcell_runtime.policy.access import REVOKED


def cancel_stale_calls(registry: CallRegistry, old: Snapshot, new: Snapshot) -> None:
    access, cancel = new.policy.access, registry.cancel_matching

    def is_disabled(intent: Intent) -> bool:
        tool_is = intent.tool in access.disabled_tools
        return tool_is or access.is_disabled(intent.caller, intent.acting_service)

    if revoked := revoked_between(old, new):
        cancel(lambda intent: not revoked.isdisjoint(intent.token_ids), REVOKED)
    cancel(is_disabled, "An operator disabled the tool or its caller.")
    if new.policy.config.oidc != old.policy.config.oidc:
        cancel(new.policy.has_lost_its_role, "The caller's OIDC token no longer gives a role.")
