"""The messages of a conversation, in a form that belongs to no provider.

These structs are also the stored format (see context/conversation.py): add fields with defaults,
and never change a field's stored name or remove one.
"""

import enum
import json
from typing import Any, TypeVar

import msgspec

Json = dict[str, Any]
T = TypeVar("T")


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Token counts. Input includes cached tokens, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        fields = msgspec.structs.astuple
        return Usage(*(a + b for a, b in zip(fields(self), fields(other), strict=True)))


class Finish(enum.StrEnum):
    """Why a model stopped writing."""

    DONE = "done"
    LENGTH = "length"
    REFUSED = "refused"
    PAUSED = "paused"
    MALFORMED = "malformed"


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as a model is shown it."""

    name: str
    description: str
    schema: Json
    strict: bool = False


class ToolCall(msgspec.Struct, omit_defaults=True):
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: str
    # The id as the provider gave it, which may be empty or repeated.
    provider_id: str = ""
    # Why the call must not run, for the model to read.
    problem: str = ""
    # These are stored before the call is sent, so that a resumed run sends the same request.
    request_id: str = ""
    dialect: str = ""
    workspace_id: str = ""


class Image(msgspec.Struct, frozen=True):
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


ImageId = tuple[str, int]
"""The id of a tool result, and the position of an image in it."""


class UserMessage(msgspec.Struct, tag="user", omit_defaults=True):
    text: str
    # Written by the loop to correct the model, not by the user.
    note: bool = False
    # The names of the user's files that this note tells the model of.
    files: list[str] = []


class Reply(msgspec.Struct, tag="reply", omit_defaults=True):
    """One turn of a model."""

    text: str = ""
    calls: list[ToolCall] = []
    finish: Finish = Finish.DONE
    # The provider's own value for `finish`.
    finish_reason: str = ""
    usage: Usage = Usage()
    response_id: str = ""
    response_model: str = ""
    # The provider's own items, which only the model named by `origin` is sent.
    native: list[Json] = []
    origin: str = ""
    # A digest of the instructions and tools. Signed reasoning is valid only while it is the same.
    prefix: str = ""


class ToolResult(msgspec.Struct, tag="result", omit_defaults=True):
    """What the model is told about one call. The text is never empty."""

    id: str
    text: str
    outcome: str = "OK"
    images: list[Image] = []
    # The runtime's id for the call, if it got that far.
    call_id: str = ""
    truncated: bool = msgspec.field(default=False, name="shortened")
    # The text before it was truncated. Empty if the runtime's ledger has it.
    full_text: str = msgspec.field(default="", name="whole")

    @property
    def failed(self) -> bool:
        return self.outcome != "OK"


class Results(msgspec.Struct):
    """A result for every call of the reply before it, in the order of the calls."""

    results: list[ToolResult]


Message = UserMessage | Reply | Results


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def fix_surrogates(value: T) -> T:
    """Joins surrogate pairs that a stream split, and replaces lone ones, which UTF-8 can't hold."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(units.decode("utf-16", "replace"))
    return value


def error_result(call: ToolCall, outcome: str, message: str) -> ToolResult:
    """A result that tells the model why its call failed."""
    return ToolResult(call.id, to_json({"error": outcome, "message": message}), outcome)
