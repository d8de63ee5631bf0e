"""What every page of the console is given: the request, the user's client and the templates."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from toolcell import AsyncClient, RpcError
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc
from toolcell_cli.console import clock

MAX_FORM_BYTES = 32 * 1024
RPC_SECONDS = 30
ZONE_COOKIE = "toolcell_zone"

_T = TypeVar("_T")


class Visit:
    """One request for a page. Its RPCs are made with the user's own rights."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.path = request.path_params
        self._shared = request.app.state
        self.client: AsyncClient = self._shared.client
        self.clock = clock.Clock(self.asked("tz") or request.cookies.get(ZONE_COOKIE, ""))

    def asked(self, name: str) -> str:
        """A value from the query string, or "" if there is none."""
        return self.request.query_params.get(name, "").strip()

    def choice(self, name: str, choices: Mapping[Any, _T]) -> _T | None:
        asked = self.asked(name)
        if asked and asked not in choices:
            raise HTTPException(400, f"The {name} must be one of: {', '.join(choices)}.")
        return choices.get(asked)

    def period(self, default: str) -> clock.Period:
        if (zone := self.asked("tz")) and not self.clock.name:
            raise HTTPException(400, f"There is no time zone {zone}. Name one such as Asia/Tokyo.")
        preset, since, until = map(self.asked, ("period", "since", "until"))
        return clock.period(self.clock, preset, since, until, default)

    def next_page_link(self, page: Any) -> str:
        if not page.next_page_token:
            return ""
        return "?" + urlencode({**self.request.query_params, "page": page.next_page_token})

    async def form(self) -> dict[str, str]:
        body = b""
        async for chunk in self.request.stream():
            body += chunk
            if len(body) > MAX_FORM_BYTES:
                raise HTTPException(413, "The comment is too long.")
        return dict(parse_qsl(body.decode(errors="replace")))

    def redirect(self, path: str) -> Response:
        return RedirectResponse(self._shared.base + path, 303)

    async def render(self, template: str, /, **values: object) -> Response:
        waiting = ""
        with suppress(RpcError):
            approvals = self.client.service(approvals_pb2_grpc.ApprovalsStub)
            page = await approvals.ListApprovals(approvals_pb2.ListApprovalsRequest(page_size=9), 2)
            if page.calls:
                waiting = f"{len(page.calls)}{'+' if page.next_page_token else ''}"
        html = self._shared.templates.get_template(f"{template}.html").render(
            asked=self.request.query_params,
            signed_in=getattr(self.request.state, "user", None),
            waiting=waiting,
            clock=self.clock,
            **values,
        )
        response = HTMLResponse(html)
        if self.asked("tz") and self.clock.name:
            path, year = self._shared.base or "/", 365 * 86_400
            response.set_cookie(ZONE_COOKIE, self.clock.name, year, path=path, httponly=True)
        return response


def route(path: str, page: Callable[[Visit], Awaitable[Response]], method: str = "GET") -> Route:
    async def endpoint(request: Request) -> Response:
        return await page(Visit(request))

    return Route(path, endpoint, methods=[method])
