"""The examples in docs/guides/agents.md work as they are written."""

import re
import subprocess
import sys
from pathlib import Path

from tests.orchestrator.scripted import call
from toolcell_orchestrator.core.settings import named_settings

MANUAL = (Path(__file__).parents[3] / "docs/guides/agents.md").read_text()


def example(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.S)[1]


def test_the_python_example_runs(server, shop):
    server.play(
        [[call("final_answer", amount=391)], [call("calculate", expression="2*391")], "782"]
    )
    env = shop.env | {"TOOLCELL_MODEL": "openai:m", "TOOLCELL_BASE_URL": server.url}
    printed = subprocess.check_output([sys.executable, "-c", example("python")], env=env, text=True)
    assert printed == '391\ncalling calculate {"expression": "2*391"}\n782'


def test_the_configuration_example_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLCELL_CONFIG", str(tmp_path / "toolcell.toml"))
    (tmp_path / "toolcell.toml").write_text(example("toml"))
    [analyst] = named_settings("support").delegates
    assert analyst.workspace == "run_python"
