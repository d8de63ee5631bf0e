"""Workspaces that outlast their sandboxes, and snapshots, on real runtimes."""

import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

import toolcell
from tests.actions import new_token, refusal
from tests.harness import eventually, serving

CONFIG = """
[sandbox]
warm = 1
[limits]
memory_mib = 128
[store]
lease_seconds = 3
[roles.coder]
tools = ["run_python"]
[callers.ada]
role = "coder"
[workspaces]
max_per_caller = 2
max_saved_mib = 2
max_snapshots = 2
"""


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("saved"), CONFIG) as site:
        yield site


@pytest.fixture
def me(rt, request):
    """A client with an end user of its own, whose workspaces are closed afterwards."""
    yield (client := rt.client(end_user=request.node.name))
    for workspace in client.list_workspaces():
        client.close_workspace(workspace.workspace_id)


def run(workspace, code):
    return workspace.call("run_python", {"code": code})


def saved_ids(client):
    return [each.workspace_id for each in client.list_workspaces() if each.saved_until_unix_nano]


def push_out(client):
    """Makes the caller's idle workspaces give way."""
    with client.workspace(), client.workspace():
        pass


def reconfigure(rt, client, config):
    def version():
        return next(tool.version for tool in client.list_tools() if tool.name == "run_python")

    before = version()
    rt.configure(config)
    eventually(lambda: version() != before)


def test_idle_workspaces_make_room_and_come_back_with_their_files(me):
    first = me.workspace()
    code = "import os; x = 1; os.mkdir('empty'); os.symlink('run', 'link')"
    assert run(first, code).outcome == "OK"
    first.put("run", b"#!/bin/sh\n", executable=True)
    others = [me.workspace(), me.workspace()]
    assert saved_ids(me) == [first.id]
    assert [each.workspace_id for each in me.list_workspaces()] == [w.id for w in (first, *others)]

    back = run(first, "import os; print(os.listdir('empty'), os.access('link', os.X_OK)); x")
    assert (back.stdout, back.state_reset) == (b"[] True\n", True)
    assert "Variables were reset" in back.notes[0] and len(back.notes) == 1
    assert b"NameError" in back.stderr and not run(first, "1").state_reset
    assert saved_ids(me) == [others[0].id]
    for workspace in (first, others[0]):
        workspace.close()
        assert run(workspace, "1").workspace_ended
    assert saved_ids(me) == []


def test_more_conversations_than_sandboxes_each_keep_their_own_files(me):
    def converse(name):
        workspace = me.workspace()
        for _ in range(3):
            run(workspace, f"_ = open('log', 'ab', 0).write(b'{name}')")
        return workspace.get("log")

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(converse, "abcd")) == [b"aaa", b"bbb", b"ccc", b"ddd"]


def test_busy_workspaces_do_not_give_way(rt, me):
    sleep = {"code": "import time; print(1, flush=True); time.sleep(60)"}
    streams = [me.workspace().stream("run_python", sleep) for _ in range(2)]
    busy, *_ = [next(stream) for stream in streams for _ in ("its id", "its output")]
    with ThreadPoolExecutor() as threads:
        opening = threads.submit(me.workspace)
        assert not wait([opening], timeout=0.5).done
        rt.configure(f"{CONFIG}[queue]\nmax_wait_seconds = 0.1\n")
        assert refusal(opening.result) == "TOO_MANY_WORKSPACES"
    rt.configure(CONFIG)
    rt.status()  # This may join a look at the files that began before the change.
    assert not rt.status().config_problem
    me.cancel_call(busy.call_id)
    assert refusal(me.workspace) is None


def test_a_sandbox_that_dies_costs_only_what_was_not_saved(me):
    workspace = me.workspace()
    workspace.put("n", b"saved")
    push_out(me)
    sandbox = run(workspace, "open('n', 'wb', 0).write(b'later')").sandbox_id
    sleep = {"code": "import time; print(1, flush=True); time.sleep(60)"}
    events = workspace.stream("run_python", sleep)
    next(events), next(events)
    subprocess.run(["docker", "kill", sandbox], check=True, capture_output=True)
    *_, killed = events
    assert not killed.workspace_ended and "saved last" in killed.error
    back = run(workspace, "print(open('n').read())")
    assert back.stdout == b"saved\n" and "Later changes are lost" in back.notes[1]


def test_a_snapshot_starts_copies_that_go_their_own_ways(rt, me):
    with me.workspace() as original:
        original.put("n", b"1")
        run(original, "x = 6")
        snapshot = original.snapshot()
        assert run(original, "print(x)").stdout == b"6\n"
        original.put("n", b"2")
    with me.workspace(snapshot=snapshot) as one, me.workspace(snapshot=snapshot) as other:
        one.put("n", b"3")
        assert [each.snapshot_id for each in me.list_snapshots()] == [snapshot]
        assert refusal(lambda: me.workspace("run_shell", snapshot=snapshot)) == "MALFORMED_REQUEST"
        me.delete_snapshot(snapshot)
        assert (one.get("n"), other.get("n")) == (b"3", b"1")
    assert refusal(lambda: me.workspace(snapshot=snapshot)) == "SNAPSHOT_NOT_FOUND"


async def test_the_async_client_has_snapshots_too(rt):
    async with rt.async_client(end_user="async") as client:
        async with client.workspace() as original:
            await original.put("n", b"1")
            snapshot = await original.snapshot()
        async with client.workspace(snapshot=snapshot) as copy:
            assert await copy.get("n") == b"1"
        await client.delete_snapshot(snapshot)
        assert await client.list_snapshots() == []


def test_no_other_owner_can_name_a_saved_workspace_or_a_snapshot(rt, me):
    workspace = me.workspace()
    workspace.put("n", b"1")
    snapshot = workspace.snapshot()
    push_out(me)
    for other in (rt.client(end_user="else"), rt.client(token=new_token(rt, "ada")[0])):
        theirs = other.workspace(id=workspace.id)
        assert run(theirs, "1").error == run(other.workspace(id="no.such"), "1").error
        assert refusal(theirs.snapshot) == "WORKSPACE_NOT_FOUND"
        assert refusal(lambda: other.workspace(snapshot=snapshot)) == "SNAPSHOT_NOT_FOUND"  # noqa: B023
        assert other.list_workspaces() == other.list_snapshots() == []
        theirs.close()
        other.delete_snapshot(snapshot)
    assert workspace.get("n") == me.workspace(snapshot=snapshot).get("n") == b"1"


def test_too_many_snapshots_or_too_large_a_folder_is_refused_and_nothing_is_lost(me):
    workspace = me.workspace()
    snapshots = [workspace.snapshot(), workspace.snapshot()]
    with pytest.raises(toolcell.RpcError, match="max_snapshots"):
        workspace.snapshot()
    me.delete_snapshot(snapshots[0])
    workspace.put("big", bytes(3 << 20))
    with pytest.raises(toolcell.RpcError, match="max_saved_mib"):
        workspace.snapshot()
    push_out(me)
    kept = run(workspace, "import os; print(os.path.getsize('big') >> 20)")
    assert kept.stdout == b"3\n" and "max_saved_mib" in kept.notes[0]


def test_nothing_comes_back_once_its_token_is_revoked(rt):
    (secret, _, revoke), (later, *_) = new_token(rt, "ada"), new_token(rt, "ada")
    first, second = rt.client(token=secret), rt.client(token=later)
    workspace = second.workspace(id=first.open_workspace())
    snapshot = workspace.snapshot()
    push_out(second)
    assert run(workspace, "1").outcome == "OK"
    push_out(second)
    revoke()
    assert "token that opened it was revoked" in run(workspace, "1").error
    assert refusal(lambda: second.workspace(snapshot=snapshot)) == "SNAPSHOT_STALE"


def test_it_comes_back_under_other_limits_but_not_under_a_wider_grant(rt, me):
    workspace = me.workspace()
    workspace.put("n", b"1")
    snapshot = workspace.snapshot()
    reconfigure(rt, me, CONFIG + "[grants.run_python.limits]\nprocesses = 64\n")
    assert workspace.get("n") == b"1"
    reconfigure(rt, me, CONFIG + '[grants.run_python]\nhosts = ["example.test:443"]\n')
    assert "grant changed" in run(workspace, "1").error
    assert refusal(lambda: me.workspace(snapshot=snapshot)) == "SNAPSHOT_STALE"
    reconfigure(rt, me, CONFIG)
    assert workspace.get("n") == b"1"


def test_files_outlast_idleness_and_a_restart_and_a_full_caller_is_told(tmp_path):
    config = CONFIG + "idle_seconds = 2\nmax_saved_per_caller = 2\n"
    with serving(tmp_path, config) as site:
        client = site.client()
        (idle := client.workspace()).put("n", b"1")
        eventually(lambda: saved_ids(client))
        active = client.workspace()
        assert run(active, "open('n', 'w', 1).write('2\\n')").outcome == "OK"
        assert site.stop(signal.SIGTERM) == 0
        site.start()
        client = site.client()
        call = run(client.workspace(id=active.id), "print(open('n').read(), end='')")
        assert (call.stdout, call.state_reset, call.notes[1:]) == (b"2\n", True, [])
        assert client.workspace(id=idle.id).get("n") == b"1"
        assert refusal(client.workspace) == "TOO_MUCH_SAVED"
        client.close_workspace(idle.id)
        assert refusal(client.workspace) is None
    verified = site.cli("audit", "verify")
    assert verified.returncode == 0 and "files checked" in verified.stdout


@pytest.mark.integration
def test_it_runs_on_one_replica_at_a_time_even_if_that_one_freezes(tmp_path):
    config = CONFIG.replace("[store]", f'[store]\nurl = "sqlite:///{tmp_path}/shared.db"')
    with serving(tmp_path / "a", config) as a, serving(tmp_path / "b", config) as b:
        (opened := a.client().workspace()).put("n", b"1")
        push_out(a.client())
        through = [site.client().workspace(id=opened.id) for site in (a, b, a, b)]
        with ThreadPoolExecutor(4) as threads:
            calls = list(threads.map(lambda workspace: run(workspace, "1"), through))
        [sandbox] = {call.sandbox_id for call in calls}
        assert [call.outcome for call in calls] == ["OK"] * 4
        assert through[0].snapshot() and through[1].snapshot()

        holder, other = (a, b) if sandbox in a.containers() else (b, a)
        through[0].put("n", b"unsaved")
        with closing(sqlite3.connect(tmp_path / "shared.db", timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")  # So that it does not freeze with the store locked.
            holder.process.send_signal(signal.SIGSTOP)
            db.rollback()
        try:
            eventually(lambda: "let its lease expire" in other.log())
            taken = run(other.client().workspace(id=opened.id), "print(open('n').read())")
        finally:
            holder.process.send_signal(signal.SIGCONT)
        assert taken.stdout == b"1\n" and "Later changes are lost" in taken.notes[1]
        thawed = holder.client().workspace(id=opened.id)
        assert eventually(lambda: refusal(lambda: run(thawed, "1")) is None)
        assert run(thawed, "1").sandbox_id == taken.sandbox_id != sandbox
