"""Files through the Agent service and through MCP."""

import base64
import json

import mcp
import pytest
from mcp.shared.exceptions import MCPError

from tests.harness import TOOLCELL
from tests.orchestrator.scripted import call
from tests.orchestrator.servers.processes import mcp_over_http, mcp_over_stdio, started
from toolcell import Client, RpcError
from toolcell.v1.agent_pb2 import RunRequest
from toolcell.v1.agent_pb2_grpc import AgentStub


def test_the_agent_service_takes_files_and_streams_them_back(site, model, tokens):
    model.play([[call("run_shell", command="./make.sh; touch empty")], "Done."])
    script = {"path": "make.sh", "content": b"truncate -s 5000000 big", "executable": True}
    with (
        started(site, "agent-server", "--listen", "127.0.0.1:0") as server,
        Client(server.address, token=tokens["ana"]) as client,
    ):

        def run(*files):
            request = RunRequest(agent="helper", prompt="Go.", files=files)
            return list(client.service(AgentStub).Run(request))

        *events, last = run(script)
        for bad in ([script, script], [{"path": "../up"}]):
            with pytest.raises(RpcError) as refused:
                run(*bad)
            assert refused.value.code.name == "INVALID_ARGUMENT"
    assert {file.path: file.size for file in last.result.files} == {"big": 5_000_000, "empty": 0}
    assert b"".join(e.file.data for e in events if e.file.path == "big") == bytes(5_000_000)


def printed(result):
    return json.loads(result.content[0].text).get("stdout", "")


async def test_a_calls_files_are_resources(site):
    code = r"open('r 1#%.csv', 'w').write('a,é'); open('b.bin', 'wb').write(b'\xff')"
    async with mcp_over_stdio(site) as client:
        assert "put_file" not in [tool.name for tool in (await client.list_tools()).tools]
        binary, text = (await client.call_tool("run_python", {"code": code})).content[1:]
        assert (text.name, text.mime_type, text.size) == ("r 1#%.csv", "text/csv", 4)
        assert (await client.read_resource(text.uri)).contents[0].text == "a,é"
        assert (await client.read_resource(binary.uri)).contents[0].blob == "/w=="
        assert [r.uri for r in (await client.list_resources()).resources] == [binary.uri, text.uri]
        assert printed(await client.call_tool("run_shell", {"command": "ls"})) == ""
        for uri in (f"{text.uri}x", "toolcell://workspace/b.bin", "toolcell://calls/none/a"):
            with pytest.raises(MCPError, match="There is no file"):
                await client.read_resource(uri)


async def test_each_connection_has_its_own_workspace(site, tokens):
    put = {"path": "in/a.bin", "base64": base64.encodebytes(bytes(100)).decode()}
    copy, listing = {"command": "cp in/a.bin b.bin"}, {"code": "import os; os.listdir()"}
    with started(site, "mcp", "--workspace", "--listen", "127.0.0.1:0") as server:
        async with (
            mcp_over_http(server.address, tokens["ana"], "legacy") as first,
            mcp_over_http(server.address, tokens["ana"], "legacy") as second,
            mcp_over_http(server.address, tokens["ben"]) as other,
        ):
            assert not (await first.call_tool("put_file", put)).is_error
            for bad in (put | {"text": ""}, put | {"path": "../a"}, put | {"base64": "!"}):
                assert "INVALID_ARG" in (await first.call_tool("put_file", bad)).content[0].text
            link = (await first.call_tool("run_shell", copy)).content[1]
            assert "b.bin" in printed(await first.call_tool("run_python", listing))
            assert printed(await second.call_tool("run_python", listing)) == "[]\n"

            listed = (await first.list_resources()).resources
            assert [each.name for each in listed] == ["b.bin", "in/a.bin"]
            for uri in (listed[1].uri, link.uri):
                assert base64.b64decode((await first.read_resource(uri)).contents[0].blob) == bytes(
                    100
                )
                with pytest.raises(MCPError, match="There is no file"):
                    await other.read_resource(uri)
            assert [tool.name for tool in (await other.list_tools()).tools] == ["calculate"]
        assert site.client(token=tokens["ana"]).list_workspaces() == []


async def test_a_stdio_server_starts_its_workspace_with_files(site, tmp_path):
    (tmp_path / "sales.csv").write_text("May,7")
    args = ["mcp", "--file", str(tmp_path / "sales.csv")]
    server = mcp.StdioServerParameters(command=TOOLCELL, args=args, env=site.env, cwd=site.folder)
    async with mcp.Client(server) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert "sales.csv" in tools["run_python"].description and "put_file" in tools
        assert printed(await client.call_tool("run_shell", {"command": "cat *"})) == "May,7"
    assert "every caller" in site.cli(*args, "--listen", "127.0.0.1:0").stderr
