"""The ledger's calls, filtered. The pages of conversations take the same filters."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from toolcell.v1 import audit_pb2
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell_cli.audit.filters import OUTCOMES, to_seconds
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route

CALLS_IN_PAGE = 50
_TEXTS = {
    "end_user": "end_user",
    "caller": "caller",
    "tool": "tool",
    "host": "host",
    "trace": "trace_id",
    "conversation": "conversation_id",
}


async def show(visit: Visit) -> Response:
    records, values = await find_calls(visit, CALLS_IN_PAGE)
    return await visit.render("calls", records=records, **values)


async def find_calls(visit: Visit, count: int) -> tuple[Any, dict[str, object]]:
    """The records, and the values that `templates/filters.html` and a page's links need."""
    period, slower = visit.period("any"), visit.asked("slower")
    if slower and to_seconds(slower) is None:
        raise HTTPException(400, "Give a length of time with its unit, such as 250ms, 2s or 1m.")
    wanted = audit_pb2.RecordFilter(
        outcomes=visit.choice("outcome", OUTCOMES),
        min_seconds=to_seconds(slower) or 0,
        since_unix_nano=period.since,
        until_unix_nano=period.until,
    )
    for name, field in _TEXTS.items():
        setattr(wanted, field, visit.asked(name))
    query = audit_pb2.ListRecordsRequest(
        filter=wanted, page_size=count, page_token=visit.asked("page")
    )
    page = await visit.client.service(AuditStub).ListRecords(query, RPC_SECONDS)
    names = (*_TEXTS, "outcome", "slower")
    return page.records, {
        "period": period,
        "filters": {name: visit.asked(name) for name in names if visit.asked(name)},
        "outcomes": OUTCOMES,
        "older": visit.next_page_link(page),
    }


ROUTES = [route("/calls", show)]
