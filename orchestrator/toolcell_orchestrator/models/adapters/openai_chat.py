"""The adapter for OpenAI's Chat Completions API, and the servers that imitate it."""

from collections.abc import Sequence

from msgspec import Raw

from toolcell_orchestrator.core.errors import ModelError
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
    arguments_text,
    parse_call,
    token_count,
)
from toolcell_orchestrator.models.repair import is_object

_FINISHES = {
    "length": Finish.LENGTH,
    "model_length": Finish.LENGTH,
    "content_filter": Finish.REFUSED,
}
_ABORTED = ("error", "abort", "insufficient_system_resource")
# OpenAI's own fields that belong to a response alone, or that some servers fill with blanks.
_NOT_REPLAYED = {"annotations", "audio", "function_call", "refusal", "index", "custom"}
# The fields whose text a stream sends in pieces. Any other is sent whole, perhaps repeatedly.
_IN_PIECES = {"content", "refusal", "reasoning", "reasoning_content", "text", "summary"}


class OpenAIChat(ApiAdapter):
    """Encodes and parses Chat Completions. Fields that a server adds are sent back to it."""

    path = "/chat/completions"

    def base_request(self, instructions: str, tools: Sequence[ToolSpec]) -> Json:
        settings = self.settings
        base: Json = {"messages": []}
        if instructions:
            base["messages"].append({"role": "system", "content": instructions})
        if settings.stream:
            base["stream_options"] = {"include_usage": True}
        if settings.max_output_tokens:
            base["max_tokens"] = settings.max_output_tokens
        if tools:
            base["tools"] = [
                {"type": "function", "function": function_definition(tool)} for tool in tools
            ]
            if not settings.parallel_calls:
                base["parallel_tool_calls"] = False
        return base

    def request(self, base: Json, items: list[Raw], tool_choice: str) -> Json:
        request = {**base, "messages": base["messages"] + items}
        if tool_choice not in TOOL_CHOICES:
            request["tool_choice"] = {"type": "function", "function": {"name": tool_choice}}
        elif tool_choice != "auto":
            request["tool_choice"] = tool_choice
        return request

    def stop_at(self, text: str) -> Json:
        return {"stop": [text]}

    def encode_reply(self, reply: Reply, *, same_prefix: bool) -> list[Json]:
        message = _replayed(reply.native[0] if reply.native else {"content": reply.text or None})
        natives = message.pop("tool_calls", None) or [{}] * len(reply.calls)
        if reply.calls:
            message["tool_calls"] = [
                {
                    **_replayed(native),
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call, native in zip(reply.calls, natives, strict=True)
            ]
        return [{"content": None if reply.calls else "", **message, "role": "assistant"}]

    def encode_results(self, results: Sequence[ToolResult]) -> list[Json]:
        messages: list[Json] = [
            {"role": "tool", "tool_call_id": result.id, "content": result.text}
            for result in results
        ]
        # A tool message holds text alone, so images follow as the user's.
        parts: list[Json] = []
        for result in results:
            if result.images:
                parts.append({"type": "text", "text": f"Images from tool call {result.id}:"})
                parts += ({"type": "image_url", "image_url": {"url": i.url}} for i in result.images)
        return [*messages, {"role": "user", "content": parts}] if parts else messages

    def stream_assembler(self, observer: StreamObserver) -> StreamAssembler:
        return _ChunkAssembler(observer)

    def parse(self, body: Json) -> Reply:
        choice, usage = body["choices"][0], body.get("usage")
        message, reason = choice["message"], choice.get("finish_reason") or ""
        if reason in _ABORTED:
            raise ModelError(f"the server gave up on the reply ({reason})")
        calls = [entry for entry in message.get("tool_calls") or () if _is_function_call(entry)]
        return Reply(
            text=message.get("refusal") or _text(message.get("content")),
            calls=[parse_call(call.get("id"), call.get("function") or {}) for call in calls],
            finish=Finish.REFUSED if message.get("refusal") else _FINISHES.get(reason, Finish.DONE),
            finish_reason=reason,
            usage=Usage(
                token_count(usage, "prompt_tokens"),
                _output_tokens(usage),
                cache_read_tokens=token_count(usage, "prompt_tokens_details", "cached_tokens"),
                reasoning_tokens=token_count(
                    usage, "completion_tokens_details", "reasoning_tokens"
                ),
            ),
            native=[{**message, "tool_calls": calls}],
        )


def _is_function_call(entry: object) -> bool:
    """`tool_calls` may also hold other kinds of entry, such as calls of "custom" tools."""
    if not isinstance(entry, dict):
        return False
    function, kind = entry.get("function") or {}, entry.get("type")
    return bool(function.get("name") or (kind in (None, "function") and function.get("arguments")))


def _output_tokens(usage: Json | None) -> int:
    """Includes reasoning, which xAI and Gemini count in the total but not in the completion."""
    prompt, completion = (token_count(usage, f"{part}_tokens") for part in ("prompt", "completion"))
    if prompt and (total := token_count(usage, "total_tokens")):
        return max(completion, total - prompt)
    reasoning = token_count(usage, "completion_tokens_details", "reasoning_tokens")
    return completion + reasoning if reasoning > completion else completion


def function_definition(tool: ToolSpec) -> Json:
    # Without an explicit `strict`, the Responses API makes every optional field mandatory.
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.schema,
        "strict": tool.strict,
    }


def _replayed(fields: Json) -> Json:
    return {k: v for k, v in fields.items() if v is not None and k not in _NOT_REPLAYED}


def _text(content: str | list[Json] | None) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


class _TextPieces(list[str]):
    """Text that is joined once, at the end."""


def _merge(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        known = whole.get(key)
        if isinstance(value, str) and key in _IN_PIECES and type(known) is not list:
            whole.setdefault(key, _TextPieces()).append(value)
        elif isinstance(value, str) and isinstance(known, list):
            _extend(known, [{"type": "text", "text": value}] if value else [])
        elif isinstance(value, list):
            if type(known) is not list:
                # Mistral's reasoning models change `content` from text to parts and back.
                before = "".join(known or ())
                whole[key] = [{"type": "text", "text": _TextPieces([before])}] if before else []
            _extend(whole[key], value)
        elif isinstance(value, dict):
            _merge(whole.setdefault(key, {}), value)
        elif value is not None and (value or known is None):
            whole[key] = value


def _extend(parts: list[object], more: list[object]) -> None:
    """Appends content parts. One with the type and index of the last is merged into it."""
    for part in more:
        if not isinstance(part, dict):
            parts.append(part)
            continue
        last = parts[-1] if parts else None
        in_pieces = part.keys() & {"text", "summary", "thinking", "signature"}
        if not (
            in_pieces
            and isinstance(last, dict)
            and all(last.get(key) == part.get(key) for key in ("type", "index"))
        ):
            parts.append(last := {})
        _merge(last, part)


def _joined(value: object) -> object:
    if isinstance(value, _TextPieces):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _joined(item) for key, item in value.items()}
    return [_joined(item) for item in value] if isinstance(value, list) else value


class _ChunkAssembler(StreamAssembler):
    """Rebuilds a completion from its chunks, and keeps parallel calls apart."""

    def __init__(self, observer: StreamObserver) -> None:
        super().__init__(observer)
        self._body: Json = {}
        self._message: Json = {}
        self._calls: list[Json] = []
        self._latest: dict[int | None, Json] = {}
        self._finish_reason = ""

    def feed(self, event: Json) -> None:
        self._body |= {key: event[key] for key in ("id", "model", "usage") if event.get(key)}
        for choice in event.get("choices") or ():
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            delta = dict(choice.get("delta") or {})
            for fragment in delta.pop("tool_calls", None) or ():
                if isinstance(fragment, dict):
                    self._add(dict(fragment))
            _merge(self._message, delta)
            self._emit_text(_text(delta.get("content")))

    def _add(self, fragment: Json) -> None:
        index, piece = fragment.pop("index", None), fragment.pop("function", None) or {}
        name, arguments = piece.get("name"), arguments_text(piece.get("arguments"))
        call = self._latest.get(index)
        if call is None or _starts_another(call, fragment.get("id"), name, arguments):
            call = {"function": {"name": "", "arguments": _TextPieces()}}
            self._calls.append(call)
        self._latest[index] = self._latest[None] = call
        _merge(call, fragment)
        if arguments:
            call["function"]["arguments"].append(arguments)
        if name and not call["function"]["name"]:
            call["function"]["name"] = name
            self._emit_tool_name(name)

    def body(self) -> Json | None:
        if not self._finish_reason:
            return None
        message = _joined({**self._message, "tool_calls": self._calls})
        choice = {"message": message, "finish_reason": self._finish_reason}
        return {**self._body, "choices": [choice]}


def _starts_another(call: Json, call_id: str | None, name: str | None, arguments: str) -> bool:
    """Whether a fragment is a new call, from a server that gives every call the same index."""
    if call_id and call.get("id") and call_id != call["id"]:
        return True
    known = call["function"]
    if not name or not known["name"]:
        return False
    # Some servers repeat the name in each fragment. In JSON, "{" never follows "}" directly.
    closed = bool(known["arguments"]) and known["arguments"][-1].rstrip().endswith("}")
    return name != known["name"] or (
        closed and arguments.startswith("{") and is_object("".join(known["arguments"]))
    )
