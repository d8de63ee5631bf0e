"""The call_api tool. The broker checks each request and adds the credentials."""

import os
import re
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from bodies import as_bytes
from exchange import Request, exchange
from toolcell_tool import ToolError, upstream_url

MAX_BODY_BYTES = 1024 * 1024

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

    response = exchange(base.netloc, Request(method, target, headers, payload), MAX_BODY_BYTES)
    return {
        "status": response.status,
        **({"data": response.data} if response.text is None else {"body": response.text}),
        "truncated": response.truncated,
        "headers": {
            name: ", ".join(values)
            for name in _SHOWN_HEADERS
            if (values := response.headers.get_all(name))
        },
    }


def _only_api() -> str:
    names = sorted(name[len(_PREFIX) :].lower() for name in os.environ if name.startswith(_PREFIX))
    if not names:
        raise ToolError("No upstream is granted to this tool.")
    if len(names) > 1:
        raise ToolError(f"Set api to one of: {', '.join(names)}.")
    return names[0]
