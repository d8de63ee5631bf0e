"""The checks that a call passes before it may run: authorise, validate, approve."""

from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls.flight import CallRejected, Flight
from toolcell_runtime.catalog import Catalog, Tool
from toolcell_runtime.contracts import Invalid, Values, nearest
from toolcell_runtime.core.errors import SetupError, unavailable
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES, MIB
from toolcell_runtime.policy.policy import Policy
from toolcell_runtime.store import Ledger

_MAX_SHOWN = 64 * 1024


async def authorise(flight: Flight, catalog: Catalog, ledger: Ledger) -> Tool:
    """A tool that is not the caller's is refused in the same words as one that does not exist."""
    name, caller, intent = flight.request.tool, flight.caller, flight.intent
    tool = catalog.tools.get(name)
    if not tool or not caller.may_call(name):
        if flight.approval and caller.may_call(name) and catalog.may_be_broken(name):
            message = (
                f"{name} is not served just now, so the call still waits. See `toolcell status`."
            )
            raise unavailable("TOOL_NOT_SERVED", message)
        if flight.approval:
            raise CallRejected(call_pb2.OUTCOME_DENIED, no_longer_served(name))
        theirs = [each for each in catalog.tools if caller.may_call(each)]
        if name in catalog.problems and caller.may_call(name):
            hint = "It is set up but not served: `toolcell status` shows an operator why."
        elif close := nearest(name, theirs):
            hint = f"The nearest are: {', '.join(close)}."
        else:
            hint = f"The tools are: {', '.join(theirs[:20]) or 'none'}."
        if not caller.may_call(name):
            hint += caller.end_user_hint
        raise CallRejected(
            call_pb2.OUTCOME_UNKNOWN_TOOL, f"There is no tool named {name!r}. {hint}"
        )
    if flight.approval and intent.tool_version != tool.version:
        if changed := await changed_since_asked(intent, tool, catalog, ledger):
            raise CallRejected(call_pb2.OUTCOME_DENIED, changed)
        flight.approval.tool_version = tool.version
    intent.MergeFrom(tool.provenance)
    limits, request = intent.limits, flight.request
    if 0 < request.timeout_seconds < limits.time_seconds:
        limits.time_seconds = request.timeout_seconds
    if 0 < request.output_bytes < limits.output_bytes:
        limits.output_bytes = request.output_bytes
    return tool


def no_longer_served(tool: str) -> str:
    return f"{tool} is no longer served to this caller."


async def changed_since_asked(
    intent: record_pb2.Intent, tool: Tool, catalog: Catalog, ledger: Ledger
) -> str:
    """Why a call that waited cannot run on the tool as it is now. Empty if it can."""
    if intent.tool_version == tool.version:
        return ""
    before = await ledger.tool_version(intent.tool_version)
    try:
        changed = await catalog.what_changed(before, tool) if before else ["version"]
    except SetupError as error:
        raise unavailable("ENGINE_UNAVAILABLE", f"The call still waits. {error}") from None
    if not changed and intent.workspace_id:
        changed = ["version, which closed the call's workspace"]
    if not changed:
        return ""
    return (
        f"{tool.name} has changed since this call asked for approval ({', '.join(changed)}). "
        "Make the call again."
    )


async def validate(flight: Flight, tool: Tool) -> Values:
    """From here on the request holds the arguments exactly as the tool will get them."""
    request, contract = flight.request, tool.contract
    flight.mark_sensitive([""] if contract.has_sensitive else [])
    try:
        if (message := flight.message) is not None:
            arguments = await contract.checked(message.ByteSize(), contract.arguments_from, message)
        else:
            text = request.arguments_json
            arguments = await contract.checked(
                len(text), contract.decode_arguments, text, request.dialect
            )
    except Invalid as invalid:
        if flight.message is not None:
            request.arguments_json = str(flight.message)[:_MAX_SHOWN]
        elif contract.has_sensitive:
            flight.mark_sensitive(contract.sensitive_in_invalid(request.arguments_json))
        outcome = call_pb2.OUTCOME_INVALID_ARGUMENTS
        if flight.known_sensitive:  # The violations quote what was given.
            raise CallRejected(outcome, f"The arguments do not fit {tool.name}.") from None
        raise CallRejected(outcome, str(invalid), violations=invalid.violations) from None
    request.arguments_json, flight.message = arguments.json.decode(), None
    request.dialect = runtime_pb2.DIALECT_UNSPECIFIED
    flight.mark_sensitive(arguments.sensitive)
    return arguments


def approve(flight: Flight, tool: Tool, arguments: Values, policy: Policy) -> None:
    intent = flight.intent
    decision = policy.decide(flight.caller, tool, arguments)
    intent.decision.CopyFrom(decision)
    if decision.effect == record_pb2.EFFECT_ALLOW:
        return
    if decision.effect != record_pb2.EFFECT_REQUIRE_APPROVAL:
        raise CallRejected(call_pb2.OUTCOME_DENIED, decision.reason or "Policy denies this call.")
    if flight.approval:
        return
    if not flight.inline_files:
        most = MAX_INLINE_FILE_BYTES // MIB
        message = (
            f"This call needs approval, and such a call can bring at most {most} MiB of files."
        )
        raise CallRejected(call_pb2.OUTCOME_DENIED, message)
    intent.expire_unix_nano = intent.time_unix_nano + int(policy.approval_seconds * 1e9)
    reason = decision.reason or "This call needs a person's approval."
    raise CallRejected(call_pb2.OUTCOME_PENDING_APPROVAL, reason)
