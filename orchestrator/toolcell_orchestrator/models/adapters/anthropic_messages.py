"""The adapter for Anthropic's Messages API."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Raw

from toolcell import Dialect
from toolcell_orchestrator.core.messages import (
    Finish,
    Json,
    Reply,
    ToolResult,
    ToolSpec,
    Usage,
    fix_surrogates,
)
from toolcell_orchestrator.models.adapters.base import (
    ApiAdapter,
    StreamAssembler,
    StreamObserver,
    parse_call,
    token_count,
)
from toolcell_orchestrator.models.repair import is_object

_FINISHES = {
    "max_tokens": Finish.LENGTH,
    "model_context_window_exceeded": Finish.LENGTH,
    "refusal": Finish.REFUSED,
    "pause_turn": Finish.PAUSED,
    "schema_enforcement_failed": Finish.MALFORMED,
}
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_SIGNED = ("thinking", "redacted_thinking")
_EPHEMERAL = {"type": "ephemeral"}
_DEFAULT_OUTPUT_TOKENS = 16_000
# What one request may hold in strict mode: tools, optional parameters and union-typed parameters.
_STRICT_BUDGET = (20, 24, 16)


class AnthropicMessages(ApiAdapter):
    """Encodes and parses Messages, with prompt caching and signed thinking blocks."""

    path = "/v1/messages"
    dialects = (Dialect.ANTHROPIC, Dialect.ANTHROPIC_STRICT)

    def base_request(self, instructions: str, tools: Sequence[ToolSpec]) -> Json:
        settings = self.settings
        default = min(_DEFAULT_OUTPUT_TOKENS, settings.context_tokens // 4)
        # One cache breakpoint is after the history. Conversations share the one after `system`.
        cached = {"cache_control": _EPHEMERAL} if settings.cache else {}
        base: Json = {"max_tokens": settings.max_output_tokens or default, **cached}
        if instructions.strip():
            base["system"] = [{"type": "text", "text": instructions, **cached}]
        if tools:
            base["tools"] = list(_definitions(tools))
        return base

    def request(self, base: Json, items: list[Raw], tool_choice: str) -> Json:
        request = {**base, "messages": items}
        choice: Json = {"type": _CHOICES.get(tool_choice, "tool")}
        if choice["type"] == "tool":
            choice["name"] = tool_choice
        if not self.settings.parallel_calls and tool_choice != "none":
            choice["disable_parallel_tool_use"] = True
        if "tools" in base and choice != {"type": "auto"}:
            request["tool_choice"] = choice
        return request

    def stop_at(self, text: str) -> Json:
        return {"stop_sequences": [text]}

    def encode_reply(self, reply: Reply, *, same_prefix: bool) -> list[Json]:
        native = reply.native or [
            {"type": "text", "text": reply.text},
            *({"type": "tool_use"} for _ in reply.calls),
        ]
        calls = iter(reply.calls)
        blocks = []
        for block in native:
            if block["type"] == "tool_use":
                call = next(calls)
                block = {**block, "id": call.id, "name": call.name, "input": Raw(call.arguments)}
            blank = block["type"] == "text" and not block["text"].strip()
            # A signature covers the instructions, the tools and every earlier message.
            if not blank and (same_prefix or block["type"] not in _SIGNED):
                blocks.append(block)
        # The API refuses a turn that ends in thinking, as one that was cut off can.
        while blocks and blocks[-1]["type"] in _SIGNED:
            blocks.pop()
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def encode_results(self, results: Sequence[ToolResult]) -> list[Json]:
        return [{"role": "user", "content": [_result_block(result) for result in results]}]

    def stream_assembler(self, observer: StreamObserver) -> StreamAssembler:
        return _EventAssembler(observer)

    def parse(self, body: Json) -> Reply:
        blocks, usage, reason = body["content"], body.get("usage"), body["stop_reason"] or ""
        calls = [parse_call(b.get("id"), b, "input") for b in blocks if b["type"] == "tool_use"]
        # Only the stop reason "tool_use" guarantees that the arguments are complete.
        otherwise = Finish.LENGTH if calls and reason != "tool_use" else Finish.DONE
        read = token_count(usage, "cache_read_input_tokens")
        written = token_count(usage, "cache_creation_input_tokens")
        return Reply(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            calls=calls,
            finish=_FINISHES.get(reason, otherwise),
            finish_reason=reason,
            usage=Usage(
                token_count(usage, "input_tokens") + read + written,
                token_count(usage, "output_tokens"),
                cache_read_tokens=read,
                cache_write_tokens=written,
                reasoning_tokens=token_count(usage, "output_tokens_details", "thinking_tokens"),
            ),
            native=blocks,
        )


def _definitions(tools: Sequence[ToolSpec]) -> Iterator[Json]:
    """Tools past the strict budget go without strict mode. The runtime still validates them."""
    left = list(_STRICT_BUDGET)
    for tool in tools:
        entry: Json = {
            "name": tool.name,
            "description": tool.description,
            "input_schema": tool.schema,
        }
        if tool.strict:
            parameters = list(_parameters(tool.schema))
            cost = (1, sum(p[0] for p in parameters), sum(p[1] for p in parameters))
            after = [have - need for have, need in zip(left, cost, strict=True)]
            if min(after) >= 0:
                left, entry["strict"] = after, True
        yield entry


def _parameters(schema: Json) -> Iterator[tuple[bool, bool]]:
    """For each parameter at any depth: whether it is optional, and whether it is a union."""
    properties = schema.get("properties", {})
    for name, inner in properties.items():
        union = "anyOf" in inner or isinstance(inner.get("type"), list)
        yield name not in schema.get("required", ()), union
    nested = [*properties.values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    for inner in [*nested, schema["items"]] if "items" in schema else nested:
        yield from _parameters(inner)


def _result_block(result: ToolResult) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": result.id, "content": result.text}
    if result.failed:
        # The API allows only text in an error.
        block["is_error"] = True
    elif result.images:
        sources = (
            {"type": "base64", "media_type": image.media_type, "data": image.base64}
            for image in result.images
        )
        images = ({"type": "image", "source": source} for source in sources)
        block["content"] = [{"type": "text", "text": result.text}, *images]
    return block


class _EventAssembler(StreamAssembler):
    """Rebuilds a message from its content-block events."""

    def __init__(self, observer: StreamObserver) -> None:
        super().__init__(observer)
        self._start({})

    def _start(self, message: Json) -> None:
        self._message: Json = {"stop_reason": None, **message}
        self._blocks: dict[int, Json] = dict(enumerate(message.get("content") or ()))
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                # A gateway that retries upstream starts again in the middle of a stream.
                self._start(event["message"])
            case "content_block_start":
                block = self._blocks[event["index"]] = dict(event["content_block"])
                if block["type"] == "tool_use":
                    self._emit_tool_name(block.get("name"))
                elif block["type"] == "text":
                    self._emit_text(block.get("text"))
            case "content_block_delta":
                self._add(event["index"], dict(event["delta"]))
            case "message_delta":
                usage = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                self._message |= event["delta"]
                self._message["usage"] = (self._message.get("usage") or {}) | usage

    def _add(self, index: int, delta: Json) -> None:
        kind = delta.pop("type")
        # llama.cpp omits the opening events when a reply starts with part of a character.
        block = self._blocks.setdefault(index, {"type": kind.removesuffix("_delta")})
        if kind == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            return
        for key, value in delta.items():
            if isinstance(value, str):
                self._pieces[index, key].append(value)
            else:
                block[key] = value
        if kind == "text_delta":
            self._emit_text(delta["text"])

    def body(self) -> Json | None:
        if not self._message["stop_reason"]:
            return None
        blocks = {index: dict(block) for index, block in sorted(self._blocks.items())}
        for (index, key), pieces in self._pieces.items():
            block, text = blocks[index], fix_surrogates("".join(pieces))
            if key != "partial_json":
                block[key] = (block.get(key) or "") + text
            elif text and block["type"] == "tool_use":
                # Left as text, so that `repair` can detect arguments that were cut off.
                block["input"] = text
            elif is_object(text):
                block["input"] = msgspec.json.decode(text)
        return {**self._message, "content": list(blocks.values())}
