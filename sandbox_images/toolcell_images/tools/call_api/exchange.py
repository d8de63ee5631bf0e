"""Sends one request to an upstream, again if the server is busy, and reads the answer.

`toolcell add openapi` copies this file and bodies.py into the folders that it writes.
"""

import contextlib
import email.utils
import http.client
import random
import time
from typing import NamedTuple

from bodies import as_text
from toolcell_tool import ToolError, current_call

MAX_QUOTED_CHARACTERS = 2000
MAX_ATTEMPTS = 4
FIRST_DELAY_SECONDS = 0.25

_REPEATABLE = ("GET", "HEAD", "PUT", "DELETE")


class Request(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes | None


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes
    text: str | None
    """None if the body is not text."""
    truncated: bool


def exchange(address: str, request: Request, max_bytes: int) -> Response:
    """Raises ToolError if the broker refuses the request, or the status is 400 or more."""
    for attempt in range(1, MAX_ATTEMPTS + 1):
        response, data = _send(address, request, max_bytes)
        busy = request.method in _REPEATABLE and (response.status == 429 or response.status >= 500)
        delay = _delay(response, attempt)
        if not busy or attempt == MAX_ATTEMPTS or time.time() + delay + 1 > current_call().deadline:
            break
        time.sleep(delay)

    if refusal := response.getheader("Toolcell-Refusal"):
        raise ToolError(refusal, transient=busy)
    data, truncated = data[:max_bytes], len(data) > max_bytes
    text = as_text(data, response.headers, whole=not truncated)
    if response.status >= 400:
        message = f"The API answered {response.status} after {attempt} attempt(s): "
        raise ToolError(message + _excerpt(text, data), transient=busy)
    return Response(response.status, response.headers, data, text, truncated)


def _send(address: str, request: Request, max_bytes: int) -> tuple[http.client.HTTPResponse, bytes]:
    try:
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            # A refusal can arrive, and the connection close, before a long body is all sent.
            with contextlib.suppress(ConnectionError):
                connection.request(request.method, request.target, request.body, request.headers)
            response = connection.getresponse()
            data = response.read(max_bytes + 1)
            if response.length and len(data) <= max_bytes:
                raise http.client.IncompleteRead(data)
            return response, data
    except (OSError, http.client.HTTPException):
        raise ToolError("The response was cut short. The request may have taken effect.") from None


def _delay(response: http.client.HTTPResponse, attempt: int) -> float:
    backoff = FIRST_DELAY_SECONDS * 2 ** (attempt - 1) * random.uniform(1, 1.5)
    asked = response.getheader("Retry-After", "")
    if asked.isdecimal():
        return max(backoff, float(asked))
    date = email.utils.parsedate_tz(asked)
    return max(backoff, email.utils.mktime_tz(date) - time.time()) if date else backoff


def _excerpt(text: str | None, data: bytes) -> str:
    if text is None:
        text = repr(data[:MAX_QUOTED_CHARACTERS])
    return text if len(text) <= MAX_QUOTED_CHARACTERS else f"{text[:MAX_QUOTED_CHARACTERS]} [cut]"
