"""End users on a live runtime: one person in any spelling, and nothing gained by naming nobody."""

import json

import pytest

from tests.actions import refusal, token_for
from tests.harness import serving
from tests.policy.shop import write_shop

CONFIG = """
tool_folders = ["shop"]
sandbox.warm = 0
grants.refund.pin = false

[roles]
app = { tools = ["refund", "calculate", "run_python"] }
batch = { tools = ["refund"], end_user_required = false }
customer = { tools = ["calculate"] }

[callers]
svc.role = "app"
nightly.role = "batch"

[end_users]
"josé@example.com" = "app"
"user-2@example.com" = "app"
"*" = "customer"

[[rules]]
name = "barred"
tools = ["refund"]
when = "caller.end_user == 'user-2@example.com'"
effect = "deny"
"""
JOSE, JOSE_AGAIN = "José@example.com", "JOSE\u0301@example.com"


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("end_users")
    write_shop(folder)
    with serving(folder, CONFIG) as rt:
        rt.token = token_for(rt, "svc")
        yield rt


def acting_for(rt, end_user):
    return rt.client(token=rt.token, end_user=end_user)


def test_spellings_share_a_request_id_and_its_call(rt):
    first = acting_for(rt, JOSE).call("refund", {"amount": 1}, request_id="same")
    again = acting_for(rt, JOSE_AGAIN)
    assert first.outcome == "OK"
    assert again.call("refund", {"amount": 1}, request_id="same").call_id == first.call_id
    assert again.get_call(first.call_id) == first
    assert again.call("refund", {"amount": 1}, request_id="other").call_id != first.call_id
    for stranger in ("jose@example.com", None):
        assert refusal(lambda name=stranger: acting_for(rt, name).get_call(first.call_id))


def test_spellings_share_a_workspace_and_the_tool_gets_the_name_as_spelt(rt):
    code = {"code": "import toolcell_tool; print(ascii(toolcell_tool.current_call().end_user))"}
    workspace = acting_for(rt, JOSE).open_workspace()
    again, other = (
        acting_for(rt, name).call("run_python", code, workspace=workspace)
        for name in (JOSE_AGAIN, "user-2@example.com")
    )
    assert (again.outcome, other.outcome) == ("OK", "TOOL_ERROR")
    assert ascii(JOSE_AGAIN).encode() in again.stdout


def test_a_rule_and_a_filter_find_any_spelling_and_the_record_keeps_it(rt):
    call = acting_for(rt, "User-2@example.com").call("refund", {"amount": 1})
    assert call.outcome == "DENIED"
    assert acting_for(rt, JOSE).call("refund", {"amount": 1}).outcome == "OK"
    listed = rt.cli(
        "audit", "list", "--end-user", "USER-2@example.com", "--tool", "refund", "--json"
    )
    [record] = json.loads(listed.stdout)
    assert record["intent"]["call_id"] == call.call_id
    assert record["intent"]["end_user"] == "User-2@example.com"


def test_naming_nobody_gives_only_an_unlisted_users_tools(rt):
    nobody = acting_for(rt, None)
    refused = nobody.call("refund", {"amount": 1})
    assert refused.outcome == "UNKNOWN_TOOL"
    assert "`end_user_required = false` to [roles.app]" in refused.error
    own = nobody.call("calculate", {"expression": "1+1"})
    assert own.outcome == "OK" and nobody.get_call(own.call_id) == own
    assert rt.client(token=token_for(rt, "nightly")).call("refund", {"amount": 1}).outcome == "OK"
