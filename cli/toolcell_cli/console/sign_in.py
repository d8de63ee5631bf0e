"""Lets people sign in to the console through an OIDC issuer, and act with their own rights.

- The console has no credential of its own. Each RPC carries the ID token of the page's visitor.
- Tokens stay in this process. A browser holds only a random session cookie.
- An attempt's state, nonce and PKCE verifier are in a signed cookie. So only the browser that
  began it can finish it, and strangers can make the console store nothing.
- Anything but GET must come from the console's own origin.
- Without HTTPS the address is loopback, and the pages live under a random path, as in login.py.
"""

import secrets
import time
from collections.abc import Callable
from contextvars import ContextVar

import grpc
import jwt
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Router
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from toolcell import AsyncClient, RpcError
from toolcell.v1 import access_pb2
from toolcell.v1.identities_pb2 import GetCallerRequest, GetCallerResponse
from toolcell.v1.identities_pb2_grpc import IdentitiesStub
from toolcell_cli.console import jinja
from toolcell_cli.console.code_flow import Attempt, CodeFlow
from toolcell_cli.console.login import COOKIE, with_security_headers
from toolcell_cli.console.sessions import Sessions
from toolcell_cli.console.visit import RPC_SECONDS
from toolcell_runtime.credentials.issuer_client import IssuerError

CALLBACK_PATH = "/callback"
ATTEMPT_SECONDS = 600

visitor_token: ContextVar[str] = ContextVar("visitor_token", default="")
"""The ID token of whoever asked for the page that is being made."""

_MAX_REMEMBERED_PATH = 1500
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class SignInMiddleware:
    """Wraps the console's ASGI app: applies the rules above, and adds security headers."""

    def __init__(
        self, make_app: Callable[[str], ASGIApp], client: AsyncClient, flow: CodeFlow, origin: str
    ) -> None:
        """`client` takes its token from `visitor_token`. Browsers reach the console at `origin`."""
        self._origin = origin
        self._secure = origin.startswith("https:")
        self._base = "" if self._secure else f"/{secrets.token_urlsafe(12)}"
        # No other host of the domain can set a cookie with this prefix.
        self._cookie = f"__Host-{COOKIE}" if self._secure else COOKIE
        self._app = make_app(self._base)
        self._identities = client.service(IdentitiesStub)
        self._flow = flow
        self._sessions = Sessions(flow)
        self._attempt_key = secrets.token_bytes(32)
        self._message_page = jinja.environment("").get_template("sign_in.html")
        self._static = Router([Mount("/static", StaticFiles(packages=[(__package__, "static")]))])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visitor_token.set("")  # The requests of one connection can share a context.
        answer = await self._route(HTTPConnection(scope))
        await answer(scope, receive, with_security_headers(send, https=self._secure))

    async def _route(self, request: HTTPConnection) -> ASGIApp:
        path, secret = request.scope["path"], request.cookies.get(self._cookie, "")
        reads = request.scope["method"] in ("GET", "HEAD")
        if not reads and request.headers.get("origin") != self._origin:
            return self._message(403, "Not allowed", "This request came from another site.")
        if not reads and path == f"{self._base}/sign-out":
            self._sessions.end(secret)
            response = self._message(200, "Signed out", "You have signed out of the console.")
            self._set_cookie(response, self._cookie, "", self._base, seconds=0)
            return response
        if reads and path.startswith("/static/"):
            return self._static
        if reads and path == CALLBACK_PATH:
            return await self._finish(request)
        if session := await self._sessions.find(secret):
            visitor_token.set(session.tokens.id_token)
            request.state.user = session.user
            return self._app
        if reads and request.headers.get("sec-fetch-dest", "document") == "document":
            return self._begin(request)
        return self._message(401, "Signed out", "Your session has ended, so nothing was done.")

    def _begin(self, request: HTTPConnection) -> Response:
        attempt = Attempt.new()
        url = self._flow.authorization_url(attempt, self._origin + CALLBACK_PATH)
        response: Response = RedirectResponse(url, 303)
        if request.headers.get("sec-fetch-site") == "same-origin":
            # The pages' security policy does not let a form be redirected to another site.
            response = self._message(200, "Signing in", "You are being taken to the sign-in page.")
            response.headers["refresh"] = f"0;url={url}"
        wanted = request.scope["raw_path"].decode("latin-1").removeprefix(self._base)
        if query := request.scope["query_string"]:
            wanted += f"?{query.decode('latin-1')}"
        is_usable = wanted.startswith("/") and 1 < len(wanted) <= _MAX_REMEMBERED_PATH
        claims = {
            "attempt": attempt,
            "wanted": wanted if is_usable else "",
            "exp": time.time() + ATTEMPT_SECONDS,
        }
        # One cookie for each attempt, so that several tabs can sign in at once.
        name, signed = self._attempt_cookie(attempt.state), jwt.encode(claims, self._attempt_key)
        self._set_cookie(response, name, signed, CALLBACK_PATH, ATTEMPT_SECONDS)
        return response

    async def _finish(self, request: HTTPConnection) -> Response:
        state = request.query_params.get("state", "")
        signed = request.cookies.get(self._attempt_cookie(state), "")
        try:
            claims = jwt.decode(signed, self._attempt_key, ["HS256"])
        except jwt.PyJWTError:
            claims = {}
        if not claims or (attempt := Attempt(*claims["attempt"])).state != state:
            why = "This sign-in took too long, was already used, or began in another browser."
            return self._message(400, "Not signed in", why)
        try:
            response = await self._sign_in(request, attempt, claims["wanted"])
        except IssuerError as error:
            response = self._message(502, "Not signed in", str(error))
        except RpcError as error:
            status = 403 if error.code in _REFUSALS else 502
            response = self._message(status, "Not signed in", str(error))
        self._set_cookie(response, self._attempt_cookie(state), "", CALLBACK_PATH, seconds=0)
        return response

    async def _sign_in(self, request: HTTPConnection, attempt: Attempt, wanted: str) -> Response:
        if not (code := request.query_params.get("code")):
            said = request.query_params.get("error", "no reason")[:100]
            return self._message(403, "Not signed in", f"The issuer refused, and gave {said}.")
        tokens = await self._flow.exchange(code, attempt, self._origin + CALLBACK_PATH)
        visitor_token.set(tokens.id_token)
        user = await self._identities.GetCaller(GetCallerRequest(), RPC_SECONDS)
        response = RedirectResponse(f"{self._origin}{self._base}{wanted or _home(user)}", 303)
        self._sessions.end(request.cookies.get(self._cookie, ""))
        self._set_cookie(response, self._cookie, self._sessions.start(user, tokens), self._base)
        return response

    def _attempt_cookie(self, state: str) -> str:
        return f"{self._cookie}_{state[:8]}"

    def _set_cookie(
        self, response: Response, name: str, value: str, path: str, seconds: int | None = None
    ) -> None:
        # Not strict: people arrive from the issuer's site, and by links in chat messages.
        path = "/" if self._secure else path
        response.set_cookie(
            name, value, seconds, path=path, secure=self._secure, httponly=True, samesite="lax"
        )

    def _message(self, status: int, title: str, message: str) -> Response:
        html = self._message_page.render(title=title, message=message, failed=status != 200)
        return HTMLResponse(html, status)


def _home(user: GetCallerResponse) -> str:
    """The first page that the user has the right to see."""
    if access_pb2.RIGHT_AUDIT in user.rights or access_pb2.RIGHT_CALL in user.rights:
        return "/"
    return "/approvals" if access_pb2.RIGHT_APPROVE in user.rights else "/tools"
