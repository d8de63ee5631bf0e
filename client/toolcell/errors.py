"""What a client raises. How a tool's call ended is never an exception: see Call.outcome."""

from typing import Any

import grpc

DOMAIN = "toolcell"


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


def unreachable(address: str, cause: str) -> RpcError:
    """The error for a request that was never sent, because no connection could be made."""
    remedy = "Start one with `toolcell serve`, or name another with TOOLCELL_ADDRESS."
    if not address.startswith("unix:"):
        remedy += " If it serves TLS, set TOOLCELL_CA to its authority's PEM file."
    message = f"No runtime answers at {address}. {remedy} ({cause})"
    return RpcError(grpc.StatusCode.UNAVAILABLE, message, "UNREACHABLE")


def translate(error: Any, address: str) -> RpcError:
    """Converts the error of a request that may have been sent, from a sync or asyncio channel."""
    from google.rpc import error_details_pb2, status_pb2

    # Not grpcio-status: it would tie clients to a narrow range of grpcio and protobuf versions.
    info, retry, retry_after = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo(), None
    for key, value in error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                if not detail.Unpack(info) and detail.Unpack(retry):
                    retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    code, text = error.code(), error.details() or ""
    if info.reason or code != grpc.StatusCode.UNAVAILABLE:
        return RpcError(code, text, info.reason, retry_after, dict(info.metadata))
    message = (
        f"The connection to {address} was lost, so the request may have been carried out. "
        f"Repeating a call with its request_id gives its outcome. ({text})"
    )
    return RpcError(grpc.StatusCode.UNKNOWN, message, "CONNECTION_LOST")
