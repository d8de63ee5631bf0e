"""What a client raises. How a tool's call ended is never an exception: see Call.outcome."""

from typing import Any

import grpc

DOMAIN = "toolcell"

# gRPC reports UNAVAILABLE both for "never connected" and for "cut off mid-call". Only its text
# tells them apart, so whatever is not known to be the first is taken as the second.
_NEVER_SENT = ("failed to connect", "connections to all backends failing", "errors resolving")


class ConfigError(Exception):
    """A setting or a configuration file is wrong. The message says which, and how to fix it."""


class RpcError(Exception):
    """The runtime refused a request, or could not be reached.

    `code` is UNAVAILABLE only if nothing ran. `reason` is stable, and `retry_after` is in seconds.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        reason: str = "",
        retry_after: float | None = None,
        metadata: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.retry_after = retry_after
        self.metadata = metadata or {}


def translate(error: Any, address: str) -> RpcError:
    """Read a failed sync or asyncio gRPC call."""
    from google.rpc import error_details_pb2, status_pb2

    info, retry, retry_after = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo(), None
    for key, value in error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                if not detail.Unpack(info) and detail.Unpack(retry):
                    retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    code, text = error.code(), error.details() or ""
    if info.reason or code != grpc.StatusCode.UNAVAILABLE:
        return RpcError(code, text, info.reason, retry_after, dict(info.metadata))
    if any(words in text for words in _NEVER_SENT):
        remedy = "Start one with `toolcell serve`, or name another with TOOLCELL_ADDRESS."
        if not address.startswith("unix:") and "refused" not in text.lower():
            remedy += " If it serves TLS, set TOOLCELL_CA to its authority's PEM file."
        message = f"No runtime answers at {address}. {remedy} ({text})"
        return RpcError(code, message, "UNREACHABLE")
    message = (
        f"The connection to {address} was lost, so the request may have been carried out. "
        f"Repeating a call with its request_id gives its outcome. ({text})"
    )
    return RpcError(grpc.StatusCode.UNKNOWN, message, "CONNECTION_LOST")
