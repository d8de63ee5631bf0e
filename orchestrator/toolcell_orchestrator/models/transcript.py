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
from toolcell_orchestrator.models.quirks import Quirk, fixed_messages, fixed_request
from toolcell_orchestrator.models.refused_images import without_images
from toolcell_orchestrator.models.repair import portable_id

# On the low side for prose and about right for JSON. The provider's counts correct it every turn.
BYTES_PER_TOKEN = 3
_IMAGE_TOKENS = 1600
_FRAME_TOKENS = 8
MIN_WINDOW_TOKENS = 1000


def text_tokens(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN + _FRAME_TOKENS


def _written_tokens(message: Message) -> int:
    """An estimate for a message's text and calls, without images or reasoning."""
    match message:
        case UserMessage():
            return text_tokens(message.text)
        case Reply():
            calls = sum(text_tokens(call.name + call.arguments) for call in message.calls)
            return text_tokens(message.text) + calls
        case Results():
            return sum(text_tokens(result.text) for result in message.results)


def message_tokens(message: Message) -> int:
    tokens = _written_tokens(message)
    if isinstance(message, Results):
        return tokens + _IMAGE_TOKENS * sum(len(result.images) for result in message.results)
    # A reply's count includes reasoning, which goes back too.
    return max(tokens, message.usage.output_tokens) if isinstance(message, Reply) else tokens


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
        server: str = "",
    ) -> None:
        """`server` tells a model apart from another of the same name at another address."""
        self._adapter, self._images, self._withheld = adapter, images, withheld
        self.instructions, self.tools = instructions, tools
        self.origin = adapter.settings.model + ("+react" if adapter.settings.react else "")
        self.origin += f"@{server}" if server else ""
        preamble = msgspec.json.encode(
            [self.origin, instructions, tools, segment, images, *sorted(withheld)]
        )
        self.prefix = hashlib.sha256(preamble).hexdigest()[:16]
        self._base_request = adapter.base_request(instructions, tools)
        self._items: list[Json] = []
        # The first `_encoded_count` items as they are sent, with `_encoded_quirks` applied.
        self._encoded: list[msgspec.Raw] = []
        self._encoded_count = 0
        self._encoded_quirks: Sequence[Quirk] = ()
        # The workarounds that this transcript's tools need.
        self.quirks: tuple[Quirk, ...] = ()
        self._from_other_model = False
        self.messages: list[Message] = []
        self.has_images = False
        self.preamble_tokens = len(preamble) // BYTES_PER_TOKEN
        self.tokens = self._estimate = self._written = self.preamble_tokens

    def update(self, messages: Sequence[Message]) -> None:
        """Encodes the messages that were added since the last update."""
        for message in messages[len(self.messages) :]:
            self._items += self._encode(message)
            self.messages.append(message)
            self.tokens += (tokens := message_tokens(message))
            self._estimate += tokens
            self._written += _written_tokens(message)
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

    def seems_truncated(self, counted: int) -> bool:
        """Whether a server that counted so many input tokens has read only part of the text."""
        if counted < MIN_WINDOW_TOKENS:
            return False
        # A count that is a usual size for a window needs less of a shortfall to be suspect.
        fills_a_window = -counted % 2048 <= 1
        return counted < self._written * (0.6 if fills_a_window else 0.33)

    def request(self, tool_choice: str = "auto", quirks: Sequence[Quirk] = ()) -> bytes:
        settings = self._adapter.settings
        choice = tool_choice if self.tools else "auto"
        request = self._adapter.request(self._base_request, self._encoded_items(quirks), choice)
        request |= {"model": settings.model_name, "stream": settings.stream, **settings.options}
        return msgspec.json.encode(fixed_request(request, quirks))

    def _encoded_items(self, quirks: Sequence[Quirk]) -> list[msgspec.Raw]:
        if quirks != self._encoded_quirks:
            self._encoded, self._encoded_count, self._encoded_quirks = [], 0, quirks
        for at in range(self._encoded_count, len(self._items)):
            fixed = fixed_messages(self._items[at], self._items[at - 1] if at else {}, quirks)
            self._encoded += (msgspec.Raw(msgspec.json.encode(item)) for item in fixed)
        self._encoded_count = len(self._items)
        return self._encoded
