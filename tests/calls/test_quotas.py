"""Quotas on real runtimes: one on SQLite, and two replicas on PostgreSQL."""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx2
import mcp
import pytest

from tests.actions import approve, refusal, token_for
from tests.calls.tools import write_tool
from tests.harness import TOOLCELL, eventually, free_port, serving
from tests.identity.issuer import AUDIENCE, issuing
from tests.orchestrator.scripted import ScriptedModel, call
from tests.postgres import postgres
from tests.server.http_site import http_client, problem, serving_http
from tests.telemetry.test_console import running
from toolcell import RpcError
from toolcell.v1 import conversations_pb2, conversations_pb2_grpc, quotas_pb2, quotas_pb2_grpc
from toolcell_orchestrator import Agent
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.store import keys

QUOTAS = {
    "app": "",
    "single": "concurrent_calls = 1",
    "brief": "cpu_seconds_per_day = 0.3",
    "spent": "cpu_seconds_per_day = 1e-6",
    "background": "cpu_seconds_per_day = 1.5",
    "overlapping": "",
    "two_workspaces": "workspaces = 2",
    "small": "stored_mib = 1",
    "loud": "stored_mib = 1",
    "talkative": "stored_mib = 1",
    "watched": "",
    "leaving": "",
}
CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 1
grants.risky.pin = false
grants.echo.pin = false
grants.failing = {pin = false, retries = 1, fallback = "echo"}
roles.code.tools = ["*", "run_python", "run_shell", "run_script"]
roles.team.tools = ["calculate", "run_python"]
callers.first.role = "team"
callers.second.role = "team"
quotas.roles.team.concurrent_calls = 1
quotas.end_users."Zoë".concurrent_calls = 1
""" + "".join(
    f'callers.{name}.role = "code"\nquotas.callers.{name} = {{{quota}}}\n'
    for name, quota in QUOTAS.items()
)
SIGN_IN = f"""
roles.staff.tools = ["calculate", "run_python"]
quotas.roles.staff.each.concurrent_calls = 1
[[oidc]]
issuer = "{{}}"
audience = "{AUDIENCE}"
name_claim = "email"
roles.everyone = "staff"
"""
BURN = "import time\nend = time.process_time() + {}\nwhile time.process_time() < end: pass"
MARKUP = "<img src=x onerror=alert(1)>"


def write_tools(folder):
    write_tool(folder, "echo")
    write_tool(folder, "risky", options="requires_approval: true")
    write_tool(folder, "failing", 'raise ToolError("Busy.", transient=True)')
    return folder


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder, port = write_tools(tmp_path_factory.mktemp("quotas")), free_port()
    config = f"telemetry.prometheus_port = {port}\nworkspaces.max_per_caller = 1\n{CONFIG}"
    with issuing() as issuer, serving_http(folder, config + SIGN_IN.format(issuer.url)) as runtime:
        runtime.issuer = issuer
        runtime.metrics = lambda: (
            httpx2.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        )
        yield runtime


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    keys.make_missing(folder / "keys")
    with postgres() as server:
        config = f'store.url = "{server.create_database()}"\nstore.keys = "{folder}/keys"\n{CONFIG}'
        with (
            serving(write_tools(folder / "a"), config) as one,
            serving(write_tools(folder / "b"), config) as other,
        ):
            yield one, other


@pytest.fixture(
    params=[
        pytest.param("sqlite", marks=pytest.mark.command),
        pytest.param("postgres", marks=[pytest.mark.command, pytest.mark.postgres]),
    ]
)
def site(request):
    if request.param == "sqlite":
        return request.getfixturevalue("rt")
    return request.getfixturevalue("replicas")[0]


def client_of(rt, caller, **options):
    return rt.client(token=token_for(rt, caller), **options)


def add(client, **options):
    return client.call("calculate", {"expression": "1+1"}, **options)


def error_of(attempt):
    try:
        attempt()
    except RpcError as error:
        return error
    return None


def usage(client, *group_by, **wanted):
    request = quotas_pb2.GetUsageRequest(group_by=group_by, **wanted)
    return client.service(quotas_pb2_grpc.QuotasStub).GetUsage(request).rows


def standing(client):
    reply = client.service(quotas_pb2_grpc.QuotasStub).GetQuotas(quotas_pb2.GetQuotasRequest())
    return {row.name: row for row in reply.rows}


@contextmanager
def long_call(rt, client):
    """A call that is open until the block ends."""
    code, request_id = "import time; time.sleep(60)", os.urandom(8).hex()
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(client.call, "run_python", {"code": code}, request_id=request_id)
        eventually(lambda: ended.done() or rt.status().running)
        try:
            yield
        finally:
            client.cancel_call(request_id=request_id)
        assert ended.result().outcome == "CANCELLED"


def test_one_caller_is_refused_at_its_quota_while_another_is_served(site):
    limited, other = client_of(site, "single"), client_of(site, "app")
    with long_call(site, limited):
        error = error_of(lambda: add(limited, request_id="kept"))
        assert (error.code, error.reason) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "QUOTA_EXCEEDED")
        assert error.metadata == {"quota": "concurrent_calls", "scope": "caller"}
        assert error.retry_after == 1 and "when one of them ends" in str(error)
        assert add(other).outcome == "OK"
    assert add(limited, request_id="kept").outcome == "OK"


def test_a_role_shares_its_quota_and_an_end_user_has_one_across_callers_and_spellings(rt):
    with long_call(rt, client_of(rt, "first", end_user="zoë")):
        assert "The role team has 1 of the 1" in str(error_of(lambda: add(client_of(rt, "second"))))
        same = client_of(rt, "app", end_user="ZOË")
        assert error_of(lambda: add(same)).metadata["scope"] == "end_user"
        assert add(client_of(rt, "app", end_user="zoe")).outcome == "OK"


def test_each_person_who_signs_in_has_the_quota_of_their_role(rt):
    ana, wen = (rt.client(token=rt.issuer.token(name, "everyone")) for name in ("ana", "wen"))
    with long_call(rt, ana):
        assert refusal(lambda: add(ana)) == "QUOTA_EXCEEDED"
        assert add(wen).outcome == "OK"
        assert standing(wen)["staff"].concurrent_calls.used == 1
    assert [row.signed_in_as for row in usage(wen, "caller")] == ["wen@example.com"]
    assert standing(wen).keys() & {"ana@example.com", "wen@example.com"} == {"wen@example.com"}


def test_quotas_hold_across_replicas(replicas):
    one, other = replicas
    elsewhere = client_of(other, "single")
    with long_call(one, client_of(one, "single")):
        eventually(lambda: refusal(lambda: add(elsewhere)) == "QUOTA_EXCEEDED", interval=0.3)
    eventually(lambda: not refusal(lambda: add(elsewhere)), interval=0.3)

    elsewhere = client_of(other, "brief")
    assert add(elsewhere).outcome == "OK"
    assert client_of(one, "brief").call("run_python", {"code": BURN.format(0.3)}).outcome == "OK"
    eventually(lambda: standing(elsewhere)["brief"].cpu_seconds_per_day.used >= 0.3)
    assert error_of(lambda: add(elsewhere)).metadata["quota"] == "cpu_seconds_per_day"
    assert add(client_of(other, "app")).outcome == "OK"


def test_a_script_and_a_fallback_finish_within_the_quota_of_concurrent_calls(rt):
    assert client_of(rt, "single").call("failing", {"text": "hi"}).result == {"text": "hi"}
    inner = "import time; a = time.time(); time.sleep(.2); print(a, time.time())"
    code = f"print(*(r.stdout for r in tools.map('run_python', [{{'code': {inner!r}}}] * 3)))"
    ran = client_of(rt, "single").call("run_script", {"code": code})
    times = sorted(zip(*[map(float, ran.stdout.split())] * 2, strict=True))
    assert len(times) == 3, ran.error
    assert times[0][1] <= times[1][0] and times[1][1] <= times[2][0]


def test_an_approved_call_goes_on_waiting_until_its_caller_has_room(rt):
    client = client_of(rt, "single")
    waiting = client.call("risky", {"text": "hi"})
    with long_call(rt, client):
        assert refusal(lambda: approve(rt, waiting.call_id)) == "QUOTA_EXCEEDED"
    assert client.get_call(waiting.call_id).outcome == "PENDING_APPROVAL"
    approve(rt, waiting.call_id, wait=True)
    assert client.get_call(waiting.call_id).outcome == "OK"


def test_spent_cpu_time_is_explained_over_http_to_a_model_and_in_a_metric(rt):
    token = token_for(rt, "spent")
    client = rt.client(token=token)
    first = client.call("run_python", {"code": BURN.format(0.02)}, request_id="ran")
    again = client.call("run_python", {"code": BURN.format(0.02)}, request_id="ran")
    assert (again.call_id, again.outcome) == (first.call_id, "OK")
    with http_client(rt.url, token) as http:
        response = http.post("/v1/tools/calculate", json={"expression": "1"})
    assert problem(response) == (429, "QUOTA_EXCEEDED")
    hours, minutes = re.search(
        r"00:00 UTC, in (\d+) h (\d+) min", response.json()["detail"]
    ).groups()
    assert 0 <= (int(hours) * 60 + int(minutes)) * 60 - int(response.headers["Retry-After"]) < 60

    with ScriptedModel([[call("calculate", expression="1")], "Later."]) as model:
        options = {"base_url": model.url, "address": rt.address, "token": token}
        with Agent("openai:scripted", tools=["calculate"], **options) as agent:
            agent.run("Add.")
        [told] = model.requests[-1].results
    assert "quota cpu_seconds_per_day" in told and "Do not retry sooner" in told

    async def over_mcp():
        env = rt.env | {"TOOLCELL_TOKEN": token}
        server = mcp.StdioServerParameters(command=TOOLCELL, args=["mcp"], env=env, cwd=rt.folder)
        async with mcp.Client(server) as host:
            return await host.call_tool("calculate", {"expression": "1"})

    result = asyncio.run(over_mcp())
    assert result.is_error and "It returns at 00:00 UTC" in result.content[0].text
    assert re.search(r'quota_refusals_total{.*"cpu_seconds_per_day".*"caller"} 3', rt.metrics())


def test_background_processes_count_and_are_stopped_at_the_quota(rt):
    client = client_of(rt, "background")
    with client.workspace("run_shell") as workspace:
        command = "echo kept > file; (while :; do :; done) >/dev/null 2>&1 & echo $! > pid"
        assert workspace.call("run_shell", {"command": command}).outcome == "OK"
        eventually(lambda: standing(client)["background"].cpu_seconds_per_day.used >= 1.5)
        assert refusal(lambda: workspace.call("run_shell", {"command": "true"})) == "QUOTA_EXCEEDED"
        assert workspace.get("file") == b"kept\n"

        # Raising the quota needs no restart.
        rt.configure(rt.config.read_text().replace("per_day = 1.5", "per_day = 1000"))
        eventually(lambda: not refusal(lambda: add(client)), interval=0.2)
        after = workspace.call("run_shell", {"command": "test -e /proc/$(cat pid) || echo gone"})
        assert after.stdout == b"gone\n" and "cpu_seconds_per_day" in " ".join(after.notes)


def test_calls_that_overlap_in_a_workspace_are_not_counted_twice(rt):
    client = client_of(rt, "overlapping")
    with client.workspace("run_shell") as workspace, ThreadPoolExecutor() as threads:
        wait = {"command": "touch waiting; until test -e done; do sleep .2; done"}
        waiting = threads.submit(workspace.call, "run_shell", wait)
        eventually(lambda: workspace.list())
        burn = workspace.call("run_python", {"code": BURN.format(1) + "\nopen('done', 'w')"})
        assert min(burn.usage.cpu_seconds, waiting.result().usage.cpu_seconds) >= 1
    [total] = usage(client, "caller")
    assert (
        1 <= total.cpu_seconds < burn.usage.cpu_seconds + waiting.result().usage.cpu_seconds - 0.5
    )


def test_saved_workspaces_count_but_can_always_be_used_again(rt):
    client = client_of(rt, "two_workspaces")
    with client.workspace() as saved:
        saved.put("file", b"kept")
        with client.workspace():  # The first is saved to make room.
            eventually(lambda: any(w.saved_until_unix_nano for w in client.list_workspaces()))
            assert error_of(client.open_workspace).metadata["quota"] == "workspaces"
            with client_of(rt, "app").workspace():
                pass
            assert saved.get("file") == b"kept"
        with client.workspace():
            pass


def test_a_caller_at_its_quota_of_stored_bytes_can_free_space(rt):
    client = client_of(rt, "small")
    too_large = error_of(lambda: add(client, files={"large": bytes(2 * MIB)}))
    assert "0 of its 1 MiB, and this request brings 2 MiB more" in str(too_large)
    with client.workspace("run_shell") as workspace:
        # Written between calls, so that no call returns it and only the snapshot holds it.
        write = "until test -e note; do sleep .05; done; head -c 2M /dev/urandom > a; mv a large"
        workspace.call("run_shell", {"command": f"({write}) >/dev/null 2>&1 &"})
        workspace.put("note", b"a\n")
        eventually(lambda: "large" in [entry.path for entry in workspace.list()])
        snapshot = workspace.snapshot()
        assert error_of(lambda: add(client)).metadata["quota"] == "stored_mib"
        assert refusal(workspace.snapshot) == "QUOTA_EXCEEDED"
        assert refusal(lambda: workspace.put("a", b"a")) == "QUOTA_EXCEEDED"
        assert add(client_of(rt, "app")).outcome == "OK"
        assert workspace.get("note") == b"a\n"
        workspace.remove("large")
        client.delete_snapshot(snapshot)
    eventually(lambda: not refusal(lambda: add(client)), interval=0.2)


def test_large_output_fills_one_callers_quota_while_another_is_served(site):
    client, code = client_of(site, "loud", end_user="Lou"), {"code": "print('x' * 600_000)"}
    first = client.call("run_python", code, request_id="first")
    # Just after a call, one round can count its output twice.
    eventually(lambda: not refusal(lambda: client.call("run_python", code, request_id="second")))
    assert first.outcome == client.call("run_python", code, request_id="second").outcome == "OK"
    error = error_of(lambda: add(client))
    assert (error.metadata["quota"], error.metadata["scope"]) == ("stored_mib", "caller")
    assert add(client_of(site, "app")).outcome == "OK"
    assert client.call("run_python", code, request_id="first").stdout == first.stdout
    assert 1.1 < standing(client)["loud"].stored_mib.used < 1.3
    assert site.cli("audit", "erase", "--end-user", "Lou", "--yes").returncode == 0
    eventually(lambda: not refusal(lambda: add(client_of(site, "loud"))), interval=0.2)


def test_a_conversation_past_the_quota_loses_nothing_and_can_be_read_and_deleted(site):
    client = client_of(site, "talkative")
    stub = client.service(conversations_pb2_grpc.ConversationsStub)

    def append(name, length, size):
        request = conversations_pb2.AppendConversationRequest(
            conversation_id=name, expected_length=length, entries=[bytes(size)]
        )
        return stub.AppendConversation(request).length

    assert refusal(lambda: append("long", 0, 2 * MIB)) == "QUOTA_EXCEEDED"
    assert append("long", 0, MIB - 1000) == 1
    # Just after an append, one round can count it twice.
    assert eventually(lambda: not refusal(lambda: append("long", 1, 2000)))
    assert refusal(lambda: add(client)) == refusal(lambda: append("new", 0, 1)) == "QUOTA_EXCEEDED"
    assert append("long", 2, MIB // 4) == 3
    assert "nothing was added to the conversation" in str(error_of(lambda: append("long", 3, 1)))
    assert append("long", 2, MIB // 4) == 3, "a repeat of what was stored is not refused"
    page = stub.ReadConversation(conversations_pb2.ReadConversationRequest(conversation_id="long"))
    assert list(map(len, page.entries)) == [MIB - 1000, 2000, MIB // 4]
    stub.DeleteConversation(conversations_pb2.DeleteConversationRequest(conversation_id="long"))
    eventually(lambda: not refusal(lambda: append("new", 0, 1)), interval=0.2)
    assert add(client).outcome == "OK"


def test_usage_is_shown_to_operators_and_to_each_caller_for_itself(rt):
    client = client_of(rt, "watched")
    add(client.for_end_user(MARKUP))
    add(client.for_end_user(MARKUP.upper()))
    client.for_end_user("bo").call("calculate", {"expression": "1/0"})
    shown = rt.cli("usage", "--by", "End-User, tool", "--caller", "watched", "--json")
    rows = {r["end_user"]: (r["tool"], r["calls"], r["failures"]) for r in json.loads(shown.stdout)}
    assert rows == {MARKUP: ("calculate", 2, 0), "bo": ("calculate", 1, 1)}
    assert re.search(r"role +team +0 of 1 ", rt.cli("usage", "--quotas").stdout)

    add(client_of(rt, "app"))
    assert [(row.caller, row.calls) for row in usage(client, "caller")] == [("watched", 3)]
    assert [row.end_user for row in usage(client.for_end_user("BO"), "end_user")] == ["bo"]
    assert list(standing(client.for_end_user("zoë"))) in (["watched", "code"], ["code", "watched"])
    assert refusal(lambda: usage(client, caller="app")) == "MISSING_RIGHT"
    assert refusal(lambda: usage(client.for_end_user("bo"), end_user="al")) == "MISSING_RIGHT"
    assert refusal(lambda: usage(client, "1; --")) == "MALFORMED_REQUEST"
    assert refusal(lambda: usage(client, first_day="soon")) == "MALFORMED_REQUEST"
    assert not usage(client, last_day="2001-01-01")

    with running(rt, "--no-browser") as console:
        http = console.session()
        page = http.get("usage", params={"caller": "watched"}).text
        assert "&lt;img src=x" in page and MARKUP not in page and "0 of 1" in page
        assert "No call that matches" in http.get("usage", params={"tool": "none"}).text
        http.close()


def test_a_full_store_refuses_new_calls_and_records_those_that_ran(rt):
    client, config = client_of(rt, "app"), rt.config.read_text()
    add(client_of(rt, "leaving", end_user="cy"))
    with long_call(rt, client):
        rt.configure(f"quotas.store_mib = 0.01\n{config}")
        assert "quotas.store_mib" in eventually(lambda: rt.status().store_problem)
        assert refusal(lambda: add(client, request_id="later")) == "STORE_FULL"
        assert refusal(client.open_workspace) == "STORE_FULL"
        assert re.search(r"toolcell_store_cap_bytes\S* 1048\d", rt.metrics())
        assert re.search(r"toolcell_store_size_bytes\S* [1-9]", rt.metrics())
    for upkeep in (
        ["erase", "--end-user", "cy"],
        ["archive", "--before", "1s", "-o", rt.folder / "archive"],
    ):
        assert (done := rt.cli("audit", *upkeep, "--yes")).returncode == 0, done
    [erased] = usage(rt.operator(), "end_user", caller="leaving")
    assert erased.end_user.startswith("person-") and erased.calls == 1
    rt.configure(f"quotas.store_mib = 1000\n{config}")
    eventually(lambda: not rt.status().store_problem)
    assert add(client, request_id="later").outcome == "OK"
    assert rt.status().store_cap_bytes == 1000 * MIB > rt.status().store_bytes > 0


def test_a_conversation_that_has_begun_can_pass_the_cap_only_a_little(rt):
    stub = client_of(rt, "app").service(conversations_pb2_grpc.ConversationsStub)
    config = re.sub("quotas.store_mib.*\n", "", rt.config.read_text())

    def append(name, length, size=1):
        request = conversations_pb2.AppendConversationRequest(
            conversation_id=name, expected_length=length, entries=[os.urandom(size)]
        )
        return stub.AppendConversation(request).length

    append("long", 0, 8 * MIB)
    rt.configure(f"quotas.store_mib = 1000\n{config}")
    # Just after an append, one round can count it twice.
    held = eventually(lambda: 8 * MIB < (size := rt.status().store_bytes) < 16 * MIB and size)
    rt.configure(f"quotas.store_mib = {0.97 * held / MIB}\n{config}")
    eventually(lambda: rt.status().store_problem)
    assert refusal(lambda: append("new", 0)) == "STORE_FULL"
    assert append("long", 1, held // 4) == 2
    eventually(lambda: rt.status().store_bytes > 1.1 * held)
    assert refusal(lambda: append("long", 2)) == "STORE_FULL"
    rt.configure(config)
