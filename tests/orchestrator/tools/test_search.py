import json

import pytest

from tests.contracts import bfcl
from tests.orchestrator.tools.catalogues import by_name, many, tool
from toolcell.search import ToolIndex
from toolcell_orchestrator.context.conversation import Category, Conversation
from toolcell_orchestrator.core.messages import Reply, ToolCall
from toolcell_orchestrator.tools.search import ToolSearch

SHOP = by_name(
    tool("get_order", "Looks up an order.", "Shop"),
    tool("refund", "Pays an order's money back.", "Shop"),
    tool("send_email", "Sends a message."),
)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("refund, send_email", ["refund", "send_email"]),
        (" SHOP ", ["get_order", "refund"]),
        ("other", ["send_email"]),
        ("paying for orders", ["refund", "get_order"]),
        ("weather", []),
        (",", []),
    ],
)
def test_a_query_is_names_or_a_category_or_words(query, found):
    assert ToolSearch(SHOP, 15).find(query) == found


def test_the_overview_names_every_tool_while_they_fit():
    overview = ToolSearch(many(100), 15).overview
    assert all(name in overview for name in many(100))


@pytest.mark.parametrize("categories", [1, 20, 500])
def test_the_overview_has_a_fixed_size(categories):
    overview = ToolSearch(many(500, categories), 15).overview
    assert len(overview) < 2500
    assert "500 tools" in overview
    assert ("more categories" in overview) == (categories == 500)


def test_the_latest_searches_decide_what_is_offered():
    search, conversation = ToolSearch(many(50), 2), Conversation()

    def after(*queries):
        calls = [ToolCall(q, "search_tools", json.dumps({"query": q})) for q in queries]
        conversation.add(Reply(calls=calls))
        return search.recently_found(conversation, "search_tools")

    conversation.add(Category("department0"))
    assert after() == {"get_thing0", "get_thing4"}
    assert after("list_thing1", " ") == {"list_thing1", "get_thing0"}
    assert after("delete thing2", "create thing3") == {"delete_thing2", "create_thing3"}


@pytest.mark.conformance
def test_search_finds_the_functions_for_bfcl_s_questions():
    """The figures in docs/performance.md. A name's first definition stands for all its others."""
    cases, answers, tools = bfcl.rows(), bfcl.rows("possible_answer"), {}
    for key in sorted(cases):
        for each in cases[key]["function"]:
            name = each["name"]
            tools.setdefault(name, tool(name, each["description"], "", each["parameters"]))
    search = ToolSearch(tools, 15)

    # The other way to choose: by names alone, the best two groups of 15 tools.
    names = sorted(tools)
    groups = {str(at): names[at : at + 15] for at in range(0, len(names), 15)}
    by_names = ToolIndex({key: " ".join(group) for key, group in groups.items()})

    def in_two_groups(question):
        return [name for key in by_names.search(question, 2) for name in groups[key]]

    def shares(find):
        """Of the functions that were needed, and of the questions with all that they needed."""
        hits = []
        for key, case in cases.items():
            found = find(case["question"][0][-1]["content"])
            needed = {name for call in answers[key]["ground_truth"] for name in call}
            hits.append([name in found for name in needed])
        return sum(map(sum, hits)) / sum(map(len, hits)), sum(map(all, hits)) / len(hits)

    searched, grouped = shares(search.find), shares(in_two_groups)
    print(f"{len(tools)} functions: search {searched}, groups {grouped}")
    assert searched[0] > 0.89
    assert searched[1] > max(0.87, grouped[1])
