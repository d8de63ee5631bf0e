"""A paused script is checked again before it goes on."""

import pytest

from tests.actions import approve
from tests.harness import eventually

RULE = """
[[rules]]
name = "added"
tools = ["run_script"]
effect = "{effect}"

[[rules]]
name = "the-rest"
"""


@pytest.mark.parametrize("effect", ["deny", "require_approval"])
def test_a_rule_added_during_a_pause_ends_the_script_which_says_what_ran(rt, run, paid, effect):
    before = rt.config.read_text()
    call = run("for amount in 10, 70, 20: tools.refund(amount)")
    rt.configure(before.replace('[[rules]]\nname = "the-rest"', RULE.format(effect=effect)))
    try:
        eventually(lambda: run("1").outcome != "OK")
        approve(rt, *call.waiting_for)
        call = rt.client(token=rt.token).wait_call(call.call_id, timeout=60)
    finally:
        rt.configure(before)
        eventually(lambda: run("1").outcome == "OK")
    assert (call.outcome, paid()) == ("TOOL_ERROR", [10, 70])
    assert "refund: 2 OK" in call.error
    assert (verified := rt.cli("audit", "verify")).returncode == 0, verified
