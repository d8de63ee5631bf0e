"""Restricts the console to the browser that opened its login link.

- The Host must be a loopback name, so a site cannot reach the console by rebinding its DNS.
- A login link works once, and gives a session cookie.
- Browsers send a cookie to every port of a host. So the pages live under a random path, the cookie
  is bound to it, and another local server is never sent it.
- Anything but GET must come from the console's own origin.
"""

import re
import secrets
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

COOKIE = "toolcell_session"

# Any port, so that `ssh -L` works.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    # With no-referrer, browsers would send "Origin: null" from the console's own forms.
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def with_security_headers(send: Send, *, https: bool = False) -> Send:
    headers = _HEADERS | ({"strict-transport-security": "max-age=31536000"} if https else {})

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(headers)
        await send(message)

    return send_with_headers


class LoginMiddleware:
    """Wraps the console's ASGI app: applies the rules above, and adds security headers."""

    def __init__(self, make_app: Callable[[str], ASGIApp], on_login: Callable[[], None]) -> None:
        self._base = f"/{secrets.token_urlsafe(12)}"
        self._session = secrets.token_urlsafe(32)
        self._login = secrets.token_urlsafe(24)
        self._app = make_app(self._base)
        self._on_login = on_login

    @property
    def login_path(self) -> str:
        return f"/login?token={self._login}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._route(HTTPConnection(scope))(scope, receive, with_security_headers(send))

    def _route(self, request: HTTPConnection) -> ASGIApp:
        host, method = request.headers.get("host", ""), request.scope["method"]
        if not _LOOPBACK.fullmatch(host):
            return PlainTextResponse("The console answers only as 127.0.0.1 or localhost.", 421)
        if method not in ("GET", "HEAD") and request.headers.get("origin") != f"http://{host}":
            return PlainTextResponse("This request came from another site.", 403)
        logging_in = (method, request.scope["path"]) == ("GET", "/login")
        if logging_in and _matches_secret(request.query_params.get("token", ""), self._login):
            return self._log_in()
        if _matches_secret(request.cookies.get(COOKIE, ""), self._session):
            return self._app
        return PlainTextResponse(
            "Open the latest link that `toolcell console` printed. Each link works once.", 401
        )

    def _log_in(self) -> Response:
        self._login = secrets.token_urlsafe(24)
        self._on_login()
        response = RedirectResponse(f"{self._base}/runs", 303)
        # Not strict: the first visit comes from a file, which a browser takes for another site.
        response.set_cookie(COOKIE, self._session, path=self._base, httponly=True, samesite="lax")
        return response


def _matches_secret(given: str, secret: str) -> bool:
    return given.isascii() and secrets.compare_digest(given, secret)
