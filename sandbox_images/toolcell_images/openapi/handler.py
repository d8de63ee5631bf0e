"""Serves every tool of an imported HTTP API. api.json says how each makes its request.

The broker checks each request against the upstream's operations, and adds the credentials.
"""

import json
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from building import build_request
from exchange import exchange
from responses import MAX_RESPONSE_BYTES, to_result
from toolcell_tool import current_call, upstream_url

_API = json.loads(Path(__file__).with_name("api.json").read_bytes())


def call(arguments: dict[str, Any]) -> dict[str, Any]:
    operation = _API["operations"][current_call().tool]
    base = urlsplit(upstream_url(_API["upstream"]))
    request = build_request(operation, arguments, base.path)
    response = exchange(base.netloc, request, MAX_RESPONSE_BYTES)
    return to_result(response, operation["response"], _API["shapes"])
