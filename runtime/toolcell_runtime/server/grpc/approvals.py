"""The Approvals service."""

import json

from toolcell.v1 import approvals_pb2 as api
from toolcell.v1 import call_pb2
from toolcell_runtime.calls.approvals import PendingCalls, decision, has_expired, not_pending
from toolcell_runtime.calls.registry import CallRegistry
from toolcell_runtime.cluster.router import Router
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.paging import PAGE_BYTES, name_after, page_size, to_token
from toolcell_runtime.store import Ledger, StoredCall

MAX_REMARK_CHARACTERS = 1000


class Approvals:
    descriptor = api.DESCRIPTOR.services_by_name["Approvals"]

    def __init__(
        self, ledger: Ledger, pending: PendingCalls, registry: CallRegistry, router: Router
    ) -> None:
        self._ledger = ledger
        self._pending = pending
        self._registry = registry
        self._router = router

    async def ListApprovals(
        self, request: api.ListApprovalsRequest, caller: Caller
    ) -> api.ListApprovalsResponse:
        size, after = page_size(request.page_size), name_after(request.page_token)
        found = await self._ledger.list_open(True, after, size, bodies=False)
        page, room = api.ListApprovalsResponse(), PAGE_BYTES
        for count, listed in enumerate(found, 1):
            # One body at a time, since each can hold megabytes. It may be decided meanwhile.
            covered = caller.may_approve(listed.intent.tool) and not has_expired(listed.intent)
            stored = await self._ledger.get(listed.intent.call_id) if covered else None
            waits = stored and stored.call.outcome == call_pb2.OUTCOME_PENDING_APPROVAL
            if waits and stored and stored.body and not stored.is_paused:
                page.calls.append(await self._describe(stored))
                room -= page.calls[-1].ByteSize()
            if room <= 0 or count == size:
                page.next_page_token = to_token(listed.intent.call_id)
                break
        return page

    async def GetApproval(
        self, request: api.GetApprovalRequest, caller: Caller
    ) -> api.GetApprovalResponse:
        stored = await self._pending.get(request.call_id, caller)
        call = await self._describe(stored)
        if stored.body and (files := await self._registry.files_sent(stored.body)):
            del call.files[:]
            call.files.extend(files.describe(content=True))
        return api.GetApprovalResponse(call=call)

    async def ApproveCall(
        self, request: api.ApproveCallRequest, caller: Caller
    ) -> api.ApproveCallResponse:
        approval = decision(caller.actor, True, check_remark("comment", request.comment))
        stored = await self._pending.get(request.call_id, caller)
        await self._pending.require_other_person(caller, stored.intent)
        call = await self._router.resume(stored, approval)
        if request.wait and not call.outcome:
            # Its fallback may wait for approval in turn, and perhaps for this same person's.
            ended = await self._registry.wait_for_result(
                stored.intent.call_id, through_approval=False, max_file_bytes=0
            )
            call = ended.call
        if request.wait and stored.intent.parent_call_id:
            await self._router.follow_script(stored.intent.parent_call_id)
        # Any other error is the tool's own words, which are for its caller.
        error = call.error if call.outcome == call_pb2.OUTCOME_DENIED else ""
        return api.ApproveCallResponse(outcome=call.outcome, error=error)

    async def DenyCall(self, request: api.DenyCallRequest, caller: Caller) -> api.DenyCallResponse:
        approval = decision(caller.actor, False, check_remark("comment", request.comment))
        stored = await self._pending.get(request.call_id, caller)
        why = f"A person denied this call. {request.comment}".strip()
        if not await self._pending.end(stored.intent, approval, why):
            raise not_pending("has already been decided")
        return api.DenyCallResponse()

    async def _describe(self, stored: StoredCall) -> api.PendingCall:
        pending = _describe(stored)
        if parent := stored.intent.parent_call_id:
            pending.parent_call_id = parent
            if (script := await self._ledger.get(parent)) and script.body:
                pending.script = json.loads(script.body.request.arguments_json)["code"]
        return pending


def check_remark(field: str, text: str) -> str:
    if len(text) > MAX_REMARK_CHARACTERS:
        raise malformed(f"The {field} is longer than {MAX_REMARK_CHARACTERS:,} characters.")
    return text


def _describe(stored: StoredCall) -> api.PendingCall:
    intent, body = stored.intent, stored.body
    if body is None:
        raise not_pending("cannot run, since the key to its arguments was retired")
    pending = api.PendingCall(
        call_id=intent.call_id,
        tool=intent.tool,
        tool_version=intent.tool_version,
        caller=intent.caller,
        end_user=intent.end_user,
        acting_service=intent.acting_service,
        workload=intent.identity.workload,
        acting_workload=intent.acting_identity.workload,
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
        pending.files.append(file)
        pending.files[-1].ClearField("content")
    return pending
