"""Reads the public recordings, and says what each holds without using the code under test."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from jsonschema import Draft202012Validator

from tests.orchestrator.rules import is_object

APIS = {"responses": "openai", "chat/completions": "openai-chat", "messages": "anthropic"}


def folder():
    assert os.environ.get("CORPORA"), "set CORPORA to the folder of public recordings"
    return Path(os.environ["CORPORA"])


@dataclass
class Recording:
    name: str
    api: str
    response: dict | str
    """A body, or the text of a stream."""
    status: int = 200
    request: dict | None = None
    follow_up: dict | None = None
    """The recorded client's next request, which the provider accepted."""

    damaged: bool = False

    @property
    def events(self):
        if isinstance(self.response, dict):
            return [self.response]
        lines = (line[5:].strip() for line in self.response.splitlines() if line[:5] == "data:")
        return [json.loads(line) for line in lines if line != "[DONE]"]

    @property
    def calls(self):
        """Each call of one of the client's tools, as [id, name, arguments as text]."""
        read = {"openai": _responses, "openai-chat": _chat, "anthropic": _messages}[self.api]
        return read(self.events)

    @property
    def strings(self):
        """Every string in the response, and a stream's pieces joined."""
        pieces = defaultdict(list)
        for key, text in leaves(self.events):
            pieces[key].append(text)
        whole = [text for texts in pieces.values() for text in (*texts, "".join(texts))]
        return {canonical(text) for text in [*whole, *(call[2] for call in self.calls)]}


def leaves(value, key=None):
    if isinstance(value, str) and value:
        yield key, value
    elif isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from leaves(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, key)


def canonical(text):
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except ValueError:
        return text


def _chat(events):
    calls = {}
    for choice in (choice for event in events for choice in event.get("choices", ())):
        parts = (choice.get("message") or choice.get("delta") or {}).get("tool_calls") or ()
        for position, part in enumerate(parts):
            key = position if "message" in choice else part.get("index", position)
            call = calls.setdefault(key, [part.get("id"), part["function"].get("name"), ""])
            call[2] += part["function"].get("arguments") or ""
    return list(calls.values())


def _responses(events):
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    items = done or events[-1]["output"]
    return [
        [i["call_id"], i["name"], i["arguments"]] for i in items if i["type"] == "function_call"
    ]


def _messages(events):
    blocks, written = {}, defaultdict(str)
    for event in events:
        if event["type"] in ("message", "message_start"):
            blocks = dict(enumerate(event.get("message", event)["content"]))
            written.clear()
        elif event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            written[event["index"]] += event["delta"].get("partial_json", "")
    return [
        [block["id"], block["name"], written[index] or json.dumps(block["input"])]
        for index, block in blocks.items()
        if block["type"] == "tool_use"
    ]


def exchanges():
    lines = (folder() / "recorded-exchanges/interactions.jsonl").read_text().splitlines()
    rows = {(row["source"], row["turn"]): row for row in map(json.loads, lines)}
    assert len(rows) == len(lines)
    for (source, turn), row in rows.items():
        after = rows.get((source, turn + 1))
        accepted = after and after["status"] == 200 and after["api"] == row["api"]
        yield Recording(
            f"{source}#{turn}",
            APIS[row["api"]],
            row["response"],
            row["status"],
            row["request"],
            after["request"] if accepted else None,
        )


def stream_files():
    return sorted(path for path in folder().glob("*-streams/**/*.*"))


def streams():
    """One recording for each response in each file."""
    for path in stream_files():
        text = path.read_text()
        api = "anthropic" if "message_start" in text else "openai-chat"
        api = "openai" if "response.created" in text else api
        if not text.startswith("{"):
            yield Recording(path.name, api, text + "\n\n")
            continue
        lines = [line for line in text.splitlines() if line]
        if not all(map(is_object, lines)):
            stream = "".join(f"data: {line}\n\n" for line in lines)
            yield Recording(path.name, api, stream, damaged=True)
            # One file's events lack their last brace.
            lines = [line if is_object(line) else line + "}" for line in lines]
        responses = [""]
        for line in lines:
            kind = json.loads(line).get("type")
            responses[-1] += (f"event: {kind}\n" if kind else "") + f"data: {line}\n\n"
            if kind in ("message_stop", "response.completed"):
                responses.append("")
        for number, response in enumerate(filter(None, responses)):
            yield Recording(f"{path.name}#{number}", api, response)


def request_validators():
    """By API, a validator for OpenAI's published request schema."""
    components = json.loads((folder() / "openai-openapi/openapi.json").read_text())["components"]
    components = {"schemas": _as_json_schema(components["schemas"])}
    roots = {"openai": "CreateResponse", "openai-chat": "CreateChatCompletionRequest"}
    return {
        api: Draft202012Validator(
            {"$ref": f"#/components/schemas/{root}", "components": components}
        )
        for api, root in roots.items()
    }


def _as_json_schema(node):
    """The file uses OpenAPI's `nullable`, and `oneOf` for branches that overlap."""
    if isinstance(node, list):
        return [_as_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {"anyOf" if k == "oneOf" else k: _as_json_schema(v) for k, v in node.items()}
    return {"anyOf": [{"type": "null"}, schema]} if node.get("nullable") is True else schema
