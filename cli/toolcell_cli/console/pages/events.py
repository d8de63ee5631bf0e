"""The ledger's events, each as a sentence."""

from starlette.responses import Response

from toolcell.v1 import audit_pb2
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell_cli.audit import sentences
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route


async def show(visit: Visit) -> Response:
    period, kind = visit.period("any"), visit.asked("kind")
    query = audit_pb2.ListEventsRequest(
        kind=kind,
        since_unix_nano=period.since,
        until_unix_nano=period.until,
        page_token=visit.asked("page"),
    )
    page = await visit.client.service(AuditStub).ListEvents(query, RPC_SECONDS)
    return await visit.render(
        "events",
        events=list(sentences.of_page(page, visit.clock.seconds)),
        kinds=sorted({known.partition(".")[0] for known in sentences.SENTENCES}),
        period=period,
        filters={"kind": kind} if kind else {},
        older=visit.next_page_link(page),
    )


ROUTES = [route("/events", show)]
