"""What a model is shown in code mode. These need no runtime."""

import json

import pytest

from tests.orchestrator.tools.catalogues import by_name, many, tool
from toolcell_orchestrator.tools.code_mode import CodeMode

SCRIPT = by_name(tool("run_script", "Runs a script."))
SEND = tool("send-mail", "Sends.", input_schema={"properties": {"from": {"type": "string"}}})


def test_a_few_functions_are_listed_and_many_are_searched_for():
    few = CodeMode(SCRIPT | many(15), (), 15)
    assert (few.needs_search, few.ordinary_tools) == (False, {"run_script"})
    assert few.script_description("").count("def ") == 15

    lots = CodeMode(SCRIPT | many(16), (), 15)
    assert lots.needs_search
    assert "def " not in lots.script_description("search_tools") + lots.search_description
    assert lots.search("deleting a thing2", 16_000).startswith("def delete_thing2(id: str)")
    assert lots.search("run_script", 16_000).startswith("No tool matches")


def test_long_stubs_are_searched_for_and_a_search_keeps_to_its_size():
    mode = CodeMode(SCRIPT | by_name(*(tool(f"t{n}", "Long. " * 450) for n in range(7))), (), 15)
    assert mode.needs_search
    found = mode.search("long", 6000)
    assert len(found) <= 6000
    assert found.endswith("to see them: t2, t3, t4")


def test_tools_that_work_on_the_workspace_s_files_stay_ordinary():
    tools = SCRIPT | by_name(tool("run_python"), tool("run_shell"), SEND)
    mode = CodeMode(tools, ["run_script", "run_python", "run_shell"], 15)
    assert mode.ordinary_tools == {"run_script", "run_shell"}
    assert mode.script_description("").count("def ") == 1


@pytest.mark.parametrize(
    ("traits", "in_workspace", "offered"),
    [
        ({}, ["run_script"], False),
        ({"may_need_approval": True}, [], False),
        ({"may_need_approval": True}, ["run_script"], True),
        ({"workspace_key": "browser"}, [], True),
    ],
)
def test_call_tool_is_offered_for_calls_that_a_script_cannot_make(traits, in_workspace, offered):
    mode = CodeMode(SCRIPT | by_name(tool("act", **traits)), in_workspace, 15)
    assert mode.needs_call_tool == offered


@pytest.mark.parametrize("name", ["send_mail", "send-mail", "tools.send_mail"])
@pytest.mark.parametrize("key", ["from", "from_"])
def test_call_tool_takes_either_spelling_and_keeps_each_digit(name, key):
    given = f'{{"name": "{name}", "arguments": {{"{key}": 0.10000000000000000001}}}}'
    mode = CodeMode(SCRIPT | by_name(SEND), (), 15)
    assert mode.direct_call(given) == ("send-mail", '{"from":0.10000000000000000001}')


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"name": "run_script"}, "No function is named"),
        ({"name": "send_mail", "from": "a"}, "unknown field"),
        ({"name": "send_mail", "arguments": []}, "Expected `object`"),
        ({"name": "send_mail", "arguments": {"from": "a", "from_": "b"}}, "twice"),
    ],
)
def test_call_tool_explains_bad_arguments(given, problem):
    with pytest.raises(ValueError, match=problem):
        CodeMode(SCRIPT | by_name(SEND), (), 15).direct_call(json.dumps(given))
