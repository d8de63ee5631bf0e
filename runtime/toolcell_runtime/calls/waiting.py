"""Ends the calls that wait for an approval which could no longer make them run."""

import logging
import time

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.checks import changed_since_asked, no_longer_served
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.contracts import Invalid
from toolcell_runtime.core.errors import RequestError

log = logging.getLogger(__name__)


async def end_calls_that_cannot_run(pipeline: CallRunner, *, of_removed_tools: bool) -> None:
    """What may pass, such as a disabled caller or a broken folder, leaves a call waiting."""
    after, changes = "", dict[str, str]()
    try:
        while found := await pipeline.store.ledger.list_open(True, after, 200, bodies=False):
            for stored in found:
                intent = stored.intent
                if why := await _obstacle(pipeline, intent, changes, of_removed_tools):
                    decision = record_pb2.Approval(comment=why, time_unix_nano=time.time_ns())
                    await pipeline.end_pending(intent, decision, call_pb2.OUTCOME_DENIED, why)
            after = found[-1].intent.call_id
    except RequestError as refusal:
        log.warning("Waiting calls were not checked, and will be when approved: %s", refusal)
    except Exception:  # The reload that asked for this is in force, and must go on watching.
        log.exception("Waiting calls were not checked, and will be when approved.")


async def _obstacle(
    pipeline: CallRunner, intent: record_pb2.Intent, changes: dict[str, str], of_removed_tools: bool
) -> str:
    """`changes` caches, by version and workspace, what has changed since."""
    catalog, policy, ledger = pipeline.catalog, pipeline.policy, pipeline.store.ledger
    if policy.gate.standing.bars(intent.caller, intent.acting_service):
        return ""
    caller, tool = policy.caller_of(intent), catalog.tools.get(intent.tool)
    if not tool:
        removed = of_removed_tools and not catalog.may_be_broken(intent.tool)
        return no_longer_served(intent.tool) if removed else ""
    if not caller.may_call(tool.name):
        return no_longer_served(tool.name)
    key = intent.tool_version + intent.workspace_id
    if key not in changes:
        changes[key] = await changed_since_asked(intent, tool, catalog, ledger)
    if changed := changes[key]:
        return changed
    if tool.name in policy.gate.standing.disabled_tools:
        return ""
    if not (stored := await ledger.get(intent.call_id)) or not stored.body:
        return ""
    contract, text = tool.contract, stored.body.request.arguments_json
    try:
        arguments = await contract.checked(len(text), contract.decode_arguments, text)
    except Invalid:
        return f"The arguments no longer fit {tool.name}. Make the call again."
    decision = policy.decide(caller, tool, arguments)
    if decision.effect == record_pb2.EFFECT_DENY:
        return decision.reason or "Policy denies this call."
    return ""
