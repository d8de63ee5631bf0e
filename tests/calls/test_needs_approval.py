"""A caller can learn whether a call would wait for approval, without making it."""

import json
from collections import Counter

import pytest

import toolcell
from tests.actions import token_for
from tests.harness import serving
from toolcell.v1 import record_pb2, runtime_pb2, runtime_pb2_grpc
from toolcell_runtime.calls import floods

CONFIG = """
sandbox.warm = 0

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


def test_the_ledger_counts_the_questions(tmp_path):
    slow = 'roles.slow = { tools = ["calculate"], calls_per_second = 0.001, burst = 1 }\n'
    with serving(tmp_path, f'{slow}callers.svc.role = "slow"\n{CONFIG}') as site:
        client, limited = site.client(), site.client(token=token_for(site, "svc"))
        for number in range(50):
            for expression in ("777", "666", "1"):
                needs_approval(client, "calculate", json.dumps({"expression": expression}))
            needs_approval(client, f"invented_{number}", "{}")
        assert not needs_approval(limited, "calculate", "{")
        with pytest.raises(toolcell.RpcError, match="calls a second"):
            needs_approval(limited, "calculate", "{")
    with site.store() as db:
        assert db.execute("SELECT count(*) FROM calls").fetchone() == (0,)
        rows = db.execute("SELECT data FROM entries").fetchall()
    events = [record_pb2.Entry.FromString(data).event for [data] in rows]
    details = [json.loads(e.details_json) for e in events if e.kind == floods.QUESTIONS_EVENT]
    assert len(details) < 10 and "svc" in {each["caller"] for each in details}
    assert sum((Counter(each["counts"]) for each in details), Counter()) == {
        "calculate PENDING_APPROVAL": 50,
        "calculate DENIED": 50,
        "calculate ALLOWED": 50,
        "UNKNOWN_TOOL": 50,
        "calculate INVALID_ARGUMENTS": 1,
        "RATE_LIMITED": 1,
    }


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
