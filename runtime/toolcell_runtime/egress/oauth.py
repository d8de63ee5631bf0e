"""Gets and renews an upstream's access token by OAuth's client credentials grant (RFC 6749, 4.4).

The rules:
- At most one request for a token is under way, in a task of its own that no call can cancel.
- A token is renewed shortly before it expires, and used until the new one has come.
- A message quotes nothing that the token server sent, but for its status and a standard code.
"""

import asyncio
import base64
import contextlib
import logging
import math
import re
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote_plus, urlencode, urlsplit

import h11
import msgspec

from toolcell_runtime.egress.addresses import Allowlist, Network
from toolcell_runtime.egress.config import EgressGrant, OAuthConfig
from toolcell_runtime.egress.connections import Dialer
from toolcell_runtime.egress.masks import Masks
from toolcell_runtime.egress.messages import HttpPeer
from toolcell_runtime.egress.outbound_proxy import Traffic
from toolcell_runtime.egress.secrets import MAX_SECRET_BYTES
from toolcell_runtime.egress.usage import EgressError, EgressUsage

FETCH_SECONDS = 15
RETRY_SECONDS = 1
MAX_REJECTIONS_A_MINUTE = 10

_DEFAULT_LIFE_SECONDS = 300
_MAX_LIFE_SECONDS = 86_400
_RENEW_EARLY_SECONDS = 60
_MASKED_TOKENS = 12
_TOKEN = re.compile(rf"[!-~]{{1,{MAX_SECRET_BYTES}}}")
_ADVICE = {
    "invalid_client": "Check its client_id, client_secret and client_auth.",
    "invalid_grant": "Check its client_id and client_secret.",
    "invalid_request": "Check its parameters and client_auth.",
    "invalid_scope": "Check its scopes.",
    "invalid_target": "Check its parameters.",
    "access_denied": "Check that the client may use this API.",
    "unauthorized_client": "Allow the client the client credentials grant.",
    "unsupported_grant_type": "Allow the client the client credentials grant.",
}

_log = logging.getLogger(__name__)


class Token(NamedTuple):
    value: str
    masks: Masks
    renew_at: float
    expires_at: float
    """By the wall clock, which also runs while the machine sleeps."""


class _Answer(msgspec.Struct):
    access_token: str = ""
    token_type: str = "bearer"
    expires_in: float | None = None
    error: object = None


class TokenSource:
    """One upstream's access token, shared by all calls. Tools never see it."""

    def __init__(
        self,
        upstream: str,
        config: OAuthConfig,
        filled: Callable[[str], str],
        networks: tuple[Network, ...],
        tls: ssl.SSLContext | None,
    ) -> None:
        """`filled` puts secrets in place of their names."""
        self._upstream = upstream
        self._endpoint = config.endpoint
        self._allowlist = Allowlist((config.endpoint,), networks)
        self._tls = tls
        client = {"client_id": filled(config.client_id)}
        client["client_secret"] = filled(config.client_secret)
        self.login = base64.b64encode(":".join(map(quote_plus, client.values())).encode()).decode()
        form = {name: filled(value) for name, value in config.parameters.items()}
        form["grant_type"] = "client_credentials"
        if config.scopes:
            form["scope"] = " ".join(config.scopes)
        headers = {
            "Host": str(config.endpoint).removesuffix(":443" if tls else ":80"),
            "Accept": "application/json",
            "Accept-Encoding": "identity",
            "Content-Type": "application/x-www-form-urlencoded",
        }
        if config.client_auth == "basic":
            headers["Authorization"] = f"Basic {self.login}"
        else:
            form |= client
        self._body = urlencode(form).encode()
        headers["Content-Length"] = str(len(self._body))
        url = urlsplit(config.token_url)
        target = (url.path or "/") + (url.query and f"?{url.query}")
        self._request = h11.Request(method="POST", target=target, headers=list(headers.items()))

        self.recent: deque[Token] = deque(maxlen=_MASKED_TOKENS)
        """The latest tokens. An upstream may echo one that has been replaced and still works."""
        self._token: Token | None = None
        self._fetching: asyncio.Task[Token | str] | None = None
        self._retry_at = 0.0
        self._rejections = deque([-math.inf] * MAX_REJECTIONS_A_MINUTE, MAX_REJECTIONS_A_MINUTE)

    async def get(self, dialer: Dialer) -> Token:
        """Raises EgressError if there is no valid token, and none can be had."""
        token, now = self._token, time.time()
        if token and now < token.renew_at:
            return token
        if not self._fetching or (self._fetching.done() and time.monotonic() >= self._retry_at):
            self._fetching = asyncio.create_task(self._renew(dialer))
        if token and now < token.expires_at:
            return token
        if isinstance(result := await asyncio.shield(self._fetching), str):
            raise EgressError(result, 502)
        return result

    def reject(self, token: Token) -> bool:
        """For a token that got a 401. Returns whether `get` will now give another.

        A tool may be able to cause a 401 at will, and must not flood the token server by that.
        """
        if token is self._token:
            if time.monotonic() - self._rejections[0] < 60:
                return False
            self._rejections.append(time.monotonic())
            self._token = None
        return True

    async def _renew(self, dialer: Dialer) -> Token | str:
        """The new token, or why there is none."""
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                asked_at = time.time()
                value, life = _read_answer(*await self._ask(dialer))
        except EgressError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"It did not answer in {FETCH_SECONDS} s."
        except (OSError, h11.ProtocolError):
            cause = "It closed the connection early, or its response is not valid HTTP."
        else:
            masks = await asyncio.to_thread(Masks, [value])
            expires_at = asked_at + life
            renew_at = expires_at - min(_RENEW_EARLY_SECONDS, life / 2)
            # The last tenth of the margin is for the request to arrive in.
            self._token = Token(value, masks, renew_at, expires_at - (expires_at - renew_at) / 10)
            self.recent.append(self._token)
            return self._token
        self._retry_at = time.monotonic() + RETRY_SECONDS
        problem = (
            f"The token server {self._endpoint} of [upstreams.{self._upstream}.oauth] gave no "
            f"access token. {cause}"
        )
        _log.warning("%s", problem)
        return problem

    async def _ask(self, dialer: Dialer) -> tuple[int, bytes]:
        """Follows no redirect, which would take the client's secret to another address."""
        usage = EgressUsage(EgressGrant(max_traffic_mib=1), bytes)
        traffic: Traffic = "https" if self._tls else "http"
        connection = await dialer.dial(
            usage, self._endpoint, self._allowlist, traffic, self._upstream, self._tls
        )
        with contextlib.closing(connection):
            server = HttpPeer(h11.CLIENT, connection)
            server.send(self._request)
            server.send_data(self._body)
            server.send(h11.EndOfMessage())
            await server.flush()
            response, body = await server.final_response(), bytearray()
            try:
                while isinstance(event := await server.receive(), h11.Data):
                    body += event.data
            except EgressError:
                raise EgressError("Its answer is larger than 1 MiB.") from None
            return response.status_code, bytes(body)


def _read_answer(status: int, body: bytes) -> tuple[str, float]:
    """The token and its life in seconds. Raises EgressError."""
    try:
        answer = msgspec.json.decode(body, type=_Answer, strict=False)  # "3599" is a number too
    except (ValueError, RecursionError):
        answer = _Answer()
    if advice := _ADVICE.get(str(answer.error)):
        raise EgressError(f"It answered {status}, {answer.error}. {advice}")
    if not 200 <= status < 300:
        moved = " Redirects are not followed, so correct its token_url." * (300 <= status < 400)
        raise EgressError(f"It answered {status}.{moved}")
    if not _TOKEN.fullmatch(answer.access_token):
        raise EgressError(
            f"Its answer is not JSON with an access_token of up to {MAX_SECRET_BYTES:,} visible "
            "characters. Check its token_url."
        )
    if answer.token_type.lower() != "bearer":
        raise EgressError("Its token is not of the type Bearer.")
    life = answer.expires_in or 0
    return answer.access_token, min(life, _MAX_LIFE_SECONDS) if life > 0 else _DEFAULT_LIFE_SECONDS
