"""What an operator changes counts for every call that has not started yet."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.actions import admin, refusal, tool_names
from tests.calls.conftest import PASSWORD
from tests.calls.test_resources import recorded
from tests.calls.tools import write_tool
from tests.harness import eventually, serving
from toolcell.v1 import admin_pb2, runtime_pb2_grpc
from toolcell.v1 import runtime_pb2 as api

CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 1
images.debian_mirror = "https://me:mirror-password@mirror.invalid/debian"
roles.agent.tools = {tools}
callers.helpdesk.role = "agent"
grants.unpinned.retries = 1
grants.echo.pin = false
grants.risky.pin = false
approvals.max_per_caller = 3
"""


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("change")
    write_tool(folder, "echo")
    write_tool(folder, "risky", options="requires_approval: true")
    write_tool(folder, "unpinned", fields=PASSWORD)
    with serving(folder, CONFIG.format(tools=["*"])) as runtime:
        yield runtime


def helpdesk(rt):
    made = admin(rt).CreateToken(admin_pb2.CreateTokenRequest(caller="helpdesk"))
    client = rt.client(token=made.secret)
    rt.configure(CONFIG.format(tools=["*"]))
    eventually(lambda: {"echo", "risky"} <= tool_names(client))
    return client, made.token.token_id


def call_after(client, change):
    """Open a stream, let the runtime admit it, make the change, and only then start the call."""

    def parts():
        yield api.ExecuteStreamRequest(request=api.ExecuteRequest(tool="echo"))
        for _ in range(32):  # More than flow control lets through unread.
            yield api.ExecuteStreamRequest(file={"path": "f", "data": bytes(1 << 20)})
        change()
        yield api.ExecuteStreamRequest(start=True)

    *_, last = client.service(runtime_pb2_grpc.ToolRuntimeStub).ExecuteStream(parts())
    return last.call


def test_a_stream_cannot_outlast_its_token(rt):
    client, token_id = helpdesk(rt)
    assert call_after(client, lambda: None).sandbox_id

    def revoke():
        admin(rt).RevokeToken(admin_pb2.RevokeTokenRequest(token_id=token_id))

    assert refusal(lambda: call_after(client, revoke)) == "BAD_CREDENTIAL"


def test_a_stream_cannot_outlast_its_role(rt):
    client, _ = helpdesk(rt)

    def narrow():
        rt.configure(CONFIG.format(tools=["calculate"]))
        eventually(lambda: "echo" not in tool_names(client))

    assert "There is no tool named 'echo'" in call_after(client, narrow).error


def test_the_call_that_causes_a_reload_is_held_to_the_new_role(rt):
    client, _ = helpdesk(rt)
    rt.configure(CONFIG.format(tools=["echo"]))
    write_tool(rt.folder, "added")
    assert client.call("added").outcome == "UNKNOWN_TOOL"
    assert eventually(lambda: rt.client().call("added").outcome == "OK")


def test_the_arguments_of_a_tool_that_is_not_served_are_redacted(rt):
    call = rt.client().call("unpinned", {"password": "hunter2hunter2"})
    assert "not served" in call.error
    assert "hunter2" not in recorded(rt, call.call_id)


def test_the_recorded_configuration_holds_no_password(rt):
    events = rt.cli("audit", "events", "--json").stdout
    assert "https://mirror.invalid/debian" in events
    assert "mirror-password" not in events


def test_only_so_many_calls_of_one_caller_wait_for_approval(rt):
    client = rt.client()

    def ask(request_id):
        return refusal(lambda: client.call("risky", request_id=request_id))

    with ThreadPoolExecutor(8) as threads:
        answers = dict(zip("abcdefgh", threads.map(ask, "abcdefgh"), strict=True))
    waiting = [name for name, answer in answers.items() if answer is None]
    refused = [name for name, answer in answers.items() if answer == "TOO_MANY_PENDING"]
    assert (len(waiting), len(refused)) == (3, 5)
    assert ask(waiting[0]) is None
    assert helpdesk(rt)[0].call("risky").outcome == "PENDING_APPROVAL"
    client.cancel_call(request_id=waiting[0])
    assert client.call("risky", request_id=refused[0]).outcome == "PENDING_APPROVAL"


def test_status_shows_a_pattern_that_guards_no_tool(rt):
    rule = '[[rules]]\nname = "typo"\ntools = ["ecko*"]\neffect = "deny"\n'
    rt.configure(CONFIG.format(tools=["*"]) + rule)
    assert "The rule typo" in eventually(lambda: rt.status().problems.get("ecko*"))


def test_a_configuration_that_becomes_empty_lifts_nothing(rt):
    client, _ = helpdesk(rt)
    rt.configure("")
    assert "has no settings" in eventually(lambda: rt.status().config_problem)
    assert client.call("echo").outcome == "OK"
