"""The call_api tool. The broker checks each request and adds the credentials."""

import contextlib
import email.utils
import http.client
import os
import random
import re
import time
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from bodies import as_bytes, as_text
from toolcell_tool import ToolError, current_call, upstream_url

MAX_BODY_BYTES = 1024 * 1024
MAX_QUOTED_CHARACTERS = 2000
MAX_ATTEMPTS = 4
FIRST_DELAY_SECONDS = 0.25

_REPEATABLE = ("GET", "PUT", "DELETE")
_SHOWN_HEADERS = ("content-type", "location", "link", "etag")
_PREFIX = "TOOLCELL_UPSTREAM_"


def call_api(
    path: str,
    method: str = "GET",
    query: dict[str, str] | None = None,
    body: str = "",
    content_type: str = "application/json",
    api: str = "",
) -> dict[str, Any]:
    if "://" in path.partition("?")[0]:
        raise ToolError('Give a path under the API\'s base URL, such as "/orders", not a URL.')
    base = urlsplit(upstream_url(api or _only_api()))
    path = re.sub("%(?![0-9A-Fa-f]{2})", "%25", path)  # a "%" that starts no escape is itself
    target = f"{base.path}/" + quote(path.removeprefix("/"), safe="%/?&=:@,+!$'()*[]")
    if query:
        target += ("&" if "?" in target else "?") + urlencode(query, quote_via=quote)
    headers = {"Accept": "application/json, */*;q=0.5", "User-Agent": "toolcell"}
    if body:
        headers["Content-Type"] = content_type
    payload = as_bytes(body, content_type) if body else None

    for attempt in range(1, MAX_ATTEMPTS + 1):
        response, data = _send(base.netloc, method, target, payload, headers)
        busy = method in _REPEATABLE and (response.status == 429 or response.status >= 500)
        delay = _delay(response, attempt)
        if not busy or attempt == MAX_ATTEMPTS or time.time() + delay + 1 > current_call().deadline:
            break
        time.sleep(delay)

    if refusal := response.getheader("Toolcell-Refusal"):
        raise ToolError(refusal, transient=busy)
    data, truncated = data[:MAX_BODY_BYTES], len(data) > MAX_BODY_BYTES
    text = as_text(data, response.headers, whole=not truncated)
    if response.status >= 400:
        message = f"The API answered {response.status} after {attempt} attempt(s): "
        raise ToolError(message + _excerpt(text, data), transient=busy)
    return {
        "status": response.status,
        **({"data": data} if text is None else {"body": text}),
        "truncated": truncated,
        "headers": {name: value for name in _SHOWN_HEADERS if (value := response.getheader(name))},
    }


def _only_api() -> str:
    names = sorted(name[len(_PREFIX) :].lower() for name in os.environ if name.startswith(_PREFIX))
    if not names:
        raise ToolError("No upstream is granted to this tool.")
    if len(names) > 1:
        raise ToolError(f"Set api to one of: {', '.join(names)}.")
    return names[0]


def _send(
    address: str, method: str, target: str, body: bytes | None, headers: dict[str, str]
) -> tuple[http.client.HTTPResponse, bytes]:
    try:
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            # A refusal can arrive, and the connection close, before a long body is all sent.
            with contextlib.suppress(ConnectionError):
                connection.request(method, target, body, headers)
            response = connection.getresponse()
            data = response.read(MAX_BODY_BYTES + 1)
            if response.length and len(data) <= MAX_BODY_BYTES:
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
