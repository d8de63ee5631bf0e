"""Ends an RPC with an error and its details. `errors.translate` is the client's side of it."""

from typing import Any, NoReturn

from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from toolcell.errors import DOMAIN, RpcError

_MAX_STATUS_BYTES = 900  # It is sent twice, escaped, and clients drop metadata past 8 KiB.


async def fail(context: Any, error: RpcError, *details: Message) -> NoReturn:
    text = clip(str(error), _MAX_STATUS_BYTES)
    parts = [
        error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN, metadata=error.metadata),
        *details,
    ]
    if error.retry_after is not None:
        parts.append(retry := error_details_pb2.RetryInfo())
        retry.retry_delay.FromNanoseconds(int(error.retry_after * 1e9))
    status = status_pb2.Status(code=error.code.value[0], message=text)
    for part in parts:
        status.details.add().Pack(part)
    trailers = (("grpc-status-details-bin", status.SerializeToString()),)
    await context.abort(error.code, text, trailers)
    raise AssertionError("abort always raises")


def clip(text: str, most_bytes: int) -> str:
    """Truncates the text to a size in UTF-8, and adds "..." if it was longer."""
    data = text.encode(errors="replace")
    return data[:most_bytes].decode(errors="ignore") + ("..." if len(data) > most_bytes else "")
