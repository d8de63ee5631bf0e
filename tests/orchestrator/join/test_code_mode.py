"""Code mode with a scripted model and real runtimes."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from mcp.shared.exceptions import MCPError

from tests.actions import approve, token_for
from tests.harness import serving
from tests.orchestrator.join import job
from tests.orchestrator.scripted import call
from tests.orchestrator.servers.processes import mcp_over_http, mcp_over_stdio, started
from tests.orchestrator.steps import told
from tests.orchestrator.tools.catalogues import many
from toolcell import AsyncClient, ConfigError
from toolcell_orchestrator import AsyncAgent, Conversation

GUIDE = (Path(__file__).parents[3] / "docs/guides/code-mode.md").read_text()
CONFIG = """
[sandbox]
engine = "{engine}"
warm = 4

[roles.scripts]
tools = ["run_script", "calculate"]
[roles.sums]
tools = ["calculate"]
[roles.more]
tools = ["run_script", "calculate", "get_customer"]
[callers]
ana.role = "scripts"
ben.role = "sums"
cal.role = "more"

[[rules]]
name = "lucky"
tools = ["calculate"]
when = 'args.expression.contains("777")'
effect = "require_approval"
"""
# Making 200 Docker containers takes a quarter of a minute, so `make test` makes fewer.
JOBS = [
    ("fork", job.COUNT),
    ("docker", 8),
    pytest.param("docker", job.COUNT, marks=pytest.mark.integration),
]
LUCKY = {"expression": "777 * 2"}


def _serve(folder, engine):
    with serving(folder, job.CONFIG + CONFIG.format(engine=engine)) as site:
        yield site


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    yield from _serve(tmp_path_factory.mktemp("fork"), "fork")


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    yield from _serve(tmp_path_factory.mktemp("docker"), "docker")


@pytest.fixture
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def client(fork):
    """The `agent` fixture uses this."""
    async with fork.async_client() as opened:
        yield opened


def script(code):
    return [call("run_script", code=code)]


@pytest.mark.docker
@pytest.mark.command
@pytest.mark.parametrize(("site", "count"), JOBS, indirect=["site"])
def test_the_guide_s_job_runs_through_ask(site, server, count):
    stub, code = re.findall(r"```py\w*\n(.*?)```", GUIDE, re.S)
    server.play(job.script_model(code=job.for_count(code, count)))
    env = {"TOOLCELL_MODEL": "anthropic:m", "TOOLCELL_BASE_URL": server.url}
    asked = site.cli("ask", "--code-mode", job.QUESTION, env=env)
    assert asked.stdout.strip() == job.answer(count), asked.stderr
    first, last = server.requests
    assert first.tools == ["run_script"]
    assert stub.strip() in first.body["tools"][0]["description"]
    assert "@example.com" not in json.dumps(last.body)


@pytest.mark.docker
@pytest.mark.command
@pytest.mark.parametrize(("site", "count"), JOBS, indirect=["site"])
async def test_the_job_runs_through_mcp(site, count):
    async with mcp_over_stdio(site, flags=["--code-mode"]) as host:
        [listed] = (await host.list_tools()).tools
        done = await host.call_tool("run_script", {"code": job.for_count(job.SCRIPT, count)})
    assert "def list_orders(count: int)" in listed.description
    assert json.loads(done.content[0].text)["stdout"].strip() == job.answer(count)
    ran = site.client().get_call(done.meta["toolcell/call_id"])
    assert [each.tool for each in ran.inner_calls] == ["list_orders", *["get_customer"] * count]
    engine = site.client().get_call(ran.inner_calls[-1].call_id).usage.engine
    assert f'engine = "{engine}"' in site.config.read_text()


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"code_mode": True}, "OK"),
        ({"code_mode": True, "tools": ["calculate"]}, "OK"),
        ({"code_mode": True, "tools": ["get_customer"]}, "UNKNOWN_TOOL"),
        ({"code_mode": True, "tools": []}, "UNKNOWN_TOOL"),
        ({"tools": ["run_script", "calculate"]}, "OK"),
        ({"tools": ["run_script", "get_customer"]}, "UNKNOWN_TOOL"),
        ({"tools": ["run_script"]}, "UNKNOWN_TOOL"),
    ],
)
async def test_an_agent_s_tools_narrow_its_scripts(agent, server, settings, outcome):
    code = """
try:
    tools.map("calculate", [{"expression": "1"}])
    print("OK")
except tools.CallError as error:
    print(error.outcome)
"""
    server.play(job.script_model(code=code))
    assert (await agent(**settings).run("Go.")).text == outcome


async def test_with_many_tools_the_model_searches_for_stubs(api, agent, server):
    code = "print(tools.get_customer(id='C-1')['region'])"
    server.play([[call("search_tools", query="look up customers")], script(code), "Done."])
    await agent(api, code_mode=True, max_tools=2, strict=True).run("Go.")
    assert [request.tools for request in server.requests] == [["run_script", "search_tools"]] * 3
    found, printed = server.requests[-1].results
    assert found.startswith("def get_customer(id: str)")
    assert json.loads(printed)["stdout"] == "south\n"


@pytest.mark.parametrize("code_mode", [True, False])
@pytest.mark.parametrize("conversation", [None, Conversation])
async def test_500_tools_take_under_2000_tokens(fork, server, http, code_mode, conversation):
    class WithMore(AsyncClient):
        async def list_tools(self, *dialect):
            return [*await super().list_tools(*dialect), *many(500).values()]

    server.play(["Done."])
    async with WithMore(fork.address) as client:
        settings = {"base_url": server.url, "code_mode": code_mode}
        agent = AsyncAgent("openai-chat:m", client=client, http_client=http, **settings)
        await agent.run("Go.", conversation=conversation and conversation())
    # The whole request, at a cautious three bytes a token.
    assert server.requests[0].tokens < 2000


async def test_a_run_pauses_for_each_of_a_script_s_approvals(agent, server, fork):
    code = "print([tools.calculate(expression=f'777 * {n}')['value'] for n in (1, 2)])"
    server.play(job.script_model(code=code))
    result = await agent(code_mode=True).run("Go.")
    for _ in range(2):
        [pending] = result.pending
        assert (pending.tool, json.loads(pending.arguments)) == ("calculate", {"code": code})
        approve(fork, pending.call_id)
        result = await agent(code_mode=True).run(None, conversation=result.conversation_id)
    assert (result.text, len(server.requests)) == ("['777', '1554']", 2)


async def test_moving_on_cancels_a_delegate_s_paused_script(agent, server, client):
    code = f"tools.calculate(**{LUCKY})"
    server.play([[call("ask_coder", task="Go.")], script(code), "Never mind."])
    assistant = agent(delegates=[{"name": "coder", "code_mode": True}])
    paused = await assistant.run("Go.")
    await assistant.run("Stop.", conversation=paused.conversation_id)
    [pending] = paused.pending
    for call_id in (pending.script_call_id, pending.call_id):
        assert (await client.wait_call(call_id, timeout=20)).outcome == "CANCELLED"


async def test_in_a_workspace_a_call_that_needs_approval_is_made_directly(agent, server, fork):
    direct = [call("call_tool", name="calculate", arguments=LUCKY)]
    unlisted = [call("call_tool", name="get_customer", arguments={"id": "C-1"})]
    server.play([script(f"x = 5; tools.calculate(**{LUCKY})"), direct, unlisted, script("x"), "."])
    assistant = agent(code_mode=True, tools=["calculate"])
    paused = await assistant.run("Go.", conversation="direct")
    assert server.requests[0].tools == ["run_script", "call_tool", "remember"]
    [pending] = paused.pending
    assert (pending.tool, json.loads(pending.arguments)) == ("calculate", LUCKY)
    approve(fork, pending.call_id)
    await assistant.run(None, conversation="direct")
    refused, approved, not_run, variable = told(server)
    assert "directly" in json.dumps(refused)
    assert (approved, not_run["error"], variable["stdout"]) == ({"value": "1554"}, "NOT_RUN", "5\n")


async def test_each_mcp_caller_has_only_its_own_functions(fork):
    ana, ben = token_for(fork, "ana"), token_for(fork, "ben")
    flags = "--code-mode", "--workspace", "--listen", "127.0.0.1:0"
    with started(fork, "mcp", *flags) as served:
        async with mcp_over_http(served.address, token_for(fork, "cal")) as host:
            found = await host.call_tool("search_tools", {"query": "customer expression"})
            assert {"calculate", "get_customer"} <= {*re.findall(r"\w+", found.content[0].text)}
        async with mcp_over_http(served.address, ana) as host:
            listed = [each.name for each in (await host.list_tools()).tools]
            assert listed == ["run_script", "call_tool", "put_file"]
            found = await host.call_tool("search_tools", {"query": "customer expression"})
            assert re.findall(r"def (\w+)", found.content[0].text) == ["calculate"]
            direct = {"name": "calculate", "arguments": {"expression": "6*7"}}
            assert (await host.call_tool("call_tool", direct)).structured_content == {"value": "42"}
            assert (await host.call_tool("call_tool", {"name": "get_customer"})).is_error
        async with mcp_over_http(served.address, ben) as host:
            with pytest.raises(MCPError, match="Code mode needs run_script"):
                await host.list_tools()


async def test_an_mcp_client_is_told_which_call_to_approve(fork):
    waiting = asyncio.Queue()

    async def on_progress(_step, _total, message):
        waiting.put_nowait(message.split()[1])

    async with mcp_over_stdio(fork, flags=["--code-mode"]) as host:
        arguments = {"code": f"print(tools.calculate(**{LUCKY})['value'])"}
        sent = host.call_tool("run_script", arguments, progress_callback=on_progress)
        running = asyncio.create_task(sent)
        approve(fork, await asyncio.wait_for(waiting.get(), 60))
        assert json.loads((await running).content[0].text)["stdout"] == "1554\n"


async def test_an_agent_whose_caller_lacks_run_script_is_told_so(fork, server):
    async with fork.async_client(token=token_for(fork, "ben")) as client:
        agent = AsyncAgent("openai:m", client=client, base_url=server.url, code_mode=True)
        with pytest.raises(ConfigError, match="Name it in full"):
            await agent.run("Go.")
