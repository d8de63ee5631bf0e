"""What can keep a run from going on. A tool's failure is not here: the model reads that."""

import enum
import re

# Providers share no code for these, so their wording is all there is to go by.
_TOO_LONG = re.compile(
    r"context.(length|window|size|limit)|prompt is too long|request.too.large(?! for)"
    r"|input token count|too large for model",
    re.I,
)
_NO_IMAGES = re.compile(r"image|\bvision|multi-?modal|content must be a string", re.I)
_CALLERS_FAULT = re.compile(r"invalid|authentication|permission|not_found|billing")


class Fault(enum.Enum):
    """What kind of failure a provider reported, which decides what is done about it."""

    TRANSIENT = enum.auto()
    CONTEXT = enum.auto()
    MALFORMED_CALL = enum.auto()
    PERMANENT = enum.auto()


class ModelError(Exception):
    """The model gave no usable reply. The conversation is intact and can be resumed."""

    def __init__(
        self,
        message: str,
        fault: Fault = Fault.TRANSIENT,
        *,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.status = status
        self.retry_after = retry_after

    @property
    def blames_images(self) -> bool:
        named = self.status != 429 and _NO_IMAGES.search(str(self)) is not None
        return named or self.status == 413


class ConversationError(Exception):
    """A conversation cannot be used as asked."""


def reported(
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
        fault = Fault.MALFORMED_CALL
    elif "insufficient_quota" in code or status in (401, 403):
        fault = Fault.PERMANENT
    elif status != 429 and (status == 413 or _TOO_LONG.search(f"{code} {message}")):
        fault = Fault.CONTEXT
    elif status is None:
        fault = Fault.PERMANENT if _CALLERS_FAULT.search(code) else Fault.TRANSIENT
    else:
        fault = Fault.TRANSIENT if status in (408, 409, 429) or status >= 500 else Fault.PERMANENT
    message = f"HTTP {status}: {message}" if status else message
    return ModelError(message, fault, status=status, retry_after=retry_after)
