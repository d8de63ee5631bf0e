"""Sends one request to one model, and returns its parsed reply."""

import httpx2
import msgspec
from opentelemetry.trace import SpanKind

from toolcell_orchestrator.core import spans
from toolcell_orchestrator.core.errors import ModelError, classify_error
from toolcell_orchestrator.core.messages import Finish, Reply, fix_surrogates
from toolcell_orchestrator.core.settings import ModelSettings
from toolcell_orchestrator.models.adapters import adapter_for
from toolcell_orchestrator.models.adapters.base import StreamObserver
from toolcell_orchestrator.models.chat_span import describe_chat
from toolcell_orchestrator.models.transcript import Transcript
from toolcell_orchestrator.models.transport import ModelTransport

# The exceptions that an adapter raises when a reply's JSON has an unexpected shape.
_BAD_SHAPE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Model:
    """A configured model: its API adapter and its transport. Runs share it. It never retries."""

    def __init__(
        self, settings: ModelSettings, http_client: httpx2.AsyncClient | None = None
    ) -> None:
        self.settings = settings
        self.adapter = adapter_for(settings)
        self.transport = ModelTransport(settings, http_client)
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
        request = transcript.request(tool_choice)
        name = self.settings.model_name
        with spans.operation("chat", name, self._attributes, SpanKind.CLIENT) as span:
            try:
                reply = await self._send(request, observer)
            except _BAD_SHAPE as error:
                raise ModelError(
                    f"the reply is not in this API's format ({error!r:.200}); check the base URL"
                ) from error
            reply.origin, reply.prefix = transcript.origin, transcript.prefix
            describe_chat(span, transcript, reply)
            return reply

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
