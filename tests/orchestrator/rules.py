"""The rules for a request's history that the providers enforce with a 400."""

import hashlib
import json
import re
from itertools import pairwise


def broken_by(api, body):
    """The first rule that a request breaks, or None."""
    check = {"openai-chat": _chat, "openai": _responses, "anthropic": _messages}[api]
    return next(check(body), None)


def is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except (TypeError, ValueError):
        return False


def blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def signature(body, earlier):
    """Anthropic binds thinking to the instructions, the tools and every earlier message."""
    # Cache breakpoints may move, and text is the same as one text block.
    earlier = [
        [m["role"], [{k: v for k, v in b.items() if k != "cache_control"} for b in blocks(m)]]
        for m in earlier
    ]
    bound = json.dumps([body.get("system"), body.get("tools"), earlier], sort_keys=True)
    return hashlib.sha256(bound.encode()).hexdigest()[:16]


def _call(call_id, name, arguments, seen):
    if not call_id or call_id in seen or len(call_id) > 64:
        yield f"call id {call_id!r} is empty, repeated or too long"
    seen.add(call_id)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        yield f"name {name!r} is illegal"
    if not is_object(arguments):
        yield f"arguments {arguments!r} are not a JSON object"


def _chat(body):
    seen, due = set(), []
    for before, message in pairwise([{"role": ""}, *body["messages"]]):
        # These two are Mistral's.
        roles, content = (before["role"], message["role"]), message["content"]
        if roles == ("tool", "user") and isinstance(content, str):
            yield "a user's message follows a tool's"
        if message["role"] == "assistant" and not (content or message.get("tool_calls")):
            yield "an assistant message has neither content nor calls"
        if message["role"] == "tool":
            if not due or message["tool_call_id"] != due.pop(0):
                yield "a tool message answers no call"
            if not isinstance(message["content"], str):
                yield "a tool message holds more than text"
            continue
        if due:
            yield f"calls {due} have no result"
        if message.get("tool_calls") == []:
            yield "a list of calls is empty"
        for call in message.get("tool_calls", ()):
            yield from _call(
                call["id"], call["function"]["name"], call["function"]["arguments"], seen
            )
            due.append(call["id"])
    if due:
        yield f"calls {due} have no result"
    if "tool_choice" in body and not body.get("tools"):
        yield "tool_choice needs tools"


def _responses(body):
    seen, due = set(), []
    items = body["input"]
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
        match item.get("type"):
            case "function_call":
                yield from _call(item["call_id"], item["name"], item["arguments"], seen)
                due.append(item["call_id"])
            case "function_call_output":
                if not due or item["call_id"] != due.pop(0):
                    yield "an output answers no call"
            case "reasoning":
                if not (
                    item.get("encrypted_content") or item.get("content") or body.get("store", True)
                ):
                    yield f"item {item.get('id')} not found"
                if following.get("role") == "user":
                    yield "a reasoning item lacks its following item"
        if item.get("role") == "user" and due:
            yield f"calls {due} have no output"
    if due:
        yield f"calls {due} have no output"
    if any("strict" not in tool for tool in body.get("tools", ())):
        yield "a tool without `strict` would have its optional fields made mandatory"


def _messages(body):
    seen, due = set(), []
    for tool in body.get("tools", ()):
        if (
            tool["input_schema"].keys() & {"oneOf", "anyOf", "allOf"}
            or tool["input_schema"].get("type") != "object"
        ):
            yield f"the schema of {tool['name']} is not a plain object"
    if body["messages"][0]["role"] != "user":
        yield "the first message is not the user's"
    for position, message in enumerate(body["messages"]):
        content = blocks(message)
        answered = [b["type"] == "tool_result" and b["tool_use_id"] for b in content]
        if answered[: len(due)] != due or any(answered[len(due) :]):
            yield f"the results of {due} do not open the next message"
        due = []
        if not content:
            yield "a message is empty"
        elif content[-1]["type"] in ("thinking", "redacted_thinking"):
            yield "the final block in an assistant message cannot be thinking"
        for block in content:
            if block["type"] == "text" and not block["text"].strip():
                yield "text content blocks must be non-empty"
            if block["type"] == "tool_use":
                yield from _call(block["id"], block["name"], json.dumps(block["input"]), seen)
                if not re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]):
                    yield f"id {block['id']!r} is illegal"
                due.append(block["id"])
            if block.get("is_error") and not (
                isinstance(block["content"], str) and block["content"]
            ):
                yield "an error needs text and nothing else"
            # Signatures of another length were not made by the scripted model.
            ours = block["type"] == "thinking" and len(block["signature"]) == 16
            if ours and block["signature"] != signature(body, body["messages"][:position]):
                yield "a thinking block's prefix has changed"
    if due:
        yield f"calls {due} have no result"
