"""The tools that are served, with their grants and pools."""

from starlette.responses import Response

from toolcell.v1 import status_pb2
from toolcell.v1.status_pb2_grpc import StatusStub
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route


async def show(visit: Visit) -> Response:
    query = status_pb2.GetStatusRequest()
    status = await visit.client.service(StatusStub).GetStatus(query, RPC_SECONDS)
    return await visit.render("tools", status=status)


ROUTES = [route("/tools", show)]
