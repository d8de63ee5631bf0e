"""Arguments as models and MCP clients really write them."""

import json
from contextlib import nullcontext

import mcp
import pytest
from pydantic import BaseModel

from tests.orchestrator.scripted import Call, call
from toolcell_orchestrator.models.adapters.react import read_step
from toolcell_orchestrator.servers.mcp.server import make_server
from toolcell_orchestrator.tools.answer_type import AnswerType

QUOTED = {"count": "2", "labels": '{"a": "1"}'}
LISTED = {"orders": ["order-0", "order-1"], "labels": {"a": "1"}}


@pytest.mark.parametrize("api", ["openai", "openai-chat", "anthropic"])
async def test_null_and_quoted_arguments_run_and_other_values_do_not(api, agent, server):
    written = ["null", json.dumps(QUOTED), json.dumps(json.dumps(QUOTED)), "[]", '"text"']
    server.play([[Call("list_orders", arguments) for arguments in written], "Done."])
    await agent(api).run("Go.")
    nothing, values, whole, *refused = map(json.loads, server.requests[-1].results)
    assert (nothing["orders"], values, whole) == ([], LISTED, LISTED)
    assert [result["error"] for result in refused] == ["NOT_RUN"] * 2


async def test_quoted_arguments_run_over_mcp(client):
    async with mcp.Client(make_server(lambda _: nullcontext(client), 1)) as host:
        assert (await host.call_tool("list_orders", QUOTED)).structured_content == LISTED
        assert (await host.call_tool("list_orders", {"count": "two"})).is_error


async def test_policy_sees_the_value_inside_the_quotes(client):
    for expression, outcome in (("666", "DENIED"), ("667", "OK")):
        arguments = json.dumps(json.dumps({"expression": expression}))
        assert (await client.call("calculate", arguments, dialect="mcp")).outcome == outcome


def test_react_reads_null_before_trailing_words():
    _, [asked] = read_step("Action: now\nAction Input: null\nThen I will answer.")
    assert asked.arguments == "null"


class Line(BaseModel):
    tags: list[str] | None
    text: str


class Order(BaseModel):
    lines: list[Line] | int


def test_a_typed_answer_takes_quoted_lists_and_leaves_text_alone():
    lines = json.dumps([{"tags": '["a"]', "text": '["b"]'}])
    answer = AnswerType(Order).from_arguments(call("final_answer", lines=lines).arguments)
    assert answer.lines == [Line(tags=["a"], text='["b"]')]
    with pytest.raises(ValueError, match="lines"):
        AnswerType(Order).from_arguments('{"lines": "[oops"}')


@pytest.mark.parametrize("escaped", [False, True])
async def test_three_mebibytes_of_cyrillic_fit_the_limit(escaped, client):
    arguments = {"code": f"print(len('{'я' * 1_572_864}'))"}
    done = await client.call("run_python", json.dumps(arguments) if escaped else arguments)
    assert done.stdout == b"1572864\n"
