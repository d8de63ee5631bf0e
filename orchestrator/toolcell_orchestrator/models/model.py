"""Sends one request to one model, and returns its parsed reply."""

import logging

import httpx2
import msgspec
from opentelemetry.trace import SpanKind

from toolcell_orchestrator.core import spans
from toolcell_orchestrator.core.errors import ErrorKind, ModelError, classify_error
from toolcell_orchestrator.core.messages import Finish, Reply, fix_surrogates
from toolcell_orchestrator.core.settings import ModelSettings
from toolcell_orchestrator.models.adapters import adapter_for
from toolcell_orchestrator.models.adapters.base import StreamObserver
from toolcell_orchestrator.models.chat_span import describe_chat
from toolcell_orchestrator.models.quirks import Quirk, expected_quirks, quirks_named_by
from toolcell_orchestrator.models.transcript import Transcript
from toolcell_orchestrator.models.transport import ModelTransport

log = logging.getLogger(__name__)

# The exceptions that an adapter raises when a reply's JSON has an unexpected shape.
_BAD_SHAPE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Model:
    """A configured model: its API adapter and its transport. Runs share it.

    It sends a request again only in another form, when the server's refusal names a known quirk.
    """

    def __init__(
        self, settings: ModelSettings, http_client: httpx2.AsyncClient | None = None
    ) -> None:
        self.settings = settings
        self.adapter = adapter_for(settings)
        self.transport = ModelTransport(settings, http_client)
        self._quirks = expected_quirks(settings)
        self._warned_of_truncation = False
        self._attributes = {
            "gen_ai.provider.name": self.transport.provider,
            "gen_ai.request.model": settings.model_name,
            "gen_ai.request.max_tokens": settings.max_output_tokens,
            "gen_ai.request.stream": settings.stream,
            "server.address": self.transport.url.host,
            "server.port": self.transport.url.port,
        }

    async def complete(
        self, transcript: Transcript, tool_choice: str, observer: StreamObserver
    ) -> Reply:
        name = self.settings.model_name
        with spans.operation("chat", name, self._attributes, SpanKind.CLIENT) as span:
            try:
                reply = await self._send_with_workarounds(transcript, tool_choice, observer)
            except _BAD_SHAPE as error:
                raise ModelError(
                    f"the reply is not in this API's format ({error!r:.200}); check the base URL"
                ) from error
            reply.origin, reply.prefix = transcript.origin, transcript.prefix
            describe_chat(span, transcript, reply)
            self._check_for_truncation(transcript, reply)
            return reply

    async def _send_with_workarounds(
        self, transcript: Transcript, tool_choice: str, observer: StreamObserver
    ) -> Reply:
        quirks = known = (*self._quirks, *transcript.quirks)
        while True:
            request = transcript.request(tool_choice, quirks)
            try:
                reply = await self._send(request, observer)
            except ModelError as error:
                if error.kind is not ErrorKind.PERMANENT or error.status not in (400, 422):
                    raise
                for quirk in quirks_named_by(str(error), self.settings.api):
                    more = (*quirks, quirk)
                    if quirk not in quirks and transcript.request(tool_choice, more) != request:
                        break
                else:
                    raise
                quirks = more
                if quirk.changes_tools and self.settings.strict:
                    log.warning(
                        "%s refused strict tools, so they are sent without strict mode. The "
                        "runtime still validates their arguments. The refusal: %r",
                        self.settings.model,
                        str(error),
                    )
            else:
                if quirks != known:
                    self._remember(quirks, transcript)
                return reply

    def _remember(self, quirks: tuple[Quirk, ...], transcript: Transcript) -> None:
        """Keeps workarounds that the server accepted, so that later requests start with them."""
        self._quirks = tuple(quirk for quirk in quirks if not quirk.changes_tools)
        transcript.quirks = tuple(quirk for quirk in quirks if quirk.changes_tools)

    def _check_for_truncation(self, transcript: Transcript, reply: Reply) -> None:
        counted = reply.usage.input_tokens
        if not self._warned_of_truncation and transcript.seems_truncated(counted):
            self._warned_of_truncation = True
            log.warning(
                "%s counted only %d tokens in a request of about %d, so its server may have cut "
                "off the rest. Enlarge the server's context window (for Ollama, set "
                "OLLAMA_CONTEXT_LENGTH), and give its size with --context-tokens or "
                "context_tokens.",
                self.settings.model,
                counted,
                transcript.tokens,
            )

    async def _send(self, request: bytes, observer: StreamObserver) -> Reply:
        adapter, cap = self.adapter, self.settings.max_output_tokens
        if self.settings.stream:
            assembler = adapter.stream_assembler(observer)
            await self.transport.send(adapter.path, request, assembler.feed)
            if (body := assembler.body()) is None:
                raise ModelError("the stream ended before the reply did")
        else:
            body = await self.transport.send(adapter.path, request, None)
        if body.get("error"):
            raise classify_error(body)
        reply = adapter.parse(body := fix_surrogates(body))
        reply.response_id, reply.response_model = body.get("id") or "", body.get("model") or ""
        # vLLM and llama.cpp label a reply that ran into the limit as finished.
        if reply.finish is Finish.DONE and cap and reply.usage.output_tokens == cap:
            reply.finish = Finish.LENGTH
        # Checks now that the reply can be sent back and loaded, before it enters the history.
        adapter.encode_reply(reply, same_prefix=True)
        return msgspec.convert(msgspec.to_builtins(reply), Reply)
