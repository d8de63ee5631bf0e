"""Errors that cross subsystems, split by who must act on them."""

import grpc


class SetupError(Exception):
    """The operator or a tool's author must fix something. The message says what, and how."""


class Refusal(Exception):
    """The RPC fails with this status. `reason` is the stable ErrorInfo reason, in UPPER_SNAKE."""

    def __init__(
        self,
        code: grpc.StatusCode,
        reason: str,
        message: str,
        *,
        retry_after: float | None = None,
        **metadata: str,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.retry_after = retry_after
        self.metadata = metadata


def malformed(message: str) -> Refusal:
    return Refusal(grpc.StatusCode.INVALID_ARGUMENT, "MALFORMED_REQUEST", message)


def not_found(kind: str, name: str) -> Refusal:
    reason = f"{kind.upper()}_NOT_FOUND"
    return Refusal(grpc.StatusCode.NOT_FOUND, reason, f"There is no {kind} {name[:100]!r}.")


def unavailable(reason: str, message: str) -> Refusal:
    """Only for when nothing ran."""
    return Refusal(grpc.StatusCode.UNAVAILABLE, reason, message, retry_after=1.0)
