"""run_script is never a way round what an operator has said of run_python."""

import tomllib

import pytest

from tests.harness import eventually, serving
from toolcell_runtime.app.config import Config
from toolcell_runtime.catalog.grants import script_loophole

RULE = '[[rules]]\nname = "careful"\ntools = {}\neffect = "{}"\n'
DENIED = RULE.format(["run_python"], "deny")


@pytest.mark.parametrize(
    ("text", "disabled", "cause"),
    [
        (DENIED, [], "the rule careful"),
        (RULE.format(["run_p*"], "require_approval"), [], "the rule careful"),
        ("grants.run_python.requires_approval = true", [], "requires_approval"),
        ("", ["run_python"], "toolcell disable"),
        ("", ["run_shell"], None),
        (RULE.format(["run_python"], "allow"), [], None),
        (RULE.format(["run_*"], "deny"), [], None),
        (DENIED + "[grants.run_script]", [], None),
    ],
)
def test_only_a_restriction_that_misses_it_withholds_run_script(text, disabled, cause):
    why = script_loophole(Config.model_validate(tomllib.loads(text)), disabled)
    assert cause in why if cause else why == ""


def test_it_is_served_once_the_operator_adds_the_line(tmp_path):
    with serving(tmp_path, "sandbox.warm = 0\n" + DENIED) as site:

        def outcome():
            return site.client().call("run_script", {"code": "pass"}).outcome

        assert outcome() == "UNKNOWN_TOOL"
        assert "[grants.run_script]" in site.status().notices["run_script"]
        site.configure("sandbox.warm = 0\n" + DENIED + "[grants.run_script]")
        eventually(lambda: outcome() == "OK")
