"""The exceptions that end a run. A tool's failure is not one: it is reported to the model."""

import enum
import re

# Providers have no common error code for these, so their messages are matched.
_CONTEXT_EXCEEDED = re.compile(r"context.(length|window|size|limit)|too large for model", re.I)
# Any other error about a long input has all three parts, in any order.
_INPUT_TOO_LONG = [
    re.compile(part, re.I)
    for part in (
        # What is measured.
        r"input|prompt|messages?\b|conversation|history|request|content|text|tokens?(?![a-z_])"
        r"|输入|上下文",
        # A measure of size.
        r"token(s|.count|.limit)|length|_len\b|\bsize\b|bytes|too.(long|large|big)|长|上限",
        # That there is too much of it.
        r"exceed|too.(long|large|big|many)|(longer|larger|greater|more|less|fewer) than|\bover\b"
        r"|max(imum|length)|at most|limit|reduce|shorten|must be <|length should be|no room|超",
    )
]
# A summary does not help with a limit on the reply, on one field or on a quota.
_OTHER_LIMIT = re.compile(
    r"(max|budget)_(output_|completion_|new_)?tokens\W+(is|must (?!be <=)|should|value|exceed|\d)"
    r"|max_tokens\s*超|maximum tokens you req"
    r"|schema|grammar|extra_forbidden|not permitted|unsupported"
    r"|(output|completion) (tokens? )?(limit|exceed)|\btools?[\[.]\d|\b(id|name)\W+(string )?too"
    r"|\bimages?\b(?! and text)|quota|credit|balance|daily|monthly",
    re.I,
)
_RATE_LIMIT = re.compile(
    r"rate.?limit|throttl|too many requests|per (min|hour|day)|resource.exhausted|please wait", re.I
)
_WAIT = re.compile(r"(?:try again|retry) (?:in|after) ((?:\d+(?:\.\d+)? ?[a-z]+ ?)+)", re.I)
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|milli|s|m|h)")
_UNIT_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
_NO_IMAGES = re.compile(r"image|\bvision|multi-?modal|content must be a string", re.I)
_BAD_REQUEST = re.compile(r"invalid|validation|authentication|permission|not_found|billing", re.I)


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
        rate_limited: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.retry_after = retry_after
        self.rate_limited = rate_limited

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
    message = str(fields.get("message") or error or "no reason was given")
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
        # OpenRouter's own message is only "Provider returned error".
        message = f"{message}: {metadata['raw']}"
    message = message[:1000]
    code = f"{fields.get('code')} {fields.get('type')}"
    named = _RATE_LIMIT.search(f"{code} {message}") is not None
    rate_limited = named or 429 in (status, fields.get("code"))
    if "tool_use_failed" in code:
        kind = ErrorKind.MALFORMED_CALL
    elif "insufficient_quota" in code or status in (401, 403):
        kind = ErrorKind.PERMANENT
    elif status == 413 or (not rate_limited and _is_too_long(code, message, status)):
        kind = ErrorKind.CONTEXT
    elif status is None:
        kind = ErrorKind.PERMANENT if _BAD_REQUEST.search(code) else ErrorKind.TRANSIENT
    else:
        transient = status in (408, 409, 429) or status >= 500
        kind = ErrorKind.TRANSIENT if transient else ErrorKind.PERMANENT
    message = f"HTTP {status}: {message}" if status else message
    retry_after = _wait_named_in(message) if retry_after is None else retry_after
    return ModelError(
        message, kind, status=status, retry_after=retry_after, rate_limited=rate_limited
    )


def _is_too_long(code: str, message: str, status: int | None) -> bool:
    if _CONTEXT_EXCEEDED.search(f"{code} {message}"):
        return True
    # The looser test does not count in a timeout, an outage or a missing model's error.
    if status not in (None, 400, 422, 500) or _OTHER_LIMIT.search(message):
        return False
    # Almost every refusal has this type, so its "request" says nothing.
    text = f"{code.replace('invalid_request', '')} {message}"
    return all(part.search(text) for part in _INPUT_TOO_LONG)


def _wait_named_in(message: str) -> float | None:
    """The seconds in a phrase such as "try again in 1m20.5s" or "retry after 20 seconds"."""
    phrase = _WAIT.search(message)
    parts = _DURATION.findall(phrase[1].lower()) if phrase else []
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts) or None
