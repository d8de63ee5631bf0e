"""Which version of a tool is served, and to whom, while its author changes it."""

import shutil
import tomllib

import pytest

from tests import actions
from tests.actions import refusal, token_for, tool_names
from tests.calls.tools import write_tool
from tests.harness import Site, eventually, serving

CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 0
roles.app.tools = ["crm_*", "by_name"]
callers.svc.role = "app"
"""
WAITS = "requires_approval: true"
CARD = "string card = 2 [(toolcell.v1.sensitive) = true];"


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    (folder / "tools").mkdir()
    with serving(folder, CONFIG) as rt:
        yield rt


def write(rt, name, says="1", **options):
    return write_tool(rt.folder, name, f"return {{'text': {says!r}}}", **options)


def settled(rt):
    """The status once the runtime has read its files as they are now."""
    rt.status()  # This one may have joined a reload that began earlier.
    status = rt.status()
    assert not status.config_problem
    return status


def run(rt, *command):
    done = rt.cli(*command)
    assert done.returncode == 0, done.stderr
    settled(rt)
    return done.stdout


def reconfigure(rt, old="", new=""):
    text = rt.config.read_text()
    assert old in text
    rt.configure(text.replace(old, new) if old else text + new)
    return settled(rt)


def answer(rt, tool):
    settled(rt)
    call = rt.client().call(tool)
    return call.result["text"] if call.outcome == "OK" else call.outcome


def approve(rt, call_id):
    actions.approve(rt, call_id, wait=True)
    return rt.client().get_call(call_id)


def test_the_accepted_version_serves_until_the_next_and_can_be_brought_back(rt):
    folder = write(rt, "pay")
    run(rt, "accept", "pay", "--yes")
    assert "no earlier accepted version" in rt.cli("rollback", "pay").stderr

    write(rt, "pay", "2")
    assert answer(rt, "pay") == "1"
    assert "toolcell accept pay" in run(rt, "status")
    (folder / "pay.proto").write_text('syntax = "proto3"; serv')
    assert answer(rt, "pay") == "1"
    shutil.rmtree(folder)
    rt.stop()
    rt.start()
    assert answer(rt, "pay") == "1"

    write(rt, "pay", "2", fields=CARD)
    run(rt, "accept", "pay", "--yes")
    assert answer(rt, "pay") == "2" and "pay" not in settled(rt).notices
    declined = rt.cli("rollback", "pay", input="n\n")
    assert "drops the sensitive mark of request.card" in declined.stdout
    assert answer(rt, "pay") == "2"
    run(rt, "rollback", "pay", "--yes")
    assert answer(rt, "pay") == "1"
    assert rt.cli("rollback", "pay").returncode == 0
    assert rt.client().call("pay").result == {"text": "2"}  # With no wait for a reload.
    assert answer(rt, "pay") == "2"


def test_a_version_that_its_grant_does_not_cover_cannot_displace_the_one_in_service(rt):
    write(rt, "greedy")
    run(rt, "accept", "greedy", "--yes")
    write(rt, "greedy", "2", options='needs: {hosts: "example.com:443"}')
    refused = rt.cli("accept", "greedy", "--yes")
    assert refused.returncode == 1 and 'hosts = ["example.com:443"]' in refused.stderr
    assert answer(rt, "greedy") == "1"


def test_an_edited_copy_is_not_run_and_accepting_mends_it(rt):
    write(rt, "copied", "genuine")
    run(rt, "accept", "copied", "--yes")
    for handler in rt.home.glob("accepted/copies/*/tool/handler.py"):
        handler.write_text(handler.read_text().replace("genuine", "forged"))
    write(rt, "copied", "next")
    assert answer(rt, "copied") == "UNKNOWN_TOOL"
    write(rt, "copied", "genuine")
    run(rt, "accept", "copied")
    write(rt, "copied", "next")
    assert answer(rt, "copied") == "genuine"


def test_a_replica_keeps_its_own_copy_and_stops_when_the_folder_is_unlisted(tmp_path):
    first = Site(tmp_path, CONFIG)
    write(first, "pay")
    assert first.cli("accept", "pay", "--yes").returncode == 0
    assert tomllib.loads(first.config.read_text())["grants"]["pay"]["pin"]["image"] == "base"
    with serving(tmp_path, None, home=tmp_path / "second") as replica:
        write(first, "pay", "2")
        assert answer(replica, "pay") == "1"
        (tmp_path / "others").mkdir()
        replica.configure(replica.config.read_text().replace('["tools"]', '["others"]'))
        eventually(lambda: "pay" not in tool_names(replica.client()))


def test_a_pattern_reaches_only_tools_that_the_operator_has_reviewed(rt):
    svc = rt.client(token=token_for(rt, "svc"))
    for name in ("crm_wipe", "crm_own", "by_name"):
        write(rt, name)
    assert "toolcell accept crm_wipe" in settled(rt).notices["crm_wipe"]
    assert tool_names(svc) == {"by_name"}
    assert svc.call("crm_wipe").outcome == "UNKNOWN_TOOL"
    assert answer(rt, "crm_wipe") == "1"

    reconfigure(rt, new="\n[grants.crm_own]\npin = false\n")
    assert tool_names(svc) == {"by_name", "crm_own"}
    run(rt, "accept", "crm_wipe", "--yes")
    assert svc.call("crm_wipe").outcome == "OK"


def test_dropping_an_approval_needs_the_operators_yes(rt):
    write(rt, "wire", options=WAITS)
    assert answer(rt, "wire") == "PENDING_APPROVAL"
    write(rt, "wire")
    assert answer(rt, "wire") == "PENDING_APPROVAL"
    rt.stop()
    rt.start()
    assert answer(rt, "wire") == "PENDING_APPROVAL"
    assert "toolcell accept wire" in settled(rt).notices["wire"]
    assert "does not ask for approval" in run(rt, "accept", "wire", "--yes")
    assert answer(rt, "wire") == "1"


def test_a_disabled_tool_does_not_come_back_under_another_name(rt):
    for name in ("leaky", "harmless"):
        write(rt, name)
    settled(rt)
    run(rt, "disable", "tool", "leaky")
    with rt.store() as store:
        remembered = "SELECT 1 FROM state WHERE kind = 'guarded_tool' AND name = 'leaky'"
        eventually(lambda: store.execute(remembered).fetchall())
    for name in ("leaky", "harmless"):
        proto = rt.folder / "tools" / name / f"{name}.proto"
        proto.write_text(proto.read_text().replace(f'name: "{name}"', f'name: "{name}2"'))
    assert (answer(rt, "leaky2"), answer(rt, "harmless2")) == ("UNKNOWN_TOOL", "1")
    run(rt, "accept", "leaky2", "--yes")
    assert answer(rt, "leaky2") == "1"


def test_a_secret_kept_in_a_tools_folder_is_not_sent_with_its_code(rt):
    folder = write(rt, "holder")
    (folder / "key.txt").write_text("a-long-enough-secret")
    status = reconfigure(rt, new='\n[secrets.key]\nfile = "tools/holder/key.txt"\n')
    assert "Move it out" in status.problems["holder"]
    shutil.move(folder / "key.txt", rt.folder)
    reconfigure(rt, "tools/holder/key.txt", "key.txt")
    assert answer(rt, "holder") == "1"


def test_a_changed_limit_keeps_a_waiting_call_and_the_record_says_what_ran(rt):
    write(rt, "slow", options=WAITS)
    reconfigure(rt, new="\n[grants.slow]\npin = false\nlimits.time_seconds = 41\n")
    call_id = rt.client().call("slow").call_id
    status = reconfigure(rt, "time_seconds = 41", "time_seconds = 42\nretries = 1")
    assert approve(rt, call_id).result == {"text": "1"}
    [version] = [tool.version for tool in status.tools if tool.name == "slow"]
    shown = run(rt, "audit", "show", call_id)
    assert version in shown and '"time_seconds": 42' in shown


def test_a_waiting_call_outlasts_a_broken_folder_but_not_other_code_or_removal(rt):
    folder = write(rt, "fickle", options=WAITS)
    settled(rt)
    client = rt.client()
    kept, changed = (client.call("fickle").call_id for _ in range(2))
    (folder / "fickle.proto").write_text("half")
    settled(rt)
    assert refusal(lambda: approve(rt, kept)) == "TOOL_NOT_SERVED"
    write(rt, "fickle", options=WAITS)
    settled(rt)
    assert approve(rt, kept).outcome == "OK"

    write(rt, "fickle", "2", options=WAITS)
    settled(rt)
    ended = approve(rt, changed)
    assert ended.outcome == "DENIED" and "asked for approval (code)" in ended.error
    removed = client.call("fickle").call_id
    shutil.rmtree(folder)
    settled(rt)
    assert client.get_call(removed).outcome == "PENDING_APPROVAL"
    ended = approve(rt, removed)
    assert ended.outcome == "DENIED" and "no longer served" in ended.error


def test_a_fallback_that_is_not_served_is_reported(rt):
    write(rt, "flaky")
    status = reconfigure(rt, new='\n[grants.flaky]\npin = false\nfallback = "calculat"\n')
    assert "fallback, calculat, is not served" in status.notices["flaky"]
    assert "flaky" not in reconfigure(rt, '"calculat"', '"calculate"').notices
