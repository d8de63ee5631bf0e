"""Functions that are decorated by the real FastMCP, MCP SDK, LangChain and openai-agents."""

from pathlib import Path

import pytest

from tests.harness import Site

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

SAMPLES = Path(__file__).with_name("samples")


def imported(folder, name):
    site = Site(folder, config=None)
    added = site.cli("add", "python", SAMPLES / name, timeout=800)
    assert added.returncode == 0, added.stderr
    assert site.cli("check").returncode == 0
    site.start()
    return site, added


@pytest.mark.parametrize(
    ("name", "tools", "calls"),
    [
        (
            "with_fastmcp.py",
            "fast_add, official_twice",
            [("fast_add", {"a": 1}, 3), ("official_twice", {"text": "a"}, "aa")],
        ),
        (
            "with_langchain.py",
            "chain_width, chain_shout, chain_reverse",
            [
                ("chain_width", {"low": 4}, 6),
                ("chain_width", {"low": 11}, "low is above high"),
                ("chain_shout", {"text": "hi"}, "HI"),
                ("chain_reverse", {"text": "ab"}, "ba"),
            ],
        ),
        (
            "with_agents.py",
            "agents_greet, agents_refund.\nCalls that wait for approval: agents_refund",
            [("agents_greet", {"name": "Ada"}, "Hello, Ada!")],
        ),
    ],
    ids=["fastmcp", "langchain", "agents"],
)
def test_decorated_functions_are_imported_and_answer(tmp_path, name, tools, calls):
    site, added = imported(tmp_path, name)
    try:
        assert f"Its tools: {tools}." in added.stdout
        for tool, arguments, expected in calls:
            call = site.client().call(tool, arguments)
            if call.outcome == "OK":
                assert call.result == {"result": expected}
            else:
                assert f"{expected}." in call.error
    finally:
        site.stop()
