"""Encodes a conversation for one model's API, and estimates its size in tokens."""

import hashlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from toolcell_orchestrator.core.messages import (
    ImageId,
    Json,
    Message,
    Reply,
    Results,
    ToolSpec,
    UserMessage,
)
from toolcell_orchestrator.models.adapters.base import ApiAdapter
from toolcell_orchestrator.models.refused_images import without_images
from toolcell_orchestrator.models.repair import portable_id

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
    """A history as one model is sent it. Each message is encoded once, however long the run.

    It only grows, as prompt caches and signed reasoning require. Any other change needs a new one.
    """

    def __init__(
        self,
        adapter: ApiAdapter,
        instructions: str,
        tools: Sequence[ToolSpec],
        *,
        segment: int = 0,
        images: bool = True,
        withheld: frozenset[ImageId] = frozenset(),
    ) -> None:
        self._adapter, self._images, self._withheld = adapter, images, withheld
        self.instructions, self.tools = instructions, tools
        self.origin = adapter.settings.model + ("+react" if adapter.settings.react else "")
        preamble = msgspec.json.encode(
            [self.origin, instructions, tools, segment, images, *sorted(withheld)]
        )
        self.prefix = hashlib.sha256(preamble).hexdigest()[:16]
        self._base_request = adapter.base_request(instructions, tools)
        self._items: list[msgspec.Raw] = []
        self._from_other_model = False
        self.messages: list[Message] = []
        self.has_images = False
        self.preamble_tokens = len(preamble) // BYTES_PER_TOKEN
        self.tokens = self._estimate = self.preamble_tokens

    def update(self, messages: Sequence[Message]) -> None:
        """Encodes the messages that were added since the last update."""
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
                return self._adapter.encode_user(message.text)
            case Reply():
                self._from_other_model = message.origin != self.origin
                if self._from_other_model:
                    calls = [replace(call, id=portable_id(call.id)) for call in message.calls]
                    message = replace(message, calls=calls, native=[])
                same_prefix = message.prefix == self.prefix
                return self._adapter.encode_reply(message, same_prefix=same_prefix)
            case Results(results):
                results = [without_images(result, self._withheld) for result in results]
                if self._from_other_model:
                    results = [replace(result, id=portable_id(result.id)) for result in results]
                if not self._images:
                    results = [replace(result, images=[]) for result in results]
                self.has_images |= any(result.images for result in results)
                return self._adapter.encode_results(results)

    def request(self, tool_choice: str = "auto") -> bytes:
        settings = self._adapter.settings
        choice = tool_choice if self.tools else "auto"
        request = self._adapter.request(self._base_request, self._items, choice)
        request |= {"model": settings.model_name, "stream": settings.stream, **settings.options}
        return msgspec.json.encode(request)
