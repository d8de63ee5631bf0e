"""A scripted model on a real loopback socket. It speaks Chat Completions, Responses and Messages.

    with ScriptedModel([[call("calculate", expression="6*7")], "It is 42."]) as model:
        agent = Agent("openai:scripted", base_url=model.url)
        ...
        model.requests[-1].results == ['{"value":"42"}']

A script is a list of steps, or a function from a Request to a step. A step is text, a list of
calls, a Say, a Fail or a Verbatim. Like a real provider, the server refuses with 400 a history
that breaks the API's rules (see rules.py), and notes why in `.refusals`.

`python -m tests.orchestrator.scripted [TURNS]` serves in a process of its own and prints its URL.
That model calls `calculate` until the history has TURNS results, then answers.
"""

import itertools
import json
import socket
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.orchestrator import rules

APIS = ("openai", "openai-chat", "anthropic")
_PATHS = {"responses": "openai", "completions": "openai-chat", "messages": "anthropic"}
_numbers = itertools.count(1)


@dataclass
class Call:
    name: str
    arguments: str
    id: str = field(default_factory=lambda: f"call_{next(_numbers)}")


def call(tool, /, **arguments):
    return Call(tool, json.dumps(arguments))


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    cut_off: bool = False
    """The reply ran into the token limit."""
    thinking: bool = False
    """It starts with signed reasoning."""
    broken: str = ""
    """A stream lacks its ending: "eof" just stops, and "error" sends an error event."""
    before_arguments: object = None
    """Called in a stream once the first tool is named."""


@dataclass
class Fail:
    status: int
    message: str = "scripted failure"
    code: str | None = None
    headers: dict = field(default_factory=dict)


@dataclass
class Verbatim:
    """A JSON body, or a list of stream events, or the text of a stream, sent as it is."""

    body: object
    status: int = 200


@dataclass
class Request:
    api: str
    body: dict
    headers: dict
    size: int
    path: str = ""
    data: bytes = b""

    @property
    def items(self):
        return self.body["input" if self.api == "openai" else "messages"]

    @property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", ())]

    @property
    def system(self):
        if self.api == "openai-chat":
            return "".join(m["content"] for m in self.items if m["role"] == "system")
        return _text(self.body.get("instructions") or self.body.get("system") or "")

    @property
    def prompts(self):
        """The user's messages, as text."""
        texts = (_text(item["content"]) for item in self.items if item.get("role") == "user")
        return [text for text in texts if text]

    @property
    def results(self):
        """Every tool result in the history, as text."""
        if self.api == "openai":
            return [_text(item["output"]) for item in self.items if "output" in item]
        if self.api == "openai-chat":
            return [item["content"] for item in self.items if item["role"] == "tool"]
        blocks = (block for item in self.items for block in rules.blocks(item))
        return [_text(block["content"]) for block in blocks if block["type"] == "tool_result"]

    @property
    def tokens(self):
        return self.size // 3


def _text(content):
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class ScriptedModel:
    def __init__(self, script=(), *, window=None, checked=True, handler=None):
        self.play(script)
        self.window, self.checked = window, checked
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler or Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def play(self, script):
        """Start another script, and forget the requests so far."""
        steps = None if callable(script) else iter(script)
        self._next = script if callable(script) else lambda _: next(steps, Fail(400, "script over"))
        self.requests, self.refusals = [], []

    def answer(self, request):
        if self.checked:
            self.requests.append(request)
            if problem := rules.broken_by(request.api, request.body):
                self.refusals.append(problem)
                return Fail(400, problem)
        if self.window and request.tokens > self.window:
            self.refusals.append("too long")
            return Fail(400, "prompt is too long", "context_length_exceeded")
        step = self._next(request)
        step = step(request) if callable(step) else step
        if isinstance(step, str):
            return Say(step)
        return Say(calls=step) if isinstance(step, list) else step

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def log_message(self, *_):
        pass

    def read_request(self, body):
        """The request's API, and its body as that API has it."""
        return _PATHS[self.path.partition("?")[0].rpartition("/")[2]], body

    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        api, body = self.read_request(json.loads(data))
        request = Request(api, body, headers, len(data), self.path, data)
        match step := self.server.model.answer(request):
            case Fail():
                error = {"message": step.message, "code": step.code, "type": "error"}
                self._send(step.status, {"error": error}, step.headers)
            case Verbatim():
                self._send(step.status, step.body)
            case Say():
                body, opening, rest, closing = FORMATS[api](step, request)
                if not request.body.get("stream"):
                    return self._send(200, body)
                if step.broken:
                    error = {"type": "overloaded_error", "message": "Overloaded"}
                    closing = [{"type": "error", "error": error}] if step.broken == "error" else []
                self._send(200, opening + rest + closing, pause=(opening, step.before_arguments))
        return None

    def _send(self, status, body, headers=None, pause=((), None)):
        kind = "application/json" if isinstance(body, dict) else "text/event-stream"
        data = (json.dumps(body) if isinstance(body, dict) else _sse(body)).encode()
        self.send_response(status)
        for name, value in {
            "content-type": kind,
            "content-length": len(data),
            **(headers or {}),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        opening, wait = pause
        if wait:
            sent = self.wfile.write(_sse(opening).encode())
            wait()
            data = data[sent:]
        self.wfile.write(data)


def _sse(events):
    if isinstance(events, str):
        return events
    return "".join(
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _split(events, names_a_tool):
    """The events up to the one that first names a tool, and those after."""
    cut = next((i + 1 for i, event in enumerate(events) if names_a_tool in json.dumps(event)), 0)
    return events[:cut], events[cut:]


def _chat(say, request):
    frame = {"id": "chatcmpl-1", "created": 1, "model": request.body["model"]}
    usage = {"prompt_tokens": request.tokens, "completion_tokens": 10}
    usage["total_tokens"] = request.tokens + 10
    reason = "length" if say.cut_off else "tool_calls" if say.calls else "stop"
    thought = {"reasoning_content": "Hm."} if say.thinking else {}
    message = {"role": "assistant", "content": say.text or None, **thought}
    deltas = [{"role": "assistant", **thought}, *({"content": h} for h in _halves(say.text))]
    for index, c in enumerate(say.calls):
        whole = {
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": c.arguments},
        }
        message.setdefault("tool_calls", []).append(whole)
        pieces = [{**whole, "function": {"name": c.name, "arguments": ""}}]
        pieces += ({"function": {"arguments": half}} for half in _halves(c.arguments))
        deltas += ({"tool_calls": [{"index": index, **piece}]} for piece in pieces)
    chunk = {**frame, "object": "chat.completion.chunk"}
    events = [{**chunk, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    closing = [
        {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        {**chunk, "choices": [], "usage": usage},
    ]
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    body = {**frame, "object": "chat.completion", "choices": choices, "usage": usage}
    return body, *_split(events, '"tool_calls"'), closing


def _responses(say, request):
    items = []
    if say.thinking:
        items.append({"type": "reasoning", "summary": [], "encrypted_content": "sealed"})
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": [], "logprobs": []}]
        items.append(
            {"type": "message", "role": "assistant", "status": "completed", "content": content}
        )
    items += (
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in say.calls
    )
    events = []
    for index, item in enumerate(items):
        item["id"] = f"item_{next(_numbers)}"
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        events.append({"type": "response.output_item.added", **place, "item": item})
        if item["type"] == "message":
            events += (
                {"type": "response.output_text.delta", **place, "delta": h}
                for h in _halves(say.text)
            )
        events.append({"type": "response.output_item.done", **place, "item": item})
    status = "incomplete" if say.cut_off else "completed"
    body = {
        "id": f"resp_{next(_numbers)}",
        "object": "response",
        "created_at": 1,
        "model": request.body["model"],
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if say.cut_off else None,
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": request.tokens,
            "output_tokens": 10,
            "total_tokens": request.tokens + 10,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }
    created = {
        "type": "response.created",
        "response": {**body, "status": "in_progress", "output": []},
    }
    closing = [{"type": f"response.{status}", "response": body}]
    return body, *_split([created, *events], '"function_call"'), closing


def _messages(say, request):
    # Each block: whole, as it starts, and its deltas.
    blocks = []
    if say.thinking:
        signature = rules.signature(request.body, request.items)
        deltas = [{"type": "thinking_delta", "thinking": "Hm."}]
        deltas.append({"type": "signature_delta", "signature": signature})
        whole = {"type": "thinking", "thinking": "Hm.", "signature": signature}
        blocks.append((whole, {"thinking": "", "signature": ""}, deltas))
    if say.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(say.text)]
        blocks.append(({"type": "text", "text": say.text}, {"text": ""}, deltas))
    for c in say.calls:
        deltas = [{"type": "input_json_delta", "partial_json": h} for h in _halves(c.arguments)]
        arguments = json.loads(c.arguments) if rules.is_object(c.arguments) else {}
        whole = {"type": "tool_use", "id": c.id, "name": c.name, "input": arguments}
        blocks.append((whole, {"input": {}}, deltas))
    reason = "max_tokens" if say.cut_off else "tool_use" if say.calls else "end_turn"
    body = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request.body["model"],
        "content": [whole for whole, _, _ in blocks],
        "stop_reason": reason,
        "usage": {"input_tokens": request.tokens, "output_tokens": 10},
    }
    events = [{"type": "message_start", "message": {**body, "content": [], "stop_reason": None}}]
    for index, (whole, blank, deltas) in enumerate(blocks):
        events.append(
            {"type": "content_block_start", "index": index, "content_block": whole | blank}
        )
        events += ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        events.append({"type": "content_block_stop", "index": index})
    closing = [
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]
    return body, *_split(events, '"tool_use"'), closing


FORMATS = {"openai-chat": _chat, "openai": _responses, "anthropic": _messages}


def counting(turns):
    """A script that calls `calculate` once a turn until there are that many results."""

    def step(request):
        done = len(request.results)
        return [call("calculate", expression=f"{done} + 1")] if done < turns else f"Did {done}."

    return step


if __name__ == "__main__":
    with ScriptedModel(counting(int(sys.argv[1]) if sys.argv[1:] else 1), checked=False) as model:
        print(model.url, flush=True)
        sys.stdin.read()
