"""The editing tools in the workspace of a tool that always needs approval."""

import pytest

from tests.harness import Site, serving

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

CONFIG = """
[sandbox]
warm = 0
[images]
coding = true
[grants.run_python]
requires_approval = true
"""


def test_writing_waits_there_but_not_in_another_tools_workspace(tmp_path):
    build = Site(tmp_path, CONFIG).cli("build", timeout=800)
    assert build.returncode == 0, build.stderr
    with serving(tmp_path, None) as rt:
        client = rt.client()
        may_wait = {tool.name for tool in client.list_tools() if tool.may_need_approval}
        assert may_wait == {"run_python", "write_file", "edit_file"}
        for tool, outcome in (("run_python", "PENDING_APPROVAL"), ("run_shell", "OK")):
            with client.workspace(tool) as workspace:
                write = {"path": "a", "content": "1"}
                assert workspace.call("write_file", write).outcome == outcome
                edit = {"path": "a", "old_string": "1", "new_string": "2"}
                assert workspace.call("edit_file", edit).outcome == outcome
                assert workspace.call("view_file", {"path": "."}).outcome == "OK"
