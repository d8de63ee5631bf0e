"""The exceptions that end a run. A tool's failure is not one: it is reported to the model."""

import enum
import re

# Providers have no common error code for these, so their messages are matched.
_TOO_LONG = re.compile(
    r"context.(length|window|size|limit)|prompt is too long|request.too.large(?! for)"
    r"|input token count|too large for model",
    re.I,
)
_NO_IMAGES = re.compile(r"image|\bvision|multi-?modal|content must be a string", re.I)
_BAD_REQUEST = re.compile(r"invalid|authentication|permission|not_found|billing")


class ErrorKind(enum.Enum):
    """The kind of a provider's error, which decides whether to retry, summarise or give up."""

    TRANSIENT = enum.auto()
    CONTEXT = enum.auto()
    MALFORMED_CALL = enum.auto()
    PERMANENT = enum.auto()


class ModelError(Exception):
    """The model gave no usable reply. The conversation is intact and can be resumed."""

    def __init__(
        self,
        message: str,
        kind: ErrorKind = ErrorKind.TRANSIENT,
        *,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.retry_after = retry_after

    @property
    def is_about_images(self) -> bool:
        named = self.status != 429 and _NO_IMAGES.search(str(self)) is not None
        return named or self.status == 413


class ConversationError(Exception):
    """A conversation cannot be used as asked."""


def classify_error(
    error: object, status: int | None = None, retry_after: float | None = None
) -> ModelError:
    """Classifies a provider's error body. There is no status for an error inside a stream."""
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error", error)
    fields = error if isinstance(error, dict) else {}
    message = str(fields.get("message") or error or "no reason was given")[:1000]
    code = f"{fields.get('code')} {fields.get('type')}"
    if "tool_use_failed" in code:
        kind = ErrorKind.MALFORMED_CALL
    elif "insufficient_quota" in code or status in (401, 403):
        kind = ErrorKind.PERMANENT
    elif status != 429 and (status == 413 or _TOO_LONG.search(f"{code} {message}")):
        kind = ErrorKind.CONTEXT
    elif status is None:
        kind = ErrorKind.PERMANENT if _BAD_REQUEST.search(code) else ErrorKind.TRANSIENT
    else:
        transient = status in (408, 409, 429) or status >= 500
        kind = ErrorKind.TRANSIENT if transient else ErrorKind.PERMANENT
    message = f"HTTP {status}: {message}" if status else message
    return ModelError(message, kind, status=status, retry_after=retry_after)
