"""A conversation as one model is sent it. Each message is encoded once, however long the run."""

import hashlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from toolcell_orchestrator.images import ImageId, without_images
from toolcell_orchestrator.messages import Json, Message, Reply, Results, ToolSpec, UserMessage
from toolcell_orchestrator.repair import portable_id
from toolcell_orchestrator.wires.base import Wire

# On the low side for prose and about right for JSON. The provider's counts correct it every turn.
BYTES_PER_TOKEN = 3
_IMAGE_TOKENS = 1600
_FRAME_TOKENS = 8


def text_tokens(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN + _FRAME_TOKENS


def message_tokens(message: Message) -> int:
    match message:
        case UserMessage():
            return text_tokens(message.text)
        case Reply():
            calls = sum(text_tokens(call.name + call.arguments) for call in message.calls)
            # The count includes reasoning, which goes back too.
            return max(text_tokens(message.text) + calls, message.usage.output_tokens)
        case Results():
            return sum(text_tokens(r.text) + _IMAGE_TOKENS * len(r.images) for r in message.results)


class Transcript:
    """Append-only, as signatures and prompt caches require. Any other change makes a new one."""

    def __init__(
        self,
        wire: Wire,
        instructions: str,
        tools: Sequence[ToolSpec],
        *,
        segment: int = 0,
        images: bool = True,
        withheld: frozenset[ImageId] = frozenset(),
    ) -> None:
        self._wire, self._images, self._withheld = wire, images, withheld
        self.instructions, self.tools = instructions, tools
        self.origin = wire.settings.model + ("+react" if wire.settings.react else "")
        preamble = msgspec.json.encode(
            [self.origin, instructions, tools, segment, images, *sorted(withheld)]
        )
        self.prefix = hashlib.sha256(preamble).hexdigest()[:16]
        self._head = wire.head(instructions, tools)
        self._items: list[msgspec.Raw] = []
        self._foreign = False
        self.messages: list[Message] = []
        self.has_images = False
        self.preamble_tokens = len(preamble) // BYTES_PER_TOKEN
        self.tokens = self._estimate = self.preamble_tokens

    def catch_up(self, messages: Sequence[Message]) -> None:
        for message in messages[len(self.messages) :]:
            self._items += (msgspec.Raw(msgspec.json.encode(i)) for i in self._encode(message))
            self.messages.append(message)
            self.tokens += (tokens := message_tokens(message))
            self._estimate += tokens
            if isinstance(message, Reply) and message.prefix == self.prefix:
                counted = message.usage.total_tokens
                # Some servers count nothing, or only what they had not cached or cut off.
                self.tokens = counted if counted >= self._estimate // 3 else self.tokens

    def _encode(self, message: Message) -> list[Json]:
        match message:
            case UserMessage():
                return self._wire.user(message.text)
            case Reply():
                self._foreign = message.origin != self.origin
                if self._foreign:
                    calls = [replace(call, id=portable_id(call.id)) for call in message.calls]
                    message = replace(message, calls=calls, native=[])
                return self._wire.reply(message, same_prefix=message.prefix == self.prefix)
            case Results(results):
                results = [without_images(result, self._withheld) for result in results]
                if self._foreign:
                    results = [replace(result, id=portable_id(result.id)) for result in results]
                if not self._images:
                    results = [replace(result, images=[]) for result in results]
                self.has_images |= any(result.images for result in results)
                return self._wire.results(results)

    def request(self, tool_choice: str = "auto") -> bytes:
        settings = self._wire.settings
        request = self._wire.request(self._head, self._items, tool_choice if self.tools else "auto")
        request |= {"model": settings.model_name, "stream": settings.stream, **settings.options}
        return msgspec.json.encode(request)
