"""When to send a call again. It must have a request id, so that it cannot run twice."""

import grpc

from toolcell.backoff import backoff_seconds
from toolcell.errors import RpcError

IN_DOUBT = (
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.DATA_LOSS,
)
"""Errors that do not say whether the runtime carried out the request."""

_NOTHING_RAN = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE)
_MAX_RETRIES = 3
_MAX_WAIT_SECONDS = 10


def retry_delay(error: RpcError, retries: int) -> float | None:
    """The seconds to wait before another attempt, after `retries` of them. None means give up."""
    delay = error.retry_after or backoff_seconds(retries, first=0.5, longest=2)
    transient = error.code in (*_NOTHING_RAN, *IN_DOUBT)
    return delay if transient and retries < _MAX_RETRIES and delay <= _MAX_WAIT_SECONDS else None
