"""Lets another tool answer a call that met a transient error."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from toolcell import Outcome
from toolcell.v1 import call_pb2, runtime_pb2
from toolcell_runtime.calls.approvals import child_timeline
from toolcell_runtime.calls.checks import CheckedCall
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.telemetry import Telemetry

_REJECTIONS = (
    call_pb2.OUTCOME_UNKNOWN_TOOL,
    call_pb2.OUTCOME_INVALID_ARGUMENTS,
    call_pb2.OUTCOME_DENIED,
)


async def fall_back_if_needed(
    checked: CheckedCall,
    result: CallResult,
    control: CallControl,
    start_call: Callable[[CallControl], Awaitable[CallResult]],
    telemetry: Telemetry,
) -> CallResult:
    """After a transient error, calls the grant's fallback tool with the same arguments.

    The failed call stays open meanwhile, so that a repeat of it gets this answer too.
    """
    failed, tool = checked.request, checked.tool.grant.fallback
    if not (result.transient and tool) or failed.intent.fallback_for:
        return result
    envelope = runtime_pb2.ExecuteRequest(arguments_json=failed.arguments.text)
    envelope.MergeFrom(failed.envelope)
    envelope.tool, envelope.request_id, envelope.workspace_id = tool, "", ""
    timeline = child_timeline(telemetry, failed.intent)
    request = CallRequest.new(envelope, failed.caller, timeline, failed.files)
    request.intent.fallback_for = failed.intent.call_id
    if failed.intent.parent_call_id:
        request = request.made_by(failed, failed.fingerprint)
    child = CallControl(replace(request, inherited_sensitive=failed.sensitive), timeline)
    child.script_ticket, child.replying = control.script_ticket, control.replying
    if control.end_reply_turn:  # Or the fallback might wait for the turn that this call holds.
        control.end_reply_turn()
    control.cancelled.add_done_callback(lambda reason: child.cancel(reason.result()))
    try:
        fallback = await start_call(child)
    except RequestError:
        return result
    answer = fallback.call
    if answer.outcome in _REJECTIONS:
        # As the answer, it would say that nothing ran and hide the tool's own error.
        outcome = Outcome.from_proto(answer.outcome)
        result.call.error += f"\nIts fallback was refused as {outcome}, in call {answer.call_id}."
        return result
    result.call.fallback_call_id = answer.call_id
    return replace(result, fallback=fallback)
