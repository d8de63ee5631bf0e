"""The adapter for OpenAI's Responses API. Nothing is stored there: requests carry the history."""

from collections.abc import Sequence

from msgspec import Raw

from toolcell_orchestrator.core.errors import classify_error
from toolcell_orchestrator.core.messages import (
    Finish,
    Json,
    Reply,
    ToolResult,
    ToolSpec,
    Usage,
)
from toolcell_orchestrator.models.adapters.base import (
    TOOL_CHOICES,
    ApiAdapter,
    StreamAssembler,
    StreamObserver,
    parse_call,
    token_count,
)
from toolcell_orchestrator.models.adapters.openai_chat import function_definition


class OpenAIResponses(ApiAdapter):
    """Encodes and parses Responses items, with encrypted reasoning."""

    path = "/responses"

    def base_request(self, instructions: str, tools: Sequence[ToolSpec]) -> Json:
        base: Json = {"store": False}
        if instructions:
            base["instructions"] = instructions
        if self.settings.max_output_tokens:
            base["max_output_tokens"] = self.settings.max_output_tokens
        if tools:
            base["tools"] = [{"type": "function", **function_definition(tool)} for tool in tools]
            if not self.settings.parallel_calls:
                base["parallel_tool_calls"] = False
        return base

    def request(self, base: Json, items: list[Raw], tool_choice: str) -> Json:
        request = {**base, "input": items}
        if tool_choice not in TOOL_CHOICES:
            request["tool_choice"] = {"type": "function", "name": tool_choice}
        elif tool_choice != "auto":
            request["tool_choice"] = tool_choice
        return request

    def encode_reply(self, reply: Reply, *, same_prefix: bool) -> list[Json]:
        items = self._replayable(reply.native)
        if not reply.native:
            if reply.text:
                items.append({"type": "message", "role": "assistant", "content": reply.text})
            items += ({"type": "function_call"} for _ in reply.calls)
        for item, call in zip(_of_type(items, "function_call"), reply.calls, strict=True):
            item.update(call_id=call.id, name=call.name, arguments=call.arguments)
        return items

    def _replayable(self, native: list[Json]) -> list[Json]:
        items: list[Json] = []
        orphaned = False
        for item in native:
            item = {key: value for key, value in item.items() if value is not None}
            if item["type"] == "message":
                item["content"] = [_as_input(part) for part in item["content"]]
            if item["type"] == "reasoning":
                # With nothing but an id, it names an item that the provider was told not to keep.
                whole = item.get("encrypted_content") or item.get("content")
                orphaned = not (whole or self.settings.options.get("store"))
                if orphaned:
                    continue
            elif orphaned:
                # Its id would make the provider look for the reasoning that went before it.
                item.pop("id", None)
                if item["type"] == "message":
                    item["content"] = _text([item])
            items.append(item)
        # The API refuses a turn that ends in reasoning, as one that was cut off can.
        while items and items[-1]["type"] == "reasoning":
            items.pop()
        return items

    def encode_results(self, results: Sequence[ToolResult]) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": result.id, "output": _output(result)}
            for result in results
        ]

    def stream_assembler(self, observer: StreamObserver) -> StreamAssembler:
        return _EventAssembler(observer)

    def parse(self, body: Json) -> Reply:
        status, usage = body.get("status") or "completed", body.get("usage")
        if status not in ("completed", "incomplete"):
            raise classify_error(body.get("error") or {"message": f"the response is {status}"})
        items = body["output"]
        reason = (body.get("incomplete_details") or {}).get("reason") or status
        refusal = "".join(part["refusal"] for part in _parts(items, "refusal"))
        if refusal or reason == "content_filter":
            finish = Finish.REFUSED
        elif status == "incomplete" or any(item.get("status") == "incomplete" for item in items):
            finish = Finish.LENGTH
        else:
            finish = Finish.DONE
        return Reply(
            text=refusal or _text(items),
            calls=[
                parse_call(item.get("call_id"), item) for item in _of_type(items, "function_call")
            ],
            finish=finish,
            finish_reason=reason,
            usage=Usage(
                token_count(usage, "input_tokens"),
                token_count(usage, "output_tokens"),
                cache_read_tokens=token_count(usage, "input_tokens_details", "cached_tokens"),
                cache_write_tokens=token_count(usage, "input_tokens_details", "cache_write_tokens"),
                reasoning_tokens=token_count(usage, "output_tokens_details", "reasoning_tokens"),
            ),
            native=items,
        )


def _as_input(part: Json) -> Json:
    """The schema requires two lists that older and compatible servers leave out."""
    if part["type"] != "output_text":
        return part
    return part | {key: part.get(key) or [] for key in ("annotations", "logprobs")}


def _of_type(items: list[Json], kind: str) -> list[Json]:
    return [item for item in items if item["type"] == kind]


def _parts(items: list[Json], kind: str) -> list[Json]:
    messages = _of_type(items, "message")
    return [part for message in messages for part in _of_type(message["content"], kind)]


def _text(items: list[Json]) -> str:
    return "".join(part["text"] for part in _parts(items, "output_text"))


def _output(result: ToolResult) -> str | list[Json]:
    if not result.images:
        return result.text
    images = ({"type": "input_image", "image_url": image.url} for image in result.images)
    return [{"type": "input_text", "text": result.text}, *images]


class _EventAssembler(StreamAssembler):
    """Rebuilds a response from its output-item events."""

    def __init__(self, observer: StreamObserver) -> None:
        super().__init__(observer)
        self._done: list[tuple[int, Json]] = []
        self._response: Json | None = None

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self._emit_text(event["delta"])
            case "response.output_item.added" if event["item"]["type"] == "function_call":
                self._emit_tool_name(event["item"].get("name"))
            case "response.output_item.done":
                done = (event.get("output_index") or 0, event["item"])
                # An event that a proxy repeats must not run its call twice.
                if done not in self._done:
                    self._done.append(done)
            case "response.completed" | "response.incomplete" | "response.failed":
                status = event["type"].removeprefix("response.")
                self._response = {"status": status, **event["response"]}
            case "error":
                raise classify_error(event)

    def body(self) -> Json | None:
        if self._response is None:
            return None
        done = [item for _, item in sorted(self._done, key=lambda pair: pair[0])]
        listed = self._response.get("output") or []
        # An item that was cut off has no "done" event, and is only in the final response.
        return {**self._response, "output": listed if len(listed) > len(done) else done}
