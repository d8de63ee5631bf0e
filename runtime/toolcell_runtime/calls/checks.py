"""The checks that a call passes before it may run: its rate, rights, arguments and rules."""

import time
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NoReturn

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.control import CallControl, CallRejected
from toolcell_runtime.calls.request import EVERYTHING, Arguments, CallRequest
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot
from toolcell_runtime.calls.workspaces.sharing import follows_workspace_approval
from toolcell_runtime.catalog import Catalog, Tool
from toolcell_runtime.catalog.grants import how_to_accept
from toolcell_runtime.contracts import Invalid, Values, nearest
from toolcell_runtime.core import offload
from toolcell_runtime.core.caller import SCRIPT_TOOL, Caller
from toolcell_runtime.core.errors import SetupError, unavailable
from toolcell_runtime.core.limits import MAX_INLINE_FILE_BYTES, MIB
from toolcell_runtime.policy import Policy
from toolcell_runtime.policy.access import REVOKED
from toolcell_runtime.policy.rates import RateLimiter
from toolcell_runtime.store import Ledger

_MAX_RECORDED_MESSAGE_CHARACTERS = 64 * 1024


@dataclass(frozen=True, slots=True)
class CheckedCall:
    """A call that has passed every check against `snapshot`.

    It keeps its arguments only as text, since parsed ones take several times the memory.
    """

    request: CallRequest
    tool: Tool
    snapshot: Snapshot


class Checker:
    """Checks calls against the current snapshot.

    A check that fails raises CallRejected, whose outcome may be PENDING_APPROVAL. Each check leaves
    what it found in `control.request`, so that a rejected call is recorded with it.
    """

    def __init__(
        self,
        live: LiveSnapshot,
        ledger: Ledger,
        opened_for: Callable[[str, Caller], Awaitable[str]],
    ) -> None:
        """`opened_for` gives the name of the tool that a caller's workspace was opened for."""
        self._opened_for = opened_for
        self._live = live
        self._ledger = ledger
        self._rates = RateLimiter()

    async def check(self, control: CallControl) -> CheckedCall:
        request = control.request
        # Until a contract says which arguments are sensitive, any of them may be.
        assumed = EVERYTHING if self._live.current.catalog.any_sensitive else ()
        control.request = request = replace(request, sensitive=request.sensitive_with(assumed))
        if not request.approval:
            self.throttle(request.caller)
        if not self._live.current.catalog.find(request.intent.tool):
            await self._live.reload_if_changed()  # It may have been written a moment ago.
        return await self._check(request, control)

    async def recheck_if_stale(self, checked: CheckedCall, control: CallControl) -> CheckedCall:
        """For a call that has queued: the tools or the policy may have changed meanwhile."""
        if checked.snapshot is self._live.current:
            return checked
        return await self._check(checked.request, control)

    def throttle(self, caller: Caller) -> None:
        """Raises RequestError if the caller, or the service that acts for it, is over its rate."""
        if limited := self._live.current.policy.callers.roles_of(caller):
            self._rates.spend(limited, time.monotonic())

    async def _check(self, request: CallRequest, control: CallControl) -> CheckedCall:
        with control.timeline.phase("authorise"):
            if await self._live.is_revoked(request.caller.token_ids):
                raise CallRejected(call_pb2.OUTCOME_DENIED, REVOKED)
            snapshot = self._live.current
            if request.approval:
                _require_unsuspended(request.caller, snapshot.policy)
            if request.caller.table is not snapshot.policy.callers:
                request = replace(request, caller=snapshot.policy.caller_of(request.intent))
            tool = _authorise(request, snapshot.catalog)
            if request.approval:
                request = await self._carry_approval(request, request.approval, tool, snapshot)
            control.request = request = _bind(request, tool)
        with control.timeline.phase("validate"):
            request, arguments = await _validate(request, tool, control)
        with control.timeline.phase("policy"):
            writes_for = await self._writes_for(request, tool, snapshot.catalog)
            decision, _ = await snapshot.decide(request.caller, tool, arguments, writes_for)
            request = _apply_decision(request, tool, decision, snapshot.policy, control)
        return CheckedCall(request, tool, snapshot)

    async def _writes_for(self, request: CallRequest, tool: Tool, catalog: Catalog) -> Tool | None:
        """The workspace's own tool, if this call needs approval whenever that tool does."""
        workspace_id, brings_files = request.intent.workspace_id, bool(request.files)
        if not (workspace_id and follows_workspace_approval(tool, brings_files=brings_files)):
            return None
        return catalog.tools.get(await self._opened_for(workspace_id, request.caller))

    async def _carry_approval(
        self, request: CallRequest, approval: record_pb2.Approval, tool: Tool, snapshot: Snapshot
    ) -> CallRequest:
        """An approval holds for a new version of the tool only if that does the same thing."""
        if request.intent.tool_version == tool.version:
            return request
        if why := await _change_since(request.intent, tool, snapshot.catalog, self._ledger):
            raise CallRejected(call_pb2.OUTCOME_DENIED, why)
        approval = deepcopy(approval)
        approval.tool_version = tool.version
        return replace(request, approval=approval)


async def _change_since(
    intent: record_pb2.Intent, tool: Tool, catalog: Catalog, ledger: Ledger
) -> str:
    """Why a call that waited for another version of the tool cannot run. Empty if it can."""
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


def _require_unsuspended(caller: Caller, policy: Policy) -> None:
    """A removed caller's call must not run with the rights of whoever has its name now."""
    for token_id in policy.access.suspended_token_ids.intersection(caller.token_ids):
        raise unavailable(
            "TOKEN_SUSPENDED",
            "The call still waits. Its token was suspended when its caller was removed from "
            "toolcell.toml. Deny the call, or put the caller back and run "
            f"`toolcell tokens reinstate {token_id}`.",
        )


def _refuse_approved(name: str, caller: Caller, catalog: Catalog) -> NoReturn:
    """An approved call goes on waiting if its tool only needs to be accepted or repaired."""
    if caller.may_call_once_accepted(name):
        if name in catalog.tools:
            remedy = f"Run {how_to_accept(name)} Then approve the call again."
            message = f"{name} has not been accepted, so the call still waits. {remedy}"
            raise unavailable("TOOL_NOT_SERVED", message)
        if catalog.may_be_broken(name):
            remedy = "Correct what `toolcell status` reports, then approve the call again."
            message = f"{name} is not served just now, so the call still waits. {remedy}"
            raise unavailable("TOOL_NOT_SERVED", message)
    raise CallRejected(call_pb2.OUTCOME_DENIED, f"{name} is no longer served to this caller.")


def _authorise(request: CallRequest, catalog: Catalog) -> Tool:
    """A tool that is not the caller's is refused in the same words as one that does not exist."""
    name, caller = request.intent.tool, request.caller
    allowed = request.may_call(name)
    if allowed and (tool := catalog.find(name)):
        return tool
    if request.approval:
        _refuse_approved(name, caller, catalog)
    if name == SCRIPT_TOOL and caller.in_script:
        raise CallRejected(call_pb2.OUTCOME_DENIED, "A script cannot start another script.")
    theirs = list(filter(request.may_call, catalog.tools))
    if allowed and name in catalog.problems:
        hint = "It is set up but not served: `toolcell status` shows an operator why."
    elif close := nearest(name, theirs):
        hint = f"The nearest are: {', '.join(close)}."
    else:
        hint = f"The tools are: {', '.join(theirs[:20]) or 'none'}."
    if not allowed:
        hint += caller.end_user_hint
    raise CallRejected(call_pb2.OUTCOME_UNKNOWN_TOOL, f"There is no tool named {name!r}. {hint}")


def _bind(request: CallRequest, tool: Tool) -> CallRequest:
    """Adds the tool's version and limits to the intent. The caller can only lower a limit."""
    intent, asked = deepcopy(request.intent), request.envelope
    intent.MergeFrom(tool.provenance)
    if 0 < asked.timeout_seconds < intent.limits.time_seconds:
        intent.limits.time_seconds = asked.timeout_seconds
    if 0 < asked.output_bytes < intent.limits.output_bytes:
        intent.limits.output_bytes = asked.output_bytes
    assumed = EVERYTHING if tool.contract.has_sensitive else ()
    return replace(request, intent=intent, sensitive=request.sensitive_with(assumed))


async def _validate(
    request: CallRequest, tool: Tool, control: CallControl
) -> tuple[CallRequest, Values]:
    """The request that this returns holds the arguments exactly as the tool will get them."""
    try:
        values = await request.arguments.validate(tool.contract)
    except Invalid as invalid:
        if (message := request.arguments.message) is not None:
            text = str(message)[:_MAX_RECORDED_MESSAGE_CHARACTERS]
            control.request = replace(request, arguments=Arguments(text))
        elif tool.contract.has_sensitive:
            find = tool.contract.sensitive_in_invalid
            found = await offload.run_on_json(find, request.arguments.text)
            control.request = replace(request, sensitive=request.sensitive_with(found))
        outcome = call_pb2.OUTCOME_INVALID_ARGUMENTS
        if request.inherited_sensitive:  # The violations would quote them.
            raise CallRejected(outcome, f"The arguments do not fit {tool.name}.") from None
        raise CallRejected(outcome, str(invalid), violations=invalid.violations) from None
    arguments, sensitive = Arguments(values.json.decode()), request.sensitive_with(values.sensitive)
    control.request = replace(request, arguments=arguments, sensitive=sensitive)
    return control.request, values


def _apply_decision(
    request: CallRequest,
    tool: Tool,
    decision: record_pb2.Decision,
    policy: Policy,
    control: CallControl,
) -> CallRequest:
    needs_approval = decision.effect == record_pb2.EFFECT_REQUIRE_APPROVAL
    if needs_approval and request.paused and request.intent.decision.effect != decision.effect:
        reason = "The policy changed while the script was paused, and now it needs approval itself."
        raise CallRejected(call_pb2.OUTCOME_DENIED, reason)
    must_wait = needs_approval and not request.approval
    fits = not request.files or request.files.size <= MAX_INLINE_FILE_BYTES
    can_wait = fits and request.can_wait
    intent = deepcopy(request.intent)
    intent.decision.CopyFrom(decision)
    if must_wait and can_wait:
        seconds = policy.config.approvals.expire_seconds
        intent.expire_unix_nano = intent.time_unix_nano + int(seconds * 1e9)
    control.request = request = replace(request, intent=intent)
    if must_wait and can_wait:
        reason = decision.reason or "This call needs a person's approval."
        raise CallRejected(call_pb2.OUTCOME_PENDING_APPROVAL, reason)
    if must_wait and not request.can_wait:
        reason = (
            "This call needs a person's approval, which a script in a workspace cannot wait for, "
            f"so it was withdrawn. Call {tool.name} directly, outside the script."
        )
        raise CallRejected(call_pb2.OUTCOME_DENIED, reason)
    if must_wait:
        most = MAX_INLINE_FILE_BYTES // MIB
        reason = f"This call needs approval, and such a call can bring at most {most} MiB of files."
        raise CallRejected(call_pb2.OUTCOME_DENIED, reason)
    if decision.effect not in (record_pb2.EFFECT_ALLOW, record_pb2.EFFECT_REQUIRE_APPROVAL):
        raise CallRejected(call_pb2.OUTCOME_DENIED, decision.reason or "Policy denies this call.")
    return request
