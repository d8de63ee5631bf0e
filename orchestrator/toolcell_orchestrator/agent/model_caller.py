"""Gets the model's next reply, and recovers from the errors that can be recovered from."""

import asyncio
from collections.abc import Callable, Iterator

from toolcell.backoff import backoff_seconds
from toolcell_orchestrator.context.compaction import compact
from toolcell_orchestrator.context.conversation import Conversation
from toolcell_orchestrator.core.errors import ErrorKind, ModelError
from toolcell_orchestrator.core.events import Compacted, Event, Retrying, TextDelta
from toolcell_orchestrator.core.messages import (
    Finish,
    ImageId,
    Json,
    Reply,
    Usage,
    UserMessage,
    fix_surrogates,
)
from toolcell_orchestrator.core.settings import AgentSettings
from toolcell_orchestrator.models.adapters.base import StreamObserver
from toolcell_orchestrator.models.model import Model
from toolcell_orchestrator.models.refused_images import images_to_withhold
from toolcell_orchestrator.models.transcript import MIN_WINDOW_TOKENS, Transcript, message_tokens
from toolcell_orchestrator.tools.executor import ToolExecutor

_MAX_RETRY_AFTER_SECONDS = 120
_MAX_OVERFLOWS = 3
# Most rate limits are counted by the minute.
_RATE_LIMIT_SECONDS = 60


class ModelCaller:
    """Calls the model for one run.

    It summarises a history that is too long, retries transient errors, withholds images that the
    provider refuses, and switches to the fallback model when retries run out.
    """

    def __init__(
        self,
        settings: AgentSettings,
        models: list[Model],
        conversation: Conversation,
        tools: ToolExecutor,
        emit: Callable[[Event], None],
        spend: Callable[[Usage], None],
    ) -> None:
        self._settings, self._conversation, self._tools = settings, conversation, tools
        self._emit, self._spend = emit, spend
        # Once a run has fallen back it stays there, and does not wait out the outage every turn.
        self.model, *self._fallbacks = models
        self._first_model = self.model
        self._observer = StreamObserver(self._emit_text, tools.warm)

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
                if (overflow or self._needs_compaction(transcript)) and await self._compact():
                    transcript, overflow = await self._transcript(withheld), None
                if overflow:
                    break
                reply = await self._complete_with_retries(transcript, tool_choice, self._observer)
            except ModelError as error:
                if error.kind is ErrorKind.MALFORMED_CALL:
                    return Reply(text=str(error), finish=Finish.MALFORMED)
                overflow = None
                if transcript.has_images and error.is_about_images:
                    fewer_images = fewer_images or images_to_withhold(transcript.messages, withheld)
                    withheld = next(fewer_images)
                elif error.kind is ErrorKind.CONTEXT and overflows < _MAX_OVERFLOWS:
                    # The window is smaller than configured, or the text denser than estimated.
                    overflow, overflows = error, overflows + 1
                    smaller = min(self.window, transcript.tokens) * 3 // 4
                    self._conversation.windows[settings.model] = max(MIN_WINDOW_TOKENS, smaller)
                    continue
                elif error.kind is ErrorKind.TRANSIENT and self._fallbacks:
                    self.model = self._fallbacks.pop(0)
                    withheld, fewer_images = frozenset(), None
                else:
                    error.args = (f"{settings.model}: {error}",)
                    raise
                self._emit(Retrying(self._settings.name, self.model.settings.model, str(error), 0))
            else:
                self._conversation.withheld_images[settings.model] = withheld
                if reply.text and (settings.react or not settings.stream):
                    self._emit_text(reply.text)
                return reply
        # Nothing was old enough to summarise, so the same request would fail the same way.
        raise overflow

    def _emit_text(self, text: str) -> None:
        self._emit(TextDelta(self._settings.name, fix_surrogates(text)))

    def _max_input_tokens(self) -> int:
        """The most tokens that a request may hold and still leave space for the reply."""
        reserved = max(self.model.settings.max_output_tokens or 0, self.window // 4)
        return self.window - min(reserved, self.window // 2)

    def _needs_compaction(self, transcript: Transcript) -> bool:
        """False if tools and instructions fill most of the request, as a summary would not help."""
        room = self._max_input_tokens()
        return transcript.tokens > max(room, transcript.preamble_tokens + room // 5)

    async def _transcript(self, withheld: frozenset[ImageId]) -> Transcript:
        model, conversation = self.model, self._conversation
        tools = await self._tools.offered(model.adapter.dialect, model.settings.strict)
        images = model.settings.images and not model.settings.react
        options: Json = {"segment": conversation.segment, "images": images, "withheld": withheld}
        first = self._first_model
        if (
            model.settings.model == first.settings.model
            and model.transport.url != first.transport.url
        ):
            # One server's signed reasoning, ids and extra fields are not valid at another.
            options["server"] = model.transport.url.netloc.decode()
        instructions = self._settings.instructions
        key = (model, instructions, tools, options)
        if conversation.transcript is None or key != conversation.transcript_key:
            conversation.transcript = Transcript(model.adapter, instructions, tools, **options)
            conversation.transcript_key = key
        conversation.transcript.update(conversation.messages)
        return conversation.transcript

    async def _compact(self) -> bool:
        summary = await compact(self._conversation, self._max_input_tokens(), self._summarise)
        if summary is not None:
            self._emit(Compacted(self._settings.name, summary))
        return summary is not None

    async def _summarise(self, instructions: str, text: str) -> str:
        transcript = Transcript(self.model.adapter, instructions, ())
        transcript.update([UserMessage(text)])
        reply = await self._complete_with_retries(transcript, "auto", StreamObserver())
        return "" if reply.finish is Finish.REFUSED else reply.text

    async def _complete_with_retries(
        self, transcript: Transcript, tool_choice: str, observer: StreamObserver
    ) -> Reply:
        settings = self.model.settings
        schedule = _RetrySchedule(settings.retries, has_fallback=bool(self._fallbacks))
        while True:
            try:
                reply = await self.model.complete(transcript, tool_choice, observer)
            except ModelError as error:
                # llama.cpp refuses images with a 500.
                refused = transcript.has_images and error.is_about_images
                if refused or (delay := schedule.next_delay(error)) is None:
                    raise
                self._emit(Retrying(self._settings.name, settings.model, str(error), delay))
                await asyncio.sleep(delay)
            else:
                self._spend(_usage(transcript, reply))
                return reply


class _RetrySchedule:
    """Decides whether to send one request again, and after how long."""

    def __init__(self, retries: int, *, has_fallback: bool) -> None:
        self._retries = retries
        self._waits_out_rate_limits = retries > 0 and not has_fallback
        self._failures = self._rate_limits = 0
        self._waited = 0.0

    def next_delay(self, error: ModelError) -> float | None:
        """The seconds to wait after this error, or None to give up."""
        asked = max(error.retry_after or 0, 0)
        if error.kind is not ErrorKind.TRANSIENT or asked > _MAX_RETRY_AFTER_SECONDS:
            return None
        if error.rate_limited and self._waits_out_rate_limits:
            return self._after_rate_limit(asked)
        if self._failures == self._retries:
            return None
        self._failures += 1
        return asked or backoff_seconds(self._failures - 1, first=0.5, longest=8, jitter=0.25)

    def _after_rate_limit(self, asked: float) -> float | None:
        used_up = self._rate_limits >= self._retries
        if used_up and self._waited >= _RATE_LIMIT_SECONDS:
            return None
        backoff = backoff_seconds(self._rate_limits, first=1, longest=30, jitter=0.25)
        # A server that keeps asking for very short waits is not sent a minute of rapid requests.
        delay = max(asked, backoff) if used_up else asked or backoff
        self._rate_limits += 1
        self._waited += delay
        return delay


def _usage(transcript: Transcript, reply: Reply) -> Usage:
    """Estimated if the server reports none, so that the token budget still applies."""
    reported = reply.usage
    return reported if reported.total_tokens else Usage(transcript.tokens, message_tokens(reply))
