"""An imported server's result, as clients of each revision of MCP get it."""

import json

import pytest

from toolcell import Call, Tool
from toolcell.v1 import call_pb2, runtime_pb2
from toolcell_orchestrator.servers.mcp.conversion import to_mcp_result

BLOCKS = [
    {"type": "text", "text": "Hello."},
    {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"},
    {"type": "resource_link", "uri": "file:///a.txt", "name": "a.txt"},
    {"type": "hologram", "data": "UklGRg=="},
]


@pytest.mark.parametrize(
    ("revision", "kinds"),
    [
        ("2024-11-05", ["text", "text", "text", "text"]),
        ("2025-03-26", ["text", "audio", "text", "text"]),
        ("2025-06-18", ["text", "audio", "resource_link", "text"]),
    ],
)
def test_a_block_that_the_client_does_not_know_becomes_text(revision, kinds):
    listed = runtime_pb2.Tool(server="s", input_schema_json="{}", output_schema_json="{}")
    sent = json.dumps({"content": BLOCKS, "structuredContent": {"count": 1}})
    call = Call.from_proto(call_pb2.Call(outcome=call_pb2.OUTCOME_OK, result_json=sent))
    answer = to_mcp_result(call, Tool.from_proto(listed), revision)
    assert [block.type for block in answer.content] == kinds
    assert json.loads(answer.content[-1].text) == {"type": "hologram"}
    assert answer.structured_content == {"count": 1}
