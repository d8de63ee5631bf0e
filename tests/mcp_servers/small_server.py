"""A stdio MCP server with no dependencies, which does each thing that real ones do."""

import json
import os
import sys
import time
import urllib.request

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="  # noqa: E501
MEDIA = [
    {"type": "text", "text": "A dot."},
    {"type": "image", "data": PIXEL, "mimeType": "image/png"},
    {"type": "resource", "resource": {"uri": "file:///a.bin", "blob": "AAEC"}},
]
ANYTHING = {"type": "object", "additionalProperties": True}
COUNT = {
    "type": "object",
    "properties": {"count": {"$ref": "#/$defs/Count"}},
    "required": ["count"],
    "$defs": {"Count": {"type": "integer", "minimum": 1}},
}
state = {"count": 0, "cancelled": []}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def echo(params):
    return text({**params, "key": os.environ.get("API_KEY", "")[::-1], "argv": sys.argv[1:]})


def listed(_):
    return text(state["listed"])


def count(_):
    state["count"] += 1
    return text({"count": state["count"]}) | {"structuredContent": {"count": state["count"]}}


def primes(_):
    return {"content": [], "structuredContent": [2, 3]}


def media(_):
    return {"content": MEDIA}


def fail(_):
    return {"content": [{"type": "text", "text": "No such thing."}], "isError": True}


def crash(_):
    sys.exit("It broke.")


def ask(_):
    answers = []
    for method in ("sampling/createMessage", "elicitation/create", "roots/list", "ping"):
        send(id=method, method=method, params={})
        answers.append(json.loads(sys.stdin.readline()))
    return text(answers)


def work(params):
    for step in (1, 2):
        progress = {"progress": step, "total": 2, "message": f"Step {step}"}
        token = {"progressToken": params["_meta"]["progressToken"]}
        send(method="notifications/progress", params=progress | token)
    return None if params["arguments"].get("hang") else text(state["cancelled"])


def fetch(params):
    try:
        return text(urllib.request.urlopen(params["arguments"]["url"]).read().decode())
    except OSError as error:
        return text(str(error)) | {"isError": True}


TOOLS = {
    tool.__name__: tool
    for tool in (echo, listed, count, primes, media, fail, crash, ask, work, fetch)
}


def definitions():
    tools = {name: {"name": name, "inputSchema": ANYTHING} for name in TOOLS}
    tools["count"]["outputSchema"] = COUNT
    tools["primes"]["outputSchema"] = {"type": "array", "items": {"type": "integer"}}
    tools["echo"]["annotations"] = {"readOnlyHint": True}
    tools["media"]["description"] = os.environ.get("DESCRIPTION", "Shows a dot.")
    return list(tools.values())


def answer(method, params):
    if method == "initialize":
        return {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}}
    if method == "tools/list":
        state["listed"] = time.time()
        first = {"tools": definitions()[:3], "nextCursor": "more"}
        return {"tools": definitions()[3:]} if params.get("cursor") else first
    if method == "notifications/cancelled":
        state["cancelled"].append(params["requestId"])
    return TOOLS[params["name"]](params) if method == "tools/call" else None


def main():
    print("A banner, which is not JSON.", flush=True)
    with open("/tmp/work/started.log", "w") as log:
        log.write("Real servers write files as they start.")
    if url := os.environ.get("FETCH_AT_START"):
        urllib.request.urlopen(url).close()
    while line := sys.stdin.readline():
        message = json.loads(line)
        if result := answer(message["method"], message.get("params", {})):
            send(id=message["id"], result=result)


if __name__ == "__main__":
    main()
