"""The console's pages. Each is a few RPCs made with the user's own rights, and a template.

To add a page, write a module here that has `ROUTES` and name it in `_PAGES`. Its template goes in
`templates/`, and its link in `templates/layout.html`.
"""

import grpc
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from toolcell import AsyncClient, RpcError
from toolcell_cli.console import jinja
from toolcell_cli.console.pages import (
    approvals,
    call,
    calls,
    conversations,
    events,
    overview,
    runs,
    tools,
    usage,
)
from toolcell_cli.console.visit import Visit

_PAGES = (approvals, call, calls, conversations, events, overview, runs, tools, usage)

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 403,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
}


def make_app(client: AsyncClient, base: str) -> Starlette:
    """Every page, under the path `base`. They keep no state between requests."""
    routes = [
        Route("/", RedirectResponse(f"{base}/runs")),
        *(route for page in _PAGES for route in page.ROUTES),
        Mount("/static", StaticFiles(packages=[("toolcell_cli.console", "static")])),
    ]
    app = Starlette(
        routes=[Mount(base, routes=routes)],
        exception_handlers={RpcError: _failure, HTTPException: _failure},
    )
    app.state.client, app.state.base, app.state.templates = client, base, jinja.environment(base)
    return app


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, RpcError):
        status, message = _HTTP_STATUS.get(error.code, 502), str(error)
    else:
        assert isinstance(error, HTTPException)
        status, message = error.status_code, error.detail
    response = await Visit(request).render("failure", status=status, message=message)
    response.status_code = status
    return response
