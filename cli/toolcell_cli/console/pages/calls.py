"""The ledger's calls, filtered."""

from starlette.responses import Response

from toolcell_cli.console.search import find_calls
from toolcell_cli.console.visit import Visit, route

CALLS_IN_PAGE = 50


async def show(visit: Visit) -> Response:
    records, values = await find_calls(visit, CALLS_IN_PAGE)
    return await visit.render("calls", records=records, **values)


ROUTES = [route("/calls", show)]
