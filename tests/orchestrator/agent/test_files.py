"""Files into and out of an agent, from Python and from the command line."""

import errno
import json
import os
import re
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from tests.harness import serving
from tests.orchestrator.scripted import call
from tests.orchestrator.steps import PROSE, is_summary, told
from toolcell import ConfigError
from toolcell.requests import Executable
from toolcell.workspaces import AsyncWorkspace
from toolcell_orchestrator import Agent, Conversation, ConversationError
from toolcell_orchestrator.tools import made_files
from toolcell_orchestrator.tools.workspaces import choose_tool


def shell(command):
    return [call("run_shell", command=command)]


def model_env(server):
    return {"TOOLCELL_MODEL": "openai:m", "TOOLCELL_BASE_URL": server.url}


async def test_python_and_the_shell_share_the_given_files(agent, server, client, api):
    code = "open('total.txt', 'w').write(open('売上 1.csv').read() * 2)"
    command = "cat total.txt; ./go.sh; chmod +x total.txt; rm gone; mkdir .git; touch .git/x"
    server.play([[call("run_python", code=code), *shell("touch gone")], shell(command), "Done."])
    files = {"売上 1.csv": b"7", "go.sh": Executable(b"echo ran")}
    before = len(await client.list_workspaces())
    result = await agent(api).run("Add them.", files=files)
    assert '["売上 1.csv","go.sh"]' in "".join(server.requests[0].prompts)
    assert told(server)[-1]["stdout"] == "77ran\n"
    assert result.files == {"total.txt": b"77"}
    assert isinstance(result.files["total.txt"], Executable)
    assert len(await client.list_workspaces()) == before


async def test_a_stored_conversation_finds_its_files_in_a_later_run(agent, server, client):
    name = uuid.uuid4().hex
    server.play([shell("cp a.txt b.txt"), "Copied.", shell("cat b.txt > c.txt"), "Again."])
    await agent().run("Copy it.", conversation=name, files={"a.txt": b"kept"})
    assert (await agent().run("And again.", conversation=name)).files == {"c.txt": b"kept"}

    await client.close_workspace((await agent().conversation(name)).workspace_id)
    server.play([shell("ls"), "Listed."])
    await agent().run("Here is another.", conversation=name, files={"d.txt": b""})
    assert "earlier workspace had ended" in server.requests[0].prompts[-2]
    assert told(server)[-1]["stdout"] == "d.txt\n"
    await agent().close_workspace(await agent().conversation(name))


async def test_a_file_too_large_for_a_call_is_still_in_the_result(agent, server, monkeypatch):
    monkeypatch.setattr(made_files, "MAX_BYTES", 20_000_000)
    command = "truncate -s 17000000 big; truncate -s 21000000 huge; mkdir v; touch v/{a,pyvenv.cfg}"
    server.play([shell(command), "Done."])
    result = await agent().run("Make them.", files={"given": b"x"})
    assert "big" in told(server)[0]["notes"][0]
    assert (result.files, result.omitted_files) == ({"big": bytes(17_000_000)}, ["huge"])


async def test_a_workspace_that_is_listed_in_parts_gives_its_files(agent, server, monkeypatch):
    async def list_at_most_four(*args, real=AsyncWorkspace.list, **options):
        if len(entries := await real(*args, **options)) > 4:
            raise OSError(errno.E2BIG, "It holds too many entries")
        return entries

    monkeypatch.setattr(AsyncWorkspace, "list", list_at_most_four)
    command = "mkdir -p a/b flat .git; touch {flat,.git}/{1..5}; truncate -s 17000000 a/b/big"
    server.play([shell(command), "Done."])
    result = await agent().run("Make them.", files={"given": b"x"})
    assert (len(result.files["a/b/big"]), result.omitted_files) == (17_000_000, ["flat/"])


async def test_a_large_file_from_a_call_that_ran_before_the_run_resumed_is_fetched(client):
    async with client.workspace() as workspace:
        await workspace.put("old", b"")
        ran = await workspace.call("run_shell", {"command": "truncate -s 17000000 big $'a\\nb'"})
        made = made_files.MadeFiles(client)
        made.add(ran, workspace.id)
        await made.fetch_the_rest(workspace.id)
    assert list(made.files) == ["big"]


async def test_all_of_many_files_come_back_and_the_model_reads_the_first_few(agent, server):
    server.play([shell("touch f{1..1200}"), "Done."])
    assert len((await agent().run("Go.", files={"given": b""})).files) == 1200
    assert told(server)[0]["files"][50:] == ["and 950 more"]


def test_with_workspaces_turned_off_a_conversation_uses_fresh_sandboxes(server, tmp_path):
    server.play([shell("touch a"), shell("ls -a"), "Done."])
    with (
        serving(tmp_path, "[sandbox]\nwarm = 0\n[workspaces]\nmax_per_caller = 0") as site,
        Agent("openai:m", base_url=server.url, address=site.address) as assistant,
    ):
        assistant.run("Go.", conversation="c")
    assert told(server)[1]["stdout"] == ".\n..\n"


async def test_one_agent_can_go_without_a_workspace_in_a_conversation(agent, server):
    server.play([shell("touch a"), shell("ls -a"), "Done."])
    await agent(workspace=False).run("Go.", conversation=uuid.uuid4().hex)
    assert told(server)[1]["stdout"] == ".\n..\n"
    with pytest.raises(ConfigError, match="Files need a workspace"):
        await agent(workspace=False).run("Go.", files={"a": b""})


async def test_without_a_workspace_two_files_of_one_name_are_both_kept(agent, server):
    server.play([shell("printf 1 > a.txt"), shell("ls; printf 2 > a.txt"), "Done."])
    assert (await agent().run("Go.")).files == {"a-1.txt": b"1", "a.txt": b"2"}
    assert "stdout" not in told(server)[1]


async def test_a_delegate_works_on_its_delegators_files(agent, server):
    server.play([[call("ask_clerk", task="Copy.")], shell("cp a b"), "Copied.", "Done."])
    lead = agent(tools=[], delegates=[{"name": "clerk", "tools": ["run_shell"]}])
    assert (await lead.run("Copy it.", files={"a": b"1"})).files == {"b": b"1"}
    assert '["a"]' in server.requests[1].prompts[0]


async def test_the_names_of_files_outlast_a_summary(agent, server):
    server.play(lambda request: "Short." if is_summary(request) else PROSE * 4)
    assistant, chat = agent(context_tokens=3000, tools=["run_shell"]), Conversation()
    await assistant.run("Look.", conversation=chat, files={"sales.csv": b""})
    for turn in range(6):
        await assistant.run(f"More, {turn}.", conversation=chat)
    assert chat.segment and '["sales.csv"]' in server.requests[-1].prompts[0]
    await assistant.close_workspace(chat)


async def test_files_that_cannot_be_given_are_refused_before_a_model_is_asked(agent, server):
    with pytest.raises(ConfigError, match="no tool that can read files"):
        await agent(tools=["calculate"]).run("Look.", files={"a": b""})
    with pytest.raises(ConversationError, match=r"No such file.*absent\.csv"):
        await agent().run("Look.", files=["absent.csv"])
    assert server.requests == []


async def test_of_tools_that_cannot_share_the_one_with_no_network_gets_the_files(client):
    tools = {tool.name: tool for tool in await client.list_tools()}
    assert list(tools["run_python"].workspace_tools) == ["run_python", "run_script", "run_shell"]
    assert not tools["calculate"].workspace_tools
    for online, offline in (("run_python", "run_shell"), ("run_shell", "run_python")):
        apart = {
            name: replace(tools[name], workspace_tools=[name], open_world=name == online)
            for name in (online, offline)
        }
        assert choose_tool(apart).name == offline


def test_ask_takes_a_folder_and_saves_beside_what_is_there(shop, server, tmp_path):
    (tmp_path / "project/empty").mkdir(parents=True)
    (tmp_path / "run.sh").write_text("mine")
    server.play([shell("test -d project/empty && echo true > run.sh && chmod +x run.sh"), "Done."])
    options = "--file", tmp_path / "project", "--save", tmp_path, "--json"
    done = shop.cli("ask", *options, "Go.", env=model_env(server))
    assert json.loads(done.stdout)["files"] == {"run.sh": str(tmp_path / "run-1.sh")}
    assert (tmp_path / "run.sh").read_text() == "mine"
    assert os.access(tmp_path / "run-1.sh", os.X_OK)


def test_chat_takes_files_at_the_start_and_later(shop, server, tmp_path):
    for name in ("a.txt", "b c.txt"):
        (tmp_path / name).write_text(name)
    server.play(["Seen.", shell("cat *.txt > both"), "Joined."])
    typed = f"Look.\n/file nothing\n/file '{tmp_path}/b c.txt'\nJoin them.\n"
    options = "--file", tmp_path / "a.txt", "--save", tmp_path / "out"
    done = shop.cli("chat", *options, input=typed, env=model_env(server))
    assert "There is no file 'nothing'" in done.stderr
    assert (tmp_path / "out/both").read_text() == "a.txtb c.txt"


def test_the_guides_example_runs(shop, server, tmp_path):
    guide = (Path(__file__).parents[3] / "docs/guides/agents.md").read_text()
    (tmp_path / "sales.csv").write_text("May,7")
    server.play([shell("cp sales.csv report.md"), "May."])
    command = [sys.executable, "-c", re.findall(r"```python\n(.*?)```", guide, re.S)[1]]
    subprocess.check_call(command, env=shop.env | model_env(server), cwd=tmp_path)
    assert (tmp_path / "out/report.md").read_text() == "May,7"
