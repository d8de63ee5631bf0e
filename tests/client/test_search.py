import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.search import ToolIndex, searchable_text


def tool(name, description="", **parameters):
    return name, searchable_text(description, {"properties": parameters})


TOOLS = [
    tool("calculate", "Works out an expression."),
    tool("get_order", "Looks up one order."),
    tool("get_order_lines", "Gets an order's lines, by the order that get_order returned."),
    tool("listHTTPServers"),
    tool("refund", "Pays money back.", reason={"enum": ["damaged", "late"]}, anything=True),
    tool("report", "Résumé des ventes.", month={"description": "As in the fiscal calendar."}),
    tool("tianqi", "查询城市的天气"),
]
INDEX = ToolIndex(dict(TOOLS))


def found(text, index=INDEX, limit=5):
    return index.search(text, limit)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("REFUNDING", "refund"),
        ("http server", "listHTTPServers"),
        ("it came damaged", "refund"),
        ("fiscal", "report"),
        ("resume", "report"),
        ("北京天气", "tianqi"),
        ("tools.get_order lines", "get_order"),
        ("calculate", "calculate"),
        ("calculate the money to pay back", "refund"),
        ('-refund AND (text:"', "refund"),
    ],
)
def test_the_right_tool_comes_first(text, first):
    assert found(text)[0] == first


@pytest.mark.parametrize("text", ["", "the of", "zebra", "*", "\ud800"])
def test_without_a_shared_word_nothing_is_found(text):
    assert found(text) == []


def test_limits():
    assert found("order", ToolIndex({})) == found("order", limit=0) == []
    assert len(found("order", limit=1)) == 1
    assert len(found("order", limit=10**30)) == 2
    assert found("refund".rjust(2000)) == ["refund"]
    assert found("refund".rjust(2006)) == []


def test_equal_matches_come_in_one_order():
    """A script that is replayed after an approval must find what it found before."""
    tools = [tool(f"t{number:02}", "Sends mail.") for number in range(50)]
    random.Random(1).shuffle(tools)
    assert found("mail", ToolIndex(dict(tools))) == ["t00", "t01", "t02", "t03", "t04"]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=())))
def test_any_text_is_a_query(text):
    names = found(f"{text} get_order")
    assert "get_order" in names
    assert len(set(names)) == len(names) <= 5
