"""The interface that each model API's adapter implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Raw

from toolcell import Dialect
from toolcell_orchestrator.core.messages import Json, Reply, ToolCall, ToolResult, ToolSpec, to_json
from toolcell_orchestrator.core.settings import ModelSettings

TOOL_CHOICES = ("auto", "required", "none")


@dataclass(frozen=True)
class StreamObserver:
    """Callbacks for a reply's text, and for each tool's name, as they are streamed."""

    on_text: Callable[[str], None] = lambda text: None
    on_tool_name: Callable[[str], None] = lambda name: None


class StreamAssembler(ABC):
    """Collects a stream's events into the body that an unstreamed request would have returned.

    The SDKs' stream helpers are not used: they merge parallel calls and hide cut-off arguments.
    """

    def __init__(self, observer: StreamObserver) -> None:
        self._observer = observer

    def _emit_text(self, text: object) -> None:
        if text and isinstance(text, str):
            self._observer.on_text(text)

    def _emit_tool_name(self, tool: object) -> None:
        if isinstance(tool, str):
            self._observer.on_tool_name(tool)

    @abstractmethod
    def feed(self, event: Json) -> None: ...

    @abstractmethod
    def body(self) -> Json | None:
        """The whole reply, or None if the stream has not said that it is over."""


class ApiAdapter(ABC):
    """Translates between Toolcell's messages and one API's JSON. It keeps no state."""

    path: str
    dialects = (Dialect.OPENAI, Dialect.OPENAI_STRICT)
    """The API's schema dialect, without and with strict mode."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.dialect = self.dialects[settings.strict]

    @abstractmethod
    def base_request(self, instructions: str, tools: Sequence[ToolSpec]) -> Json:
        """The part of a request that is the same from turn to turn."""

    @abstractmethod
    def request(self, base: Json, items: list[Raw], tool_choice: str) -> Json:
        """A whole request. The choice is one of TOOL_CHOICES or a tool's name."""

    def encode_user(self, text: str) -> list[Json]:
        return [{"role": "user", "content": text}]

    @abstractmethod
    def encode_reply(self, reply: Reply, *, same_prefix: bool) -> list[Json]:
        """An earlier reply, in the provider's own items if it has them, with its repaired calls."""

    @abstractmethod
    def encode_results(self, results: Sequence[ToolResult]) -> list[Json]: ...

    @abstractmethod
    def stream_assembler(self, observer: StreamObserver) -> StreamAssembler: ...

    @abstractmethod
    def parse(self, body: Json) -> Reply: ...

    def stop_at(self, text: str) -> Json:
        """The request fields that end a reply at this text, if the API has any."""
        return {}


def arguments_text(arguments: object) -> str:
    """A call's arguments as JSON text. Some servers send an object instead."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else to_json(arguments)


def parse_call(call_id: str | None, fields: Json, arguments_key: str = "arguments") -> ToolCall:
    """A provider's tool call. Whatever it lacks is left empty, for `repair` to deal with."""
    arguments = arguments_text(fields.get(arguments_key))
    return ToolCall(call_id or "", fields.get("name") or "", arguments)


def token_count(usage: Json | None, *path: str) -> int:
    """A token count that a server may leave out or make null."""
    for key in path[:-1]:
        usage = (usage or {}).get(key)
    return int((usage or {}).get(path[-1]) or 0)
