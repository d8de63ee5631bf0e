"""A wrong or older toolcell.toml, or a changed tool, destroys nothing and stops nothing else."""

import json

import pytest

from tests.actions import approve, new_token, refusal, token_for, tool_names
from tests.harness import serving
from tests.policy.shop import PROTO, write_shop
from toolcell import RpcError

OLDER = """
tool_folders = ["shop"]
sandbox.warm = 0
roles.app.tools = ["wire"]
callers.stayer.role = "app"
"""
CONFIG = OLDER + 'callers.svc.role = "app"\n'
RULE = """
[[rules]]
name = "review"
tools = ["{tools}"]
when = "args.amount > {amount}"
effect = "require_approval"
"""


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recoverable")
    write_shop(folder)
    with serving(folder, CONFIG) as rt:
        yield rt


def reload(rt, text):
    rt.configure(text)
    rt.status()  # This may join a look at the files that began before the change.
    assert not rt.status().config_problem


def wire(rt, token):
    call = rt.client(token=token).call("wire", {"amount": 5})
    assert call.outcome == "PENDING_APPROVAL"
    return call.call_id


def approved(rt, token, call_id):
    approve(rt, call_id, wait=True)
    return rt.client(token=token).get_call(call_id).outcome


def test_a_removed_callers_token_and_waiting_call_come_back_only_by_command(rt):
    (token, token_id, _), (_, other_id, _) = new_token(rt, "svc"), new_token(rt, "stayer")
    call_id = wire(rt, token)
    reload(rt, OLDER)
    assert "There is no caller 'svc'" in rt.cli("tokens", "reinstate", token_id).stderr
    reload(rt, CONFIG)

    rows = json.loads(rt.cli("tokens", "list", "--json").stdout)
    suspended = {row["token_id"] for row in rows if row["suspended"]}
    assert token_id in suspended and other_id not in suspended
    assert refusal(rt.client(token=token).list_tools) == "BAD_CREDENTIAL"
    assert refusal(lambda: approve(rt, call_id)) == "TOKEN_SUSPENDED"

    assert rt.cli("tokens", "reinstate", token_id).returncode == 0
    assert approved(rt, token, call_id) == "OK"


def test_a_replica_that_starts_with_an_older_file_ends_no_token_or_call(rt, tmp_path):
    token = token_for(rt, "svc")
    call_id = wire(rt, token)
    older = OLDER.replace('"shop"', f'"{rt.folder}/shop"')
    with serving(tmp_path, older + f'store.url = "sqlite:///{rt.home}/toolcell.db"'):
        token_for(rt, "stayer")  # A write makes the first replica read the shared state again.
    assert approved(rt, token, call_id) == "OK"


def test_a_call_to_a_tool_that_is_not_accepted_yet_waits_and_check_reports_the_tool(rt):
    token = token_for(rt, "svc")
    call_id = wire(rt, token)
    by_pattern = CONFIG.replace('["wire"]', '["wi*"]')
    reload(rt, by_pattern)
    assert "toolcell accept wire" in rt.cli("check").stdout
    with pytest.raises(RpcError, match=r"still waits\. Run `toolcell accept wire`"):
        approve(rt, call_id)

    reload(rt, by_pattern + "grants.wire.pin = false")
    assert "toolcell accept wire" not in rt.cli("check").stdout
    assert approved(rt, token, call_id) == "OK"
    reload(rt, CONFIG)


def test_revoke_counts_the_calls_that_it_ends_and_names_rotate(rt):
    (token, token_id, _), other = new_token(rt, "svc"), token_for(rt, "svc")
    ended, kept = wire(rt, token), wire(rt, other)
    said = rt.cli("tokens", "revoke", token_id).stderr
    assert "0 running, 1 waiting" in said and "toolcell tokens rotate" in said
    assert rt.client(token=other).wait_call(ended).outcome == "DENIED"
    assert approved(rt, other, kept) == "OK"


@pytest.mark.parametrize("tools", ["refund", "*"])
def test_a_tool_that_no_longer_fits_a_rule_is_withheld_at_a_start(tmp_path, tools):
    shop = write_shop(tmp_path)
    with serving(tmp_path, OLDER + RULE.format(tools=tools, amount=50)) as rt:
        assert "refund" in tool_names(rt.client())
        rt.stop()
        (shop / "shop.proto").write_text(PROTO.replace("amount", "cents"))
        rt.start()
        assert "The rule review does not fit refund" in rt.status().problems["refund"]
        assert tool_names(rt.client()) & {"refund", "calculate"} == {"calculate"}
        rt.stop()

        rt.configure(OLDER + RULE.format(tools=tools, amount=60))
        assert "The rule review does not fit" in rt.cli("serve", timeout=60).stderr
