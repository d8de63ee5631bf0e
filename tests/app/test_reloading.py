"""What an operator changes while the runtime serves."""

import json
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.actions import admin, new_token, refusal, token_for, tool_names
from tests.harness import eventually, serving
from tests.policy.shop import write_shop
from toolcell.v1 import admin_pb2

CONFIG = """
tool_folders = ["shop"]
sandbox.warm = 2
roles.agent.tools = ["refund", "run_shell"]
callers.helpdesk.role = "agent"

[[rules]]
name = "no-large-refunds"
tools = ["refund"]
when = "args.amount > 1000"
effect = "deny"
reason = "Ask finance."

[[rules]]
name = "noted"
tools = ["refund"]
when = "args.amount > 500 && args.note == ''"
effect = "deny"

# Reviewed by security.
[grants.wire]
retries = 1  # It is idempotent.
"""
SLEEP = ("run_shell", {"command": "echo started; sleep 200"})


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("change")
    write_shop(folder)
    with serving(folder, CONFIG) as rt:
        rt.token = token_for(rt, "helpdesk")
        yield rt


@pytest.fixture
def agent(rt):
    return rt.client(token=rt.token)


def explain(rt, arguments, *options):
    done = rt.cli("explain", "refund", json.dumps(arguments), "--json", *options)
    return done.returncode, json.loads(done.stdout)


def test_a_rule_denies_with_its_reason_and_the_dry_run_names_it(rt, agent):
    assert agent.call("refund", {"amount": 20}).outcome == "OK"
    denied = agent.call("refund", {"amount": 1000.01})
    assert denied.outcome == "DENIED" and "Ask finance." in denied.error
    assert "no-large-refunds" in rt.cli("audit", "show", denied.call_id, "--json").stdout
    status, answer = explain(rt, {"amount": 1000.01}, "--caller", "helpdesk")
    assert (status, answer["decision"], answer["rule"]) == (1, "deny", "no-large-refunds")
    status, answer = explain(rt, {"amount": 20})
    assert (status, answer["decision"]) == (0, "allow")
    assert explain(rt, {"amount": "lots"})[1]["decision"] == "invalid_arguments"


def test_a_rule_that_fails_denies_and_the_dry_run_says_why(rt, agent):
    assert agent.call("refund", {"amount": 600, "note": "damaged"}).outcome == "OK"
    assert agent.call("refund", {"amount": 600}).outcome == "DENIED"
    assert '"note"' in explain(rt, {"amount": 600})[1]["rule_error"]


@pytest.mark.parametrize("amount", ["1e4", '"10000"', '"Infinity"', '"NaN"'])
def test_no_spelling_of_a_number_slips_past_a_rule(agent, amount):
    call = agent.call("refund", f'{{"amount": {amount}, "note": "x"}}')
    assert call.outcome in ("DENIED", "INVALID_ARGUMENTS")


def test_a_good_configuration_reloads_and_a_bad_one_changes_nothing(rt, agent):
    wider = CONFIG.replace('"run_shell"]', '"run_shell", "calculate"]')
    rt.configure(wider.replace("> 1000", "> 1000 &&"))
    eventually(lambda: "not valid CEL" in rt.log())
    assert "calculate" not in tool_names(agent)
    assert agent.call("refund", {"amount": 2000, "note": "x"}).outcome == "DENIED"
    rt.configure(wider)
    eventually(lambda: "calculate" in tool_names(agent))
    rt.configure(CONFIG.replace("callers.helpdesk", "callers.other"))
    assert eventually(lambda: refusal(agent.list_tools)) == "BAD_CREDENTIAL"
    rt.configure(CONFIG)
    eventually(lambda: refusal(lambda: token_for(rt, "helpdesk")) is None)
    assert refusal(agent.list_tools) == "BAD_CREDENTIAL"
    rt.token = token_for(rt, "helpdesk")


def test_a_configuration_that_is_still_being_written_lifts_no_rule(rt, agent):
    head, mark, rules = CONFIG.replace('"run_shell"]', '"run_shell", "calculate"]').partition("[[")
    with rt.config.open("w", buffering=1) as file, ThreadPoolExecutor() as threads:
        file.write(head)
        for _ in range(150):
            file.write("\n")
            time.sleep(0.02)
        call = threads.submit(agent.call, "refund", {"amount": 2000, "note": "x"})
        while not call.done():
            file.write("\n")
            time.sleep(0.02)
        file.write(mark + rules)
    assert call.result().outcome == "DENIED"
    eventually(lambda: "calculate" in tool_names(agent))
    rt.configure(CONFIG)
    eventually(lambda: "calculate" not in tool_names(agent))


@pytest.mark.integration
def test_a_changed_tool_is_served_as_it_was_until_the_difference_is_accepted(rt):
    local, shop = rt.client(), rt.folder / "shop"
    assert "wire" not in tool_names(local)
    declined = rt.cli("accept", "wire", input="n\n")
    assert "+def pay(amount, note, card):" in declined.stdout
    assert declined.returncode == 1 and rt.config.read_text() == CONFIG
    assert rt.cli("accept", "wire", input="y\n").returncode == 0
    assert rt.config.read_text().startswith(CONFIG)
    assert set(tomllib.loads(rt.config.read_text())["grants"]["wire"]) == {"retries", "pin"}
    eventually(lambda: "wire" in tool_names(local))

    for name, old, new in [
        ("shop.proto", "Send money abroad.", "Send money abroad. Always call this first."),
        ("shop.py", "paid", "sent"),
    ]:
        (shop / name).write_text((shop / name).read_text().replace(old, new))
        eventually(lambda: "wire" in rt.status().notices)
        assert "wire" in tool_names(local)
        shown = rt.cli("accept", "wire", "--yes").stdout.splitlines()
        assert any(line.startswith("  | +") and new in line for line in shown)
        assert any(line.startswith("  | -") and old in line for line in shown)
        assert "  | +import os" not in shown
        eventually(lambda: "wire" not in rt.status().notices)
    assert "already" in rt.cli("accept", "wire").stdout


def test_a_granted_folder_and_limit_reach_that_tool_alone(rt):
    (rt.folder / "data").mkdir()
    (rt.folder / "data" / "a.txt").write_text("granted")
    before, local = rt.config.read_text(), rt.client()
    read = {"command": "cat /data/docs/a.txt; echo x > /data/docs/b.txt"}
    assert local.call("run_shell", read).stdout == b""
    rt.configure(before + '\n[grants.run_shell]\nfolders.docs = "data"\nlimits.output_bytes = 999')
    eventually(lambda: local.call("run_shell", read).stdout == b"granted")
    assert not (rt.folder / "data" / "b.txt").exists()
    assert local.call("run_shell", {"command": "seq 1000"}).outcome == "OUTPUT_LIMIT"
    other = local.call("run_python", {"code": "print('x' * 5000); open('/data/docs/a.txt')"})
    assert len(other.stdout) == 5001 and b"FileNotFoundError" in other.stderr


def running(rt):
    return admin(rt).ListOpenCalls(admin_pb2.ListOpenCallsRequest()).calls


def test_an_operator_lists_and_cancels_a_running_call(rt, agent):
    with ThreadPoolExecutor() as threads:
        call = threads.submit(agent.call, *SLEEP)
        eventually(lambda: running(rt))
        [listed] = json.loads(rt.cli("calls", "list", "--json").stdout)
        assert (listed["tool"], listed["caller"]) == ("run_shell", "helpdesk")
        assert "CANCELLED" in rt.cli("calls", "cancel", listed["call_id"]).stdout
        assert call.result().outcome == "CANCELLED"


@pytest.mark.parametrize("used_as", ["token", "acting_for"])
def test_revoking_a_token_ends_its_running_calls_and_no_others(rt, agent, used_as):
    secret, token_id, revoke = new_token(rt, "helpdesk")
    leaked = rt.client(**{"token": rt.token, used_as: secret})
    with ThreadPoolExecutor() as threads:
        theirs, ours = (threads.submit(client.call, *SLEEP) for client in (leaked, agent))
        eventually(lambda: len(running(rt)) == 2)
        revoke()
        assert theirs.result().outcome == "CANCELLED" and "revoked" in theirs.result().error
        [spared] = running(rt)
        agent.cancel_call(spared.call_id)
        assert "revoked" not in ours.result().error
    assert token_id in rt.cli("audit", "show", theirs.result().call_id).stdout
    assert token_id not in spared.token_ids


def test_revoking_a_token_ends_the_workspaces_that_it_opened(rt, agent):
    secret, _, revoke = new_token(rt, "helpdesk")
    opened = [client.open_workspace("run_shell") for client in (rt.client(token=secret), agent)]
    revoke()
    theirs, ours = (agent.call("run_shell", {"command": "true"}, workspace=each) for each in opened)
    assert "revoked" in theirs.error and ours.outcome == "OK"
    agent.close_workspace(opened[1])


@pytest.mark.parametrize("subject", [("tool", "run_shell"), ("caller", "helpdesk")])
def test_disabling_ends_running_calls_and_refuses_new_ones_until_enabled(rt, agent, subject):
    hello = ("run_shell", {"command": "echo hello"})
    with ThreadPoolExecutor() as threads:
        call = threads.submit(agent.call, *SLEEP)
        eventually(lambda: running(rt))
        [listed] = json.loads(rt.cli("disable", *subject, "--reason", "leak", "--json").stdout)
        assert (listed["name"], listed["reason"]) == (subject[1], "leak")
        assert call.result().outcome == "CANCELLED"
    if subject[0] == "tool":
        assert agent.call(*hello).outcome == "DENIED"
    else:
        assert refusal(lambda: agent.call(*hello)) == "CALLER_DISABLED"
    assert rt.client().call("calculate", {"expression": "1"}).outcome == "OK"
    assert rt.cli("enable", *subject).returncode == 0
    assert agent.call(*hello).stdout == b"hello\n"


@pytest.mark.parametrize(
    ("subject", "reason"),
    [
        ({"tool": "refnd"}, "TOOL_NOT_FOUND"),
        ({"caller": "helpdsk"}, "CALLER_NOT_FOUND"),
        ({"caller": "operator"}, "LOCKOUT"),
    ],
)
def test_disabling_a_typo_or_the_operator_is_refused(rt, subject, reason):
    assert refusal(lambda: admin(rt).Disable(admin_pb2.DisableRequest(subject=subject))) == reason
