"""The calls that wait for a person, and the decisions on them."""

from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.responses import Response

from toolcell.v1 import approvals_pb2
from toolcell.v1.approvals_pb2_grpc import ApprovalsStub
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route


async def show_list(visit: Visit) -> Response:
    query = approvals_pb2.ListApprovalsRequest(page_token=visit.asked("page"))
    page = await visit.client.service(ApprovalsStub).ListApprovals(query, RPC_SECONDS)
    more = visit.next_page_link(page)
    return await visit.render("approvals", calls=page.calls, whole=False, more=more)


async def show(visit: Visit) -> Response:
    query = approvals_pb2.GetApprovalRequest(call_id=visit.path["call_id"])
    found = await visit.client.service(ApprovalsStub).GetApproval(query, RPC_SECONDS)
    return await visit.render("approvals", calls=[found.call], whole=True, more="")


async def decide(visit: Visit) -> Response:
    form, call_id = await visit.form(), visit.path["call_id"]
    decision, comment = form.get("decision"), form.get("comment", "")
    approvals = visit.client.service(ApprovalsStub)
    if decision == "approved":
        yes = approvals_pb2.ApproveCallRequest(call_id=call_id, comment=comment)
        if error := (await approvals.ApproveCall(yes, RPC_SECONDS)).error:
            raise HTTPException(409, f"The call did not run. {error}")
    elif decision == "denied":
        no = approvals_pb2.DenyCallRequest(call_id=call_id, comment=comment)
        await approvals.DenyCall(no, RPC_SECONDS)
    else:
        raise HTTPException(400, "Choose Approve or Deny.")
    return visit.redirect(f"/approvals?{urlencode({decision: call_id})}")


ROUTES = [
    route("/approvals", show_list),
    route("/approvals/{call_id}", show),
    route("/approvals/{call_id}", decide, "POST"),
]
