"""One request to one model, and its span."""

import httpx2
import msgspec
from opentelemetry.trace import SpanKind

from toolcell_orchestrator import spans
from toolcell_orchestrator.endpoint import Endpoint
from toolcell_orchestrator.errors import ModelError, reported
from toolcell_orchestrator.messages import Finish, Reply, well_formed
from toolcell_orchestrator.settings import ModelSettings
from toolcell_orchestrator.transcript import Transcript
from toolcell_orchestrator.wires import wire_for
from toolcell_orchestrator.wires.base import Listener

# What reading JSON of the wrong shape raises.
_MISSHAPEN = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Model:
    def __init__(
        self, settings: ModelSettings, http_client: httpx2.AsyncClient | None = None
    ) -> None:
        self.settings = settings
        self.wire = wire_for(settings)
        self.endpoint = Endpoint(settings, http_client)
        self._attributes = {
            "gen_ai.provider.name": self.endpoint.provider,
            "gen_ai.request.model": settings.model_name,
            "gen_ai.request.max_tokens": settings.max_output_tokens,
            "gen_ai.request.stream": settings.stream,
            "server.address": self.endpoint.url.host,
            "server.port": self.endpoint.url.port,
        }

    async def complete(self, transcript: Transcript, tool_choice: str, listener: Listener) -> Reply:
        request = transcript.request(tool_choice)
        name = self.settings.model_name
        with spans.operation("chat", name, self._attributes, SpanKind.CLIENT) as span:
            try:
                reply = await self._exchange(request, listener)
            except _MISSHAPEN as error:
                raise ModelError(
                    f"the reply is not in this API's format ({error!r:.200}); check the base URL"
                ) from error
            reply.origin, reply.prefix = transcript.origin, transcript.prefix
            spans.describe_chat(span, transcript, reply)
            return reply

    async def _exchange(self, request: bytes, listener: Listener) -> Reply:
        wire, cap = self.wire, self.settings.max_output_tokens
        if self.settings.stream:
            assembler = wire.assembler(listener)
            await self.endpoint.send(wire.path, request, assembler.feed)
            if (body := assembler.body()) is None:
                raise ModelError("the stream ended before the reply did")
        else:
            body = await self.endpoint.send(wire.path, request, None)
        if body.get("error"):
            raise reported(body)
        reply = wire.parse(body := well_formed(body))
        reply.response_id, reply.response_model = body.get("id") or "", body.get("model") or ""
        # vLLM and llama.cpp label a reply that ran into the limit as finished.
        if reply.finish is Finish.DONE and cap and reply.usage.output_tokens == cap:
            reply.finish = Finish.LENGTH
        # A reply that could not be loaded or sent back must fail now, not spoil the conversation.
        wire.reply(reply, same_prefix=True)
        return msgspec.convert(msgspec.to_builtins(reply), Reply)
