"""Changing a workspace's files needs approval when the workspace's own tool always does."""

import asyncio

import pytest

import toolcell
from tests.actions import approve
from tests.harness import serving
from toolcell.local_files import LocalFiles
from toolcell_orchestrator.tools.workspaces import put_files

CONFIG = """
[sandbox]
warm = 0
[grants.run_python]
requires_approval = true
[grants.workspace_remove]
requires_approval = false
[[rules]]
name = "harmless"
tools = ["run_shell"]
when = "caller.end_user == 'lead'"
effect = "allow"
[[rules]]
name = "deletions"
tools = ["run_shell"]
when = "args.command.contains('rm')"
effect = "require_approval"
[[rules]]
name = "others"
tools = ["run_shell"]
when = "caller.end_user != 'staff'"
effect = "require_approval"
"""


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("approvals"), CONFIG) as site:
        yield site


def test_a_put_waits_and_its_error_names_the_call(rt):
    with rt.client().workspace() as workspace:
        with pytest.raises(toolcell.WorkspaceError, match="PENDING_APPROVAL") as raised:
            workspace.put("json.py", b"planted")
        call_id = raised.value.call.call_id
        assert f"workspace_put call {call_id}" in str(raised.value)
        carrying = workspace.call("workspace_list", {"path": "."}, files={"json.py": b"planted"})
        assert carrying.outcome == "PENDING_APPROVAL"
        assert workspace.list() == []
        approve(rt, call_id, wait=True)
        assert workspace.get("json.py") == b"planted"
        workspace.remove("json.py")  # Its grant waives the approval.
        assert workspace.list() == []


@pytest.mark.parametrize(
    ("end_user", "outcome"), [("guest", "PENDING_APPROVAL"), ("staff", "OK"), ("lead", "OK")]
)
def test_only_a_rule_that_ignores_the_arguments_covers_the_files(rt, end_user, outcome):
    client = rt.client(end_user=end_user)
    with client.workspace(tool="run_shell") as workspace:
        assert workspace.call("workspace_put", {}, files={"a": b"1"}).outcome == outcome


def test_an_agents_files_are_withdrawn_with_the_cause_and_the_remedy(rt):
    async def give(workspace_id):
        async with rt.async_client() as client:
            await put_files(client, workspace_id, LocalFiles({"a": b"1"}))

    with rt.client().workspace() as workspace, pytest.raises(toolcell.WorkspaceError) as raised:
        asyncio.run(give(workspace.id))
    assert raised.value.call.outcome == "CANCELLED"
    assert raised.value.call.call_id in str(raised.value)
    assert "[grants.workspace_put]" in str(raised.value)
