"""What is said in a conversation, in no vendor's terms.

These structs are also the stored format (see conversation.py): add fields with defaults, and never
rename or remove one.
"""

import enum
import json
from typing import Any, TypeVar

import msgspec

Json = dict[str, Any]
T = TypeVar("T")


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tokens. The input count includes cached tokens, and the output count reasoning."""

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
    # The rest is fixed and stored before the call is sent, so that a resumed run sends the same.
    request_id: str = ""
    dialect: str = ""
    workspace_id: str = ""


class Image(msgspec.Struct, frozen=True):
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


class UserMessage(msgspec.Struct, tag="user", omit_defaults=True):
    text: str
    # Written by the loop to correct the model, not by the user.
    note: bool = False


class Reply(msgspec.Struct, tag="reply", omit_defaults=True):
    """One turn of a model."""

    text: str = ""
    calls: list[ToolCall] = []
    finish: Finish = Finish.DONE
    # The provider's own word for `finish`.
    finish_reason: str = ""
    usage: Usage = Usage()
    response_id: str = ""
    response_model: str = ""
    # The provider's own items, which only the model named by `origin` is sent.
    native: list[Json] = []
    origin: str = ""
    # A digest of what came before the history, which signed reasoning is bound to.
    prefix: str = ""


class ToolResult(msgspec.Struct, tag="result", omit_defaults=True):
    """What the model is told about one call. The text is never empty."""

    id: str
    text: str
    outcome: str = "OK"
    images: list[Image] = []
    # The runtime's id for the call, if it got that far.
    call_id: str = ""
    shortened: bool = False
    # All of a shortened text that the runtime has no record of.
    whole: str = ""

    @property
    def failed(self) -> bool:
        return self.outcome != "OK"


class Results(msgspec.Struct):
    """A result for every call of the reply before it, in the order of the calls."""

    results: list[ToolResult]


Message = UserMessage | Reply | Results


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def well_formed(value: T) -> T:
    """Joins surrogate pairs that a stream split, and replaces lone ones, which UTF-8 can't hold."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(units.decode("utf-16", "replace"))
    return value


def failure(call: ToolCall, outcome: str, message: str) -> ToolResult:
    return ToolResult(call.id, to_json({"error": outcome, "message": message}), outcome)
