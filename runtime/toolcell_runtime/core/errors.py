"""Errors that cross subsystems, split by who must act on them."""

import enum


class SetupError(Exception):
    """The operator or a tool's author must fix something. The message says what, and how."""


class ErrorCode(enum.Enum):
    """Why a request failed. The names are gRPC's, and each transport maps them to its own."""

    CANCELLED = enum.auto()
    UNKNOWN = enum.auto()
    INVALID_ARGUMENT = enum.auto()
    DEADLINE_EXCEEDED = enum.auto()
    NOT_FOUND = enum.auto()
    ALREADY_EXISTS = enum.auto()
    PERMISSION_DENIED = enum.auto()
    RESOURCE_EXHAUSTED = enum.auto()
    FAILED_PRECONDITION = enum.auto()
    ABORTED = enum.auto()
    OUT_OF_RANGE = enum.auto()
    UNIMPLEMENTED = enum.auto()
    INTERNAL = enum.auto()
    UNAVAILABLE = enum.auto()
    DATA_LOSS = enum.auto()
    UNAUTHENTICATED = enum.auto()


class RequestError(Exception):
    """The request fails with this code. `reason` is the stable ErrorInfo reason, in UPPER_SNAKE."""

    def __init__(
        self,
        code: ErrorCode,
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


def malformed(message: str) -> RequestError:
    return RequestError(ErrorCode.INVALID_ARGUMENT, "MALFORMED_REQUEST", message)


def unauthenticated(reason: str, message: str) -> RequestError:
    return RequestError(ErrorCode.UNAUTHENTICATED, reason, message)


def denied(reason: str, message: str) -> RequestError:
    return RequestError(ErrorCode.PERMISSION_DENIED, reason, message)


def not_found(kind: str, name: str) -> RequestError:
    reason = f"{kind.upper()}_NOT_FOUND"
    return RequestError(ErrorCode.NOT_FOUND, reason, f"There is no {kind} {name[:100]!r}.")


def failed_precondition(reason: str, message: str) -> RequestError:
    return RequestError(ErrorCode.FAILED_PRECONDITION, reason, message)


def unavailable(reason: str, message: str) -> RequestError:
    """Only for when nothing ran."""
    return RequestError(ErrorCode.UNAVAILABLE, reason, message, retry_after=1.0)


def draining() -> RequestError:
    return unavailable("DRAINING", "This runtime is stopping. Try again.")


def overloaded(reason: str, message: str) -> RequestError:
    """There is no room for the request just now, and nothing ran."""
    return RequestError(ErrorCode.RESOURCE_EXHAUSTED, reason, message, retry_after=1.0)
