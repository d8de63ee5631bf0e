"""Mock providers. Each is a scripted model that also keeps one provider's own reported rules.

The sources of the rules are in toolcell_orchestrator/models/quirks.py. The models' names say
nothing of their providers, as behind a gateway.
"""

import base64
import json
import re
import struct
import zlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from urllib.parse import unquote

from tests.orchestrator.scripted import FORMATS, Fail, Handler, Say, ScriptedModel, Verbatim

STANDARD = {"role", "content", "tool_calls", "tool_call_id"}
PLACEHOLDER = "skip_thought_signature_validator"


def assistant_turns(request):
    return [message for message in request.items if message["role"] == "assistant"]


def calls_in(request):
    return [call for message in assistant_turns(request) for call in message.get("tool_calls", ())]


def unknown_fields(request, allowed=()):
    for message in request.items:
        yield from message.keys() - STANDARD - set(allowed)
    for call in calls_in(request):
        yield from call.keys() - {"id", "type", "function"}


def openai_chat(request):
    if "max_tokens" in request.body:
        yield "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    if any(len(call["id"]) > 40 for call in calls_in(request)):
        yield "Invalid 'messages[2].tool_calls[0].id': string too long."


def groq(request):
    for name in unknown_fields(request, ["reasoning"]):
        yield f"'messages.2' : for 'role:assistant' property '{name}' is unsupported"


def cerebras(request):
    for name in unknown_fields(request):
        yield f"messages.2.assistant.{name}: property 'messages.2.assistant.{name}' is unsupported"


def mistral(request):
    for name in [*unknown_fields(request), *request.body.keys() & {"stream_options"}]:
        yield str({"detail": [{"type": "extra_forbidden", "loc": ["body", name]}]})
    if any(not re.fullmatch(r"[A-Za-z0-9]{9}", call["id"]) for call in calls_in(request)):
        yield "Tool call id must be a-z, A-Z, 0-9, with a length of 9."
    if ("tool", "user") in pairwise(message["role"] for message in request.items):
        yield "Unexpected role 'user' after role 'tool'"


def gemini(request):
    for calls in filter(None, (turn.get("tool_calls") for turn in assistant_turns(request))):
        signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
        if signature not in ("signed", PLACEHOLDER):
            yield "Function call is missing a thought_signature in functionCall parts."


def wants_reasoning(message):
    def rule(request):
        turns = assistant_turns(request)
        if any("tool_calls" in turn and not turn.get("reasoning_content") for turn in turns):
            yield message

    return rule


def cloud_claude(request):
    if "cache_control" in request.body:
        yield "cache_control: Extra inputs are not permitted"
    if "anthropic_version" not in request.body:
        yield "anthropic_version: Field required"


@dataclass
class Provider:
    prefix: str = "openai-chat"
    rule: object = lambda request: ()
    message_fields: dict = field(default_factory=dict)
    """What it adds to a reply's message, and below, to the reply's first call."""
    call_fields: dict = field(default_factory=dict)
    call_id: str = "call_{:024}"


THINKS = {"reasoning_content": "Hm."}
PROVIDERS = {
    "openai": Provider("openai"),
    "openai-chat": Provider(rule=openai_chat, message_fields={"annotations": []}),
    "anthropic": Provider("anthropic", call_id="toolu_{:024}"),
    "azure": Provider("azure"),
    "azure-chat": Provider("azure-chat", openai_chat),
    "bedrock": Provider("bedrock", cloud_claude, call_id="toolu_bdrk_{:024}"),
    "vertex": Provider("vertex", cloud_claude, call_id="toolu_vrtx_{:024}"),
    "gemini": Provider(
        rule=gemini,
        call_fields={"extra_content": {"google": {"thought_signature": "signed"}}},
        call_id="function-call-{:030}",
    ),
    "deepseek": Provider(
        rule=wants_reasoning("The `reasoning_content` in the thinking mode must be passed back."),
        message_fields=THINKS,
    ),
    "kimi": Provider(
        rule=wants_reasoning("thinking is enabled but reasoning_content is missing at index 2"),
        message_fields=THINKS,
        call_id="functions.lookup:{}",
    ),
    "groq": Provider(rule=groq, message_fields={"reasoning": "We", "channel": "analysis"}),
    "cerebras": Provider(rule=cerebras, message_fields=THINKS),
    "mistral": Provider(rule=mistral, call_id="{:09}"),
    "xai": Provider(message_fields=THINKS),
    "ollama": Provider(message_fields={"reasoning": "Hm."}),
}


class MockProvider(ScriptedModel):
    """`refusals` lists the API's rules that were broken, and `objections` the provider's own."""

    def __init__(self, name, script=()):
        self.name, self.provider = name, PROVIDERS[name]
        super().__init__(script, handler=CloudHandler)

    def play(self, script):
        super().play(script)
        self.objections = []

    def settings(self, **more):
        """The settings for this model. A cloud's key is in the variable MOCK_KEY."""
        prefix = self.provider.prefix
        url = self.url.removesuffix("/v1") if prefix.startswith(("azure", "bedrock")) else self.url
        key = {} if prefix in FORMATS else {"api_key_env": "MOCK_KEY"}
        return {"model": f"{prefix}:m{self._server.server_port}", "base_url": url, **key, **more}

    def answer(self, request):
        if objection := next(iter(self.provider.rule(request)), None):
            self.objections.append(objection)
            return Fail(400, objection)
        step = super().answer(request)
        if not isinstance(step, Say):
            return step
        first = len(request.results)
        calls = [
            replace(call, id=self.provider.call_id.format(first + n))
            for n, call in enumerate(step.calls)
        ]
        step = replace(step, calls=calls, thinking=request.api != "openai-chat")
        return self._with_own_fields(step, request) if request.api == "openai-chat" else step

    def _with_own_fields(self, say, request):
        body, *events = FORMATS["openai-chat"](say, request)
        events = [event for part in events for event in part]
        whole = body["choices"][0]["message"]
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        for messages in ([whole], deltas):
            messages[0].update(self.provider.message_fields)
            if first := next((m["tool_calls"][0] for m in messages if "tool_calls" in m), None):
                first.update(self.provider.call_fields)
        return Verbatim(events if request.body["stream"] else body)


class CloudHandler(Handler):
    """Also serves Bedrock's and Vertex's paths, which name the model, and Bedrock's streams."""

    def read_request(self, body):
        path = unquote(self.path)
        if found := re.fullmatch(r"/model/(.+)/invoke(-with-response-stream)?", path):
            assert not body.keys() & {"model", "stream"}
            return "anthropic", {**body, "model": found[1], "stream": bool(found[2])}
        if found := re.search(r"/publishers/anthropic/models/(.+):(streamR|r)awPredict$", path):
            assert "model" not in body
            return "anthropic", {**body, "model": found[1]}
        return super().read_request(body)

    def _send(self, status, body, headers=None, **options):
        if isinstance(body, dict) or not self.path.startswith("/model/"):
            return super()._send(status, body, headers, **options)
        data = body if isinstance(body, bytes) else b"".join(map(aws_event, body))
        self.send_response(status)
        self.send_header("content-type", "application/vnd.amazon.eventstream")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)


def aws_event(event):
    chunk = {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
    return aws_frame({":message-type": "event", ":event-type": "chunk"}, chunk)


def aws_frame(headers, payload):
    """One message in AWS's event stream encoding."""
    head = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode()
        for k, v in headers.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(data), len(head))
    frame = prelude + zlib.crc32(prelude).to_bytes(4) + head + data
    return frame + zlib.crc32(frame).to_bytes(4)
