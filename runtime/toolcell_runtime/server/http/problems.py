"""Errors as problem details (RFC 9457), with the HTTP status that fits each error code."""

import math
from http import HTTPStatus

import msgspec
from aiohttp import web

from toolcell_runtime.core.errors import ErrorCode, RequestError

PROBLEM_JSON = "application/problem+json"

_STATUSES = {
    ErrorCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    ErrorCode.OUT_OF_RANGE: HTTPStatus.BAD_REQUEST,
    ErrorCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    ErrorCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    ErrorCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    ErrorCode.ALREADY_EXISTS: HTTPStatus.CONFLICT,
    ErrorCode.ABORTED: HTTPStatus.CONFLICT,
    ErrorCode.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    ErrorCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    ErrorCode.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
    ErrorCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    ErrorCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
# Python's own names for these statuses differ between its versions.
_REASONS = {
    HTTPStatus.NOT_FOUND: "PATH_NOT_FOUND",
    HTTPStatus.METHOD_NOT_ALLOWED: "METHOD_NOT_ALLOWED",
    HTTPStatus.REQUEST_TIMEOUT: "BODY_TOO_SLOW",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "BODY_TOO_LARGE",
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE: "UNSUPPORTED_MEDIA_TYPE",
}


class HttpError(RequestError):
    """A malformed request, for which HTTP has a more exact status than 400."""

    def __init__(self, status: HTTPStatus, message: str, **headers: str) -> None:
        super().__init__(ErrorCode.INVALID_ARGUMENT, _REASONS[status], message)
        self.status = status
        self.headers = headers


class Problem(msgspec.Struct, omit_defaults=True):
    """Why a request failed. `reason` is stable, and is the one that gRPC gives in ErrorInfo."""

    title: str
    status: int
    detail: str
    reason: str
    retry_after_seconds: float | None = None
    metadata: dict[str, str] = {}


def problem_of(error: RequestError) -> Problem:
    status = _STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
    if isinstance(error, HttpError):
        status = error.status
    detail = str(error).encode(errors="replace").decode()  # It may quote a header's raw bytes.
    return Problem(status.phrase, status, detail, error.reason, error.retry_after, error.metadata)


def problem_response(error: RequestError) -> web.Response:
    problem = problem_of(error)
    headers = dict(error.headers) if isinstance(error, HttpError) else {}
    if error.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(error.retry_after))
    if error.code is ErrorCode.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    body = msgspec.json.encode(problem)
    return web.Response(
        body=body, status=int(problem.status), headers=headers, content_type=PROBLEM_JSON
    )
