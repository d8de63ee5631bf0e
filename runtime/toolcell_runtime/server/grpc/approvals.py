"""The Approvals service, and the expiry of calls that nobody decides.

The ledger's compare-and-swap is the only thing that ends a wait, so of any approvals, denials and
expiries that race, on any replicas, exactly one counts.
"""

import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING

from toolcell.v1 import approvals_pb2 as api
from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed, not_found
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.paging import from_token, page_size, to_token
from toolcell_runtime.core.people import person
from toolcell_runtime.policy.authentication import REVOKED

if TYPE_CHECKING:
    from toolcell_runtime.calls import CallRunner
    from toolcell_runtime.store import Ledger, Stored

log = logging.getLogger(__name__)

PAGE_BYTES = 2 * MIB
SWEEP_SECONDS = 30
MAX_REMARK_CHARACTERS = 1000


class Approvals:
    descriptor = api.DESCRIPTOR.services_by_name["Approvals"]

    def __init__(self, ledger: "Ledger", pipeline: "CallRunner") -> None:
        self._ledger = ledger
        self._pipeline = pipeline
        self._next_sweep = 0.0
        self._sooner = asyncio.Event()

    async def ListApprovals(
        self, request: api.ListApprovalsRequest, caller: Caller
    ) -> api.ListApprovalsResponse:
        size, after = page_size(request.page_size), page_start(request.page_token)
        found = await self._ledger.list_open(True, after, size, bodies=False)
        page, room = api.ListApprovalsResponse(), PAGE_BYTES
        for count, listed in enumerate(found, 1):
            # One body at a time, since each can hold megabytes. It may be decided meanwhile.
            covered = caller.may_approve(listed.intent.tool) and not _lapsed(listed.intent)
            stored = await self._ledger.get(listed.intent.call_id) if covered else None
            if stored and stored.body and stored.call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL:
                page.calls.append(_pending(stored, contents=False))
                room -= page.calls[-1].ByteSize()
            if room <= 0 or count == size:
                page.next_page_token = to_token(listed.intent.call_id)
                break
        return page

    async def GetApproval(
        self, request: api.GetApprovalRequest, caller: Caller
    ) -> api.GetApprovalResponse:
        stored = await self._waiting(request.call_id, caller)
        return api.GetApprovalResponse(call=_pending(stored, contents=True))

    async def ApproveCall(
        self, request: api.ApproveCallRequest, caller: Caller
    ) -> api.ApproveCallResponse:
        approval = _approval(caller.actor, True, request.comment)
        stored = await self._waiting(request.call_id, caller)
        intent = stored.intent
        parties = (intent.caller, intent.acting_service, intent.end_user)
        if person(caller.name) in map(person, parties):
            raise RequestError(
                ErrorCode.PERMISSION_DENIED,
                "OWN_CALL",
                f"This call was made by or for {caller.name}, so someone else must approve it.",
            )
        call = await self._pipeline.resume(stored, approval)
        if request.wait and not call.outcome:
            # Its fallback may wait for approval in turn, and perhaps for this same person's.
            call = await self._pipeline.directory.wait(intent.call_id, through_approval=False)
        # Any other error is the tool's own words, which are for its caller.
        error = call.error if call.outcome == call_pb2.OUTCOME_DENIED else ""
        return api.ApproveCallResponse(outcome=call.outcome, error=error)

    async def DenyCall(self, request: api.DenyCallRequest, caller: Caller) -> api.DenyCallResponse:
        approval = _approval(caller.actor, False, request.comment)
        stored = await self._waiting(request.call_id, caller)
        why = f"A person denied this call. {request.comment}".strip()
        if not await self._deny(stored.intent, approval, why):
            raise _not_pending("has already been decided")
        return api.DenyCallResponse()

    def sweep_by(self, unix_nano: int) -> None:
        """Have the sweep come by no later than this."""
        if (due := unix_nano / 1e9) < self._next_sweep:
            self._next_sweep = due
            self._sooner.set()

    async def expire_forever(self) -> None:
        """It also looks at intervals, for the calls of a replica that has gone."""
        while True:
            self._sooner.clear()
            if time.time() >= self._next_sweep:
                self._next_sweep = time.time() + SWEEP_SECONDS
                try:
                    await self._expire()
                except Exception:
                    log.exception("Lapsed approvals could not be ended. Trying again later.")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._next_sweep - time.time()):
                    await self._sooner.wait()

    async def _expire(self) -> None:
        after = ""
        while found := await self._ledger.list_open(True, after, 200, bodies=False):
            for stored in found:
                if _lapsed(stored.intent):
                    why = "Nobody approved this call before it expired."
                    await self._deny(stored.intent, _approval("", False, ""), why)
                elif await self._pipeline.policy.revoked(stored.intent.token_ids):
                    await self._deny(stored.intent, _approval("", False, ""), REVOKED)
                else:
                    self.sweep_by(stored.intent.expire_unix_nano)
            after = found[-1].intent.call_id

    async def _waiting(self, call_id: str, caller: Caller) -> "Stored":
        stored = await self._ledger.get(call_id)
        if stored is None or not caller.may_approve(stored.intent.tool):
            raise not_found("call", call_id)
        if stored.call.outcome != call_pb2.OUTCOME_PENDING_APPROVAL:
            raise _not_pending("does not wait for approval")
        if _lapsed(stored.intent):
            raise _not_pending("has expired")
        return stored

    async def _deny(
        self, intent: record_pb2.Intent, approval: record_pb2.Approval, why: str
    ) -> bool:
        return await self._pipeline.end_pending(intent, approval, call_pb2.OUTCOME_DENIED, why)


def page_start(token: str) -> str:
    return from_token(token, tuple[str])[0] if token else ""


def check_remark(field: str, text: str) -> str:
    if len(text) > MAX_REMARK_CHARACTERS:
        raise malformed(f"The {field} is longer than {MAX_REMARK_CHARACTERS:,} characters.")
    return text


def _approval(approver: str, approved: bool, comment: str) -> record_pb2.Approval:
    return record_pb2.Approval(
        approver=approver,
        approved=approved,
        comment=check_remark("comment", comment),
        time_unix_nano=time.time_ns(),
    )


def _lapsed(intent: record_pb2.Intent) -> bool:
    return intent.expire_unix_nano <= time.time_ns()


def _not_pending(state: str) -> RequestError:
    return RequestError(ErrorCode.FAILED_PRECONDITION, "NOT_PENDING", f"The call {state}.")


def _pending(stored: "Stored", *, contents: bool) -> api.PendingCall:
    intent, body = stored.intent, stored.body
    if body is None:
        raise _not_pending("cannot run, since the key to its arguments was retired")
    pending = api.PendingCall(
        call_id=intent.call_id,
        tool=intent.tool,
        tool_version=intent.tool_version,
        caller=intent.caller,
        end_user=intent.end_user,
        acting_service=intent.acting_service,
        arguments_json=body.request.arguments_json,
        sensitive=body.sensitive,
        rule=intent.decision.rule,
        reason=intent.decision.reason,
        create_unix_nano=intent.time_unix_nano,
        expire_unix_nano=intent.expire_unix_nano,
        trace_id=intent.trace_id,
        conversation_id=intent.conversation_id,
        workspace_id=intent.workspace_id,
    )
    for file in body.request.files:
        content = file.content if contents else b""
        pending.files.add(path=file.path, size=file.size, sha256=file.sha256, content=content)
    return pending
