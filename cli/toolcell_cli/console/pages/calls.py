"""The ledger's calls, filtered."""

import time

from starlette.responses import Response

from toolcell.v1 import audit_pb2
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell_cli.audit.filters import OUTCOME_NUMBERS
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route

PERIODS = {"15 minutes": 900, "hour": 3600, "day": 86_400, "week": 7 * 86_400}


async def show(visit: Visit) -> Response:
    chosen = audit_pb2.RecordFilter(
        tool=visit.asked("tool"),
        caller=visit.asked("caller"),
        trace_id=visit.asked("trace").lower(),
        outcome=visit.choice("outcome", OUTCOME_NUMBERS),
    )
    if seconds := visit.choice("period", PERIODS):
        chosen.since_unix_nano = time.time_ns() - seconds * 10**9
    query = audit_pb2.ListRecordsRequest(filter=chosen, page_token=visit.asked("page"))
    page = await visit.client.service(AuditStub).ListRecords(query, RPC_SECONDS)
    return await visit.render(
        "calls",
        records=page.records,
        older=visit.next_page_link(page),
        outcomes=OUTCOME_NUMBERS,
        periods=PERIODS,
    )


ROUTES = [route("/calls", show)]
