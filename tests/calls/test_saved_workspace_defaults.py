"""A busy caller keeps working, and a mistake that can be undone loses no files."""

import pytest

from tests.actions import new_token, refusal
from tests.calls.test_saved_workspaces import run, saved_ids
from tests.harness import eventually, serving
from tests.orchestrator.scripted import ScriptedModel, call
from tests.orchestrator.steps import told
from toolcell_orchestrator import Agent

WITHOUT_ADA = """
[sandbox]
warm = 0
[workspaces]
max_per_caller = 1
max_saved_per_caller = 2
[roles.coder]
tools = ["run_python"]
"""
CONFIG = WITHOUT_ADA + '[callers.ada]\nrole = "coder"\n'


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("defaults"), CONFIG) as site:
        yield site


@pytest.fixture
def me(rt):
    yield (client := rt.client())
    for workspace in client.list_workspaces():
        client.close_workspace(workspace.workspace_id)


def test_empty_workspaces_cause_no_refusal_and_only_the_newest_are_kept(me):
    (full := me.workspace()).put("n", b"1")
    empty = []
    for _ in range(4):
        empty.append(me.workspace())
        assert run(empty[-1], "print(1)").outcome == "OK"
    assert saved_ids(me) == [full.id, empty[1].id, empty[2].id]
    assert run(empty[2], "1").state_reset
    assert full.get("n") == b"1"


def test_an_agent_with_no_files_goes_on_without_a_workspace_and_tells_the_model(rt, me):
    def ask(conversation):
        with (
            ScriptedModel() as model,
            Agent("openai:m", base_url=model.url, address=rt.address) as agent,
        ):
            model.play([[call("run_python", code="print(open('n', 'w', 1).write('1'))")], "Done."])
            agent.run("Go.", conversation=conversation)
            return told(model)[0]

    assert "fresh sandbox" not in str(ask("first"))
    me.workspace().put("n", b"1")
    me.workspace().close()
    assert refusal(me.workspace) == "TOO_MUCH_SAVED"
    result = ask("second")
    assert result["stdout"] == "1\n" and "fresh sandbox" in result["notes"][-1]


def test_suspending_a_token_saves_its_running_workspace_and_revoking_deletes_it(rt):
    def listed():
        return rt.operator().list_workspaces(all=True)

    secret, token_id, revoke = new_token(rt, "ada")
    (workspace := rt.client(token=secret).workspace()).put("n", b"1")
    rt.configure(WITHOUT_ADA)
    eventually(lambda: any(each.saved_until_unix_nano for each in listed()))
    rt.configure(CONFIG)
    eventually(lambda: refusal(lambda: new_token(rt, "ada")) is None)
    newcomer = rt.client(token=new_token(rt, "ada")[0])
    assert "is suspended" in run(newcomer.workspace(id=workspace.id), "1").error
    assert rt.cli("tokens", "reinstate", token_id).returncode == 0
    assert workspace.get("n") == b"1"
    revoke()
    eventually(lambda: not listed())
