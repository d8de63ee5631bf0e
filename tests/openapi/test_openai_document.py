"""Imports OpenAI's published document, and calls a server on loopback through it."""

import json
import os
from pathlib import Path

import pytest

from tests.actions import approve
from tests.egress.servers import http_server, reply
from tests.harness import Site
from tests.openapi.documents import PROGRESS

pytestmark = pytest.mark.conformance

KEY = "sk-not-a-real-key"
CHAT = {
    "model": "any",
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "temperature": None,
    "seed": 2**53 + 1,
}


def test_every_operation_imports_and_requests_arrive_as_they_were_written(tmp_path):
    document = Path(os.environ["CORPORA"], "openai-openapi", "openapi.json")
    site = Site(tmp_path)
    with http_server() as server:
        options = ["--url", server.url, "--secret-env", "KEY", "--yes"]
        added = site.cli("add", "openapi", "openai", document, *options, env={"KEY": KEY})
        assert (added.returncode, added.stderr) == (0, PROGRESS)
        assert site.cli("check").returncode == 0
        site.start()
        try:
            client = site.client()

            def send(tool, body):
                call = client.call(tool, {"body": body})
                assert call.outcome == "PENDING_APPROVAL", call.error
                approve(site, call.call_id, wait=True)
                assert client.get_call(call.call_id).outcome == "OK"
                return server.requests[-1]

            assert sum(tool.name.startswith("openai_") for tool in client.list_tools()) == 288
            models = {"object": "list", "data": [{"id": "any", "created": 1}]}
            server.routes["/v1/models"] = reply(models, Content_Type="application/json")
            assert client.call("openai_list_models").result["body"] == models
            assert server.requests[-1].headers["Authorization"] == f"Bearer {KEY}"

            assert json.loads(send("openai_create_chat_completion", CHAT).body) == CHAT
            response = {"model": "any", "input": [{"role": "user", "content": "Hello"}]}
            assert json.loads(send("openai_create_response", response).body) == response
            refused = client.call("openai_create_chat_completion", {"body": CHAT | {"n": 0}})
            assert refused.outcome == "INVALID_ARGUMENTS"

            file = {"text": "{}\n", "filename": "a.jsonl"}
            upload = send("openai_create_file", {"purpose": "batch", "file": file})
            assert b'name="file"; filename="a.jsonl"' in upload.body
        finally:
            site.stop()
