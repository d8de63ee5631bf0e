"""The list of recent traces, and the page of one."""

from contextlib import suppress
from urllib.parse import quote

from starlette.responses import Response

from toolcell import RpcError
from toolcell.v1 import traces_pb2
from toolcell.v1.traces_pb2_grpc import TracesStub
from toolcell_cli.console.pages.call import record
from toolcell_cli.console.run import Run
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route


async def show_list(visit: Visit) -> Response:
    if trace_id := visit.asked("trace"):
        return visit.redirect(f"/runs/{quote(trace_id, safe='')}")
    query = traces_pb2.ListTracesRequest(
        caller=visit.asked("caller"),
        errors_only=bool(visit.asked("failed")),
        page_token=visit.asked("page"),
    )
    page = await visit.client.service(TracesStub).ListTraces(query, RPC_SECONDS)
    return await visit.render("runs", traces=page.traces, older=visit.next_page_link(page))


async def show(visit: Visit) -> Response:
    query = traces_pb2.GetTraceRequest(
        trace_id=visit.path["trace_id"], caller=visit.asked("caller")
    )
    found = await visit.client.service(TracesStub).GetTrace(query, RPC_SECONDS)
    run = Run(found.spans)
    records = {}
    for card in run.cards:
        # Without the audit right, the page still has the timings.
        with suppress(RpcError):
            records[card.call_id] = await record(visit, card.call_id)
    return await visit.render("run", run=run, records=records, truncated=found.truncated)


ROUTES = [route("/runs", show_list), route("/runs/{trace_id}", show)]
