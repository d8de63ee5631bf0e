"""Describes a model request on its `chat` span, the only span that has token counts."""

from collections.abc import Iterable

from opentelemetry.trace import Span

from toolcell.telemetry import capture_content
from toolcell_orchestrator.core.messages import Json, Message, Reply, Results, UserMessage, to_json
from toolcell_orchestrator.models.transcript import Transcript


def describe_chat(span: Span, transcript: Transcript, reply: Reply) -> None:
    usage = reply.usage
    attributes: Json = {
        "gen_ai.response.id": reply.response_id,
        "gen_ai.response.model": reply.response_model,
        "gen_ai.response.finish_reasons": [reply.finish_reason or reply.finish.value],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
    if span.is_recording() and capture_content():
        tools = [
            {"type": "function", "name": t.name, "description": t.description}
            for t in transcript.tools
        ]
        output = {**_message(reply), "finish_reason": reply.finish_reason}
        attributes |= {
            "gen_ai.system_instructions": to_json(_text(transcript.instructions)),
            "gen_ai.tool.definitions": to_json(tools),
            "gen_ai.input.messages": to_json([_message(m) for m in transcript.messages]),
            "gen_ai.output.messages": to_json([output]),
        }
    span.set_attributes({key: value for key, value in attributes.items() if value})


def _text(text: str) -> list[Json]:
    return [{"type": "text", "content": text}] if text else []


def _message(message: Message) -> Json:
    """Arguments and results are left to the runtime's span: only it knows which are sensitive."""
    parts: Iterable[Json]
    match message:
        case UserMessage():
            return {"role": "user", "parts": _text(message.text)}
        case Reply():
            parts = ({"type": "tool_call", "id": c.id, "name": c.name} for c in message.calls)
            return {"role": "assistant", "parts": [*_text(message.text), *parts]}
        case Results(results):
            parts = ({"type": "tool_call_response", "id": r.id, "response": None} for r in results)
            return {"role": "tool", "parts": list(parts)}
