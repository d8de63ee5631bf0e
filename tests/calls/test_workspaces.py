import asyncio
import time

import grpc
import pytest

import toolcell
from tests.harness import eventually, serving


def run(client, workspace, code, **options):
    return client.call("run_python", {"code": code}, workspace=workspace, **options)


@pytest.fixture
def workspace(client):
    yield (opened := client.open_workspace())
    client.close_workspace(opened)


def test_variables_and_files_last_until_it_is_closed(site, client, workspace):
    first = run(client, workspace, "x = 6; open('f', 'w').write('7')")
    assert run(client, workspace, "print(x * int(open('f').read()))").stdout == b"42\n"
    assert run(client, None, "x").outcome == "TOOL_ERROR"
    client.close_workspace(workspace)
    gone = run(client, workspace, "x")
    assert (gone.limit, gone.sandbox_id) == ("workspace", "")
    assert "it was closed" in gone.error
    eventually(lambda: first.sandbox_id not in site.containers())


def test_a_failed_call_says_what_it_cost(client, workspace):
    assert run(client, workspace, "x = 1; 1 / 0").outcome == "TOOL_ERROR"
    late = run(client, workspace, "while True: pass", timeout=0.2)
    assert (late.outcome, late.workspace_ended, late.state_reset) == ("TIMEOUT", False, False)
    assert "files and variables were kept" in late.error
    assert run(client, workspace, "x").outcome == "OK"
    crashed = run(client, workspace, "import os; os._exit(3)")
    assert crashed.state_reset
    assert "variables were reset" in crashed.error


def test_nobody_else_can_use_or_close_it(site, client, workspace):
    other = site.client(end_user="someone")
    assert run(other, workspace, "1").limit == "workspace"
    other.close_workspace(workspace)
    assert run(client, workspace, "1").outcome == "OK"


def test_another_authors_tool_cannot_run_in_it(client, workspace):
    assert "opened for run_python" in client.call("echo", workspace=workspace).error


async def test_calls_in_it_take_turns(site, client, workspace):
    run(client, workspace, "n = 0")
    code = "import time; m = n; time.sleep(0.02); n = m + 1"
    async with site.async_client() as many:
        await asyncio.gather(*(run(many, workspace, code) for _ in range(10)))
    assert run(client, workspace, "print(n)").stdout == b"10\n"


def test_closing_it_cancels_the_call_in_it(client, workspace):
    code = "import time; print(1, flush=True); time.sleep(60)"
    events = client.stream("run_python", {"code": code}, workspace=workspace)
    next(events), next(events)
    client.close_workspace(workspace)
    assert list(events)[-1].outcome == "CANCELLED"


def test_without_saving_its_number_idle_time_and_lifetime_are_bounded(tmp_path):
    config = "[sandbox]\nwarm = 2\n[workspaces]\nidle_seconds = 6\nlifetime_seconds = 10\n"
    with serving(tmp_path, config + "max_per_caller = 2\nsaved_days = 0\n") as site:
        client = site.client()
        idle, busy = client.open_workspace(), client.open_workspace()
        with pytest.raises(toolcell.RpcError, match="max_per_caller") as raised:
            client.open_workspace()
        assert raised.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        while (call := run(client, busy, "1")).outcome == "OK":
            time.sleep(0.2)
        assert "lifetime of 10 s" in call.error
        assert "idle for 6 s" in run(client, idle, "1").error
        assert client.open_workspace()
