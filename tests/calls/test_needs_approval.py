"""A caller can learn whether a call would wait for approval, without making it."""

import pytest

import toolcell
from tests.harness import serving
from toolcell.v1 import runtime_pb2, runtime_pb2_grpc

CONFIG = """
[grants.run_shell]
requires_approval = true

[[rules]]
name = "lucky"
tools = ["calculate"]
when = 'args.expression.contains("777") && caller.end_user != "trusted"'
effect = "require_approval"

[[rules]]
name = "unlucky"
tools = ["calculate"]
when = 'args.expression.contains("666")'
effect = "deny"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("approval"), CONFIG) as site:
        yield site


def needs_approval(client, tool, arguments):
    request = runtime_pb2.NeedsApprovalRequest(tool=tool, arguments_json=arguments)
    return client.service(runtime_pb2_grpc.ToolRuntimeStub).NeedsApproval(request).needs_approval


def test_the_listing_marks_the_tools_that_may_wait(site):
    marked = {tool.name for tool in site.client().list_tools() if tool.may_need_approval}
    assert {"calculate", "run_shell"} <= marked and "run_python" not in marked


@pytest.mark.parametrize(
    ("tool", "arguments", "outcome"),
    [
        ("run_shell", '{"command": "true"}', "PENDING_APPROVAL"),
        ("calculate", '{"expression": "777"}', "PENDING_APPROVAL"),
        ("calculate", '{"expression": "1"}', "OK"),
        ("calculate", '{"expression": "666"}', "DENIED"),
        ("run_shell", "{", "INVALID_ARGUMENTS"),
        ("invented", "{}", "UNKNOWN_TOOL"),
    ],
)
def test_the_answer_agrees_with_the_call(site, tool, arguments, outcome):
    client = site.client()
    assert needs_approval(client, tool, arguments) == (outcome == "PENDING_APPROVAL")
    assert client.call(tool, arguments).outcome == outcome


def test_asking_leaves_nothing_to_approve(site):
    client = site.client()
    assert needs_approval(client, "run_shell", '{"command": "echo only-asked"}')
    client.call("run_shell", {"command": "echo really-made"})
    waiting = site.cli("approvals", "list").stdout
    assert "really-made" in waiting and "only-asked" not in waiting


def test_one_connection_acts_for_several_end_users(site):
    client = site.client(end_user="ana")
    with client.for_end_user("trusted") as trusted:
        call = trusted.call("calculate", {"expression": "777"})
    assert call.outcome == "OK"
    assert needs_approval(client, "calculate", '{"expression": "777"}')
    with pytest.raises(toolcell.RpcError, match="no call"):
        client.get_call(call.call_id)
    with pytest.raises(ValueError, match="empty"):
        client.for_end_user("")


async def test_so_does_an_async_one(site):
    async with site.async_client() as client:
        async with client.for_end_user("trusted") as trusted:
            assert (await trusted.call("calculate", {"expression": "777"})).outcome == "OK"
        assert (await client.call("calculate", {"expression": "777"})).outcome == "PENDING_APPROVAL"
