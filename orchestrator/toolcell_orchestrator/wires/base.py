"""What every wire API's adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Raw

from toolcell import Dialect
from toolcell_orchestrator.messages import Json, Reply, ToolResult, ToolSpec, to_json
from toolcell_orchestrator.settings import ModelSettings

TOOL_CHOICES = ("auto", "required", "none")


@dataclass(frozen=True)
class Listener:
    """Hears a reply as it arrives."""

    text: Callable[[str], None] = lambda text: None
    tool_named: Callable[[str], None] = lambda name: None


class Assembler(ABC):
    """Builds from a stream's events the body that an unstreamed request would have returned.

    The SDKs' own stream helpers merge parallel calls and hide cut-off arguments.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def _say(self, text: object) -> None:
        if text and isinstance(text, str):
            self._listener.text(text)

    def _name(self, tool: object) -> None:
        if isinstance(tool, str):
            self._listener.tool_named(tool)

    @abstractmethod
    def feed(self, event: Json) -> None: ...

    @abstractmethod
    def body(self) -> Json | None:
        """The whole reply, or None if the stream has not said that it is over."""


class Wire(ABC):
    path: str
    dialect: Dialect

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings

    @abstractmethod
    def head(self, instructions: str, tools: Sequence[ToolSpec]) -> Json:
        """The part of a request that is the same from turn to turn."""

    @abstractmethod
    def request(self, head: Json, items: list[Raw], tool_choice: str) -> Json:
        """A whole request. The choice is one of TOOL_CHOICES or a tool's name."""

    def user(self, text: str) -> list[Json]:
        return [{"role": "user", "content": text}]

    @abstractmethod
    def reply(self, reply: Reply, *, same_prefix: bool) -> list[Json]:
        """A past reply: its native items if it has any, but with the calls as in `reply.calls`."""

    @abstractmethod
    def results(self, results: Sequence[ToolResult]) -> list[Json]: ...

    @abstractmethod
    def assembler(self, listener: Listener) -> Assembler: ...

    @abstractmethod
    def parse(self, body: Json) -> Reply: ...

    def stop_at(self, text: str) -> Json:
        """The request fields that end a reply at this text, if the API has any."""
        return {}


def arguments_text(arguments: object) -> str:
    """Some servers send an object where the API has JSON text."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else to_json(arguments)


def count(usage: Json | None, *path: str) -> int:
    """A token count that a server may leave out or make null."""
    for key in path[:-1]:
        usage = (usage or {}).get(key)
    return int((usage or {}).get(path[-1]) or 0)
