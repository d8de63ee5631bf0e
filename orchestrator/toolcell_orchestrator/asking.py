"""Gets the next reply out of a model: within its window, through failures, else from a fallback."""

import asyncio
import random
from collections.abc import Callable, Iterator

from toolcell_orchestrator.compaction import compact
from toolcell_orchestrator.conversation import Conversation
from toolcell_orchestrator.errors import Fault, ModelError
from toolcell_orchestrator.events import Compacted, Event, Retrying, TextDelta
from toolcell_orchestrator.images import ImageId, images_to_withhold
from toolcell_orchestrator.messages import Finish, Reply, Usage, UserMessage, well_formed
from toolcell_orchestrator.model import Model
from toolcell_orchestrator.settings import AgentSettings
from toolcell_orchestrator.toolbox import Toolbox
from toolcell_orchestrator.transcript import Transcript, message_tokens
from toolcell_orchestrator.wires.base import Listener

_FIRST_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 8
_MAX_RETRY_AFTER_SECONDS = 120
_MAX_OVERFLOWS = 3
_MIN_WINDOW_TOKENS = 1000


class Asker:
    def __init__(
        self,
        settings: AgentSettings,
        models: list[Model],
        conversation: Conversation,
        toolbox: Toolbox,
        emit: Callable[[Event], None],
        spend: Callable[[Usage], None],
    ) -> None:
        self._settings, self._conversation, self._toolbox = settings, conversation, toolbox
        self._emit, self._spend = emit, spend
        # Once a run has fallen back it stays there, and does not wait out the outage every turn.
        self.model, *self._fallbacks = models
        self._listener = Listener(self._say, toolbox.warm)

    @property
    def window(self) -> int:
        settings = self.model.settings
        return self._conversation.windows.get(settings.model, settings.context_tokens)

    async def next_reply(self, tool_choice: str) -> Reply:
        overflow: ModelError | None = None
        overflows = 0
        withheld = self._conversation.withheld_images.get(self.model.settings.model, frozenset())
        fewer_images: Iterator[frozenset[ImageId]] | None = None
        while True:
            settings = self.model.settings
            transcript = await self._transcript(withheld)
            try:
                if (overflow or self._crowded(transcript)) and await self._compact():
                    transcript, overflow = await self._transcript(withheld), None
                if overflow:
                    break
                reply = await self._persist(transcript, tool_choice, self._listener)
            except ModelError as error:
                if error.fault is Fault.MALFORMED_CALL:
                    return Reply(text=str(error), finish=Finish.MALFORMED)
                overflow = None
                if transcript.has_images and error.blames_images:
                    fewer_images = fewer_images or images_to_withhold(transcript.messages, withheld)
                    withheld = next(fewer_images)
                elif error.fault is Fault.CONTEXT and overflows < _MAX_OVERFLOWS:
                    # The window is smaller than configured, or the text denser than estimated.
                    overflow, overflows = error, overflows + 1
                    smaller = min(self.window, transcript.tokens) * 3 // 4
                    self._conversation.windows[settings.model] = max(_MIN_WINDOW_TOKENS, smaller)
                    continue
                elif error.fault is Fault.TRANSIENT and self._fallbacks:
                    self.model = self._fallbacks.pop(0)
                    withheld, fewer_images = frozenset(), None
                else:
                    error.args = (f"{settings.model}: {error}",)
                    raise
                self._emit(Retrying(self._settings.name, self.model.settings.model, str(error), 0))
            else:
                self._conversation.withheld_images[settings.model] = withheld
                if reply.text and (settings.react or not settings.stream):
                    self._say(reply.text)
                return reply
        # Nothing was old enough to summarise, so the same request would fail the same way.
        raise overflow

    def _say(self, text: str) -> None:
        self._emit(TextDelta(self._settings.name, well_formed(text)))

    def _room(self) -> int:
        """The most tokens that a request may hold and still leave space for the reply."""
        reserved = max(self.model.settings.max_output_tokens or 0, self.window // 4)
        return self.window - min(reserved, self.window // 2)

    def _crowded(self, transcript: Transcript) -> bool:
        """Where tools and instructions fill the room, a summary every turn would not help."""
        room = self._room()
        return transcript.tokens > max(room, transcript.preamble_tokens + room // 5)

    async def _transcript(self, withheld: frozenset[ImageId]) -> Transcript:
        model, conversation = self.model, self._conversation
        tools = await self._toolbox.offered(model.wire.dialect, model.settings.strict)
        images = model.settings.images and not model.settings.react
        shape = (model, self._settings.instructions, tools, conversation.segment, images, withheld)
        if conversation.transcript is None or shape != conversation.transcript_shape:
            conversation.transcript_shape = shape
            conversation.transcript = Transcript(
                model.wire,
                self._settings.instructions,
                tools,
                segment=conversation.segment,
                images=images,
                withheld=withheld,
            )
        conversation.transcript.catch_up(conversation.messages)
        return conversation.transcript

    async def _compact(self) -> bool:
        summary = await compact(self._conversation, self._room(), self._write)
        if summary is not None:
            self._emit(Compacted(self._settings.name, summary))
        return summary is not None

    async def _write(self, instructions: str, text: str) -> str:
        transcript = Transcript(self.model.wire, instructions, ())
        transcript.catch_up([UserMessage(text)])
        reply = await self._persist(transcript, "auto", Listener())
        return "" if reply.finish is Finish.REFUSED else reply.text

    async def _persist(self, transcript: Transcript, tool_choice: str, listener: Listener) -> Reply:
        settings, failures = self.model.settings, 0
        while True:
            try:
                reply = await self.model.complete(transcript, tool_choice, listener)
            except ModelError as error:
                backoff = min(_FIRST_DELAY_SECONDS * 2**failures, _MAX_DELAY_SECONDS)
                asked = error.retry_after or 0
                delay = asked if asked > 0 else backoff * random.uniform(0.75, 1)
                hopeless = error.fault is not Fault.TRANSIENT or delay > _MAX_RETRY_AFTER_SECONDS
                # llama.cpp refuses images with a 500.
                refused = transcript.has_images and error.blames_images
                if hopeless or refused or failures == settings.retries:
                    raise
                self._emit(Retrying(self._settings.name, settings.model, str(error), delay))
                await asyncio.sleep(delay)
                failures += 1
            else:
                self._spend(reply.usage if reply.usage.total_tokens else _guess(transcript, reply))
                return reply


def _guess(transcript: Transcript, reply: Reply) -> Usage:
    """A server that reports no usage must not switch the token budget off."""
    return Usage(transcript.tokens, message_tokens(reply))
