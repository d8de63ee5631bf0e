"""Runs docs/guides/framework-sandboxes.md, and the frameworks' own suites, on real workspaces.

The files in sandboxes/ run in each framework's own environment, beside toolcell-client.
"""

import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.client.application import Application, asked, variables_for
from tests.harness import serving
from tests.installs import CACHE, python_environment
from tests.orchestrator.scripted import ScriptedModel

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs/guides/framework-sandboxes.md").read_text()
SUM = "echo $(($(paste -sd+ numbers.txt)))"
FORBID = """
[[rules]]
name = "forbidden"
tools = ["run_shell"]
when = 'args.command.contains("FORBIDDEN")'
effect = "deny"
"""
# For each framework: its section of the page, what to install, and the model's part in the example.
FRAMEWORKS = {
    "inspect": {
        "section": "Inspect",
        "install": ["inspect-ai==0.3.299", "openai"],
        "turns": [[asked("bash", command=SUM)]],
    },
    "deepagents": {
        "section": "deepagents",
        "install": ["deepagents==0.6.12", "langchain-tests==1.1.9", "langchain-openai"],
        "turns": [[asked("execute", command=SUM)]],
    },
    "pydantic_ai": {
        "section": "Pydantic AI",
        "install": ["pydantic-ai-slim[openai]==2.81.0"],
        "turns": [
            [asked("shell", command="printf '40\\n2\\n' >numbers.txt")],
            "Done.",
            [asked("shell", command=SUM)],
        ],
    },
    "openai_agents": {
        "section": "OpenAI Agents SDK",
        "install": ["openai-agents==0.30.0"],
        "turns": [[asked("exec_command", cmd=SUM)]],
    },
}
NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
# For each published suite: how many of its tests pass, and which fail.
SCORES = {"inspect": (47, NEED_ROOT), "deepagents": (86, set()), "pydantic_ai": (48, set())}


@pytest.fixture(scope="module")
def default_site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("default")) as site:
        yield site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("site"), FORBID) as site:
        yield site


@pytest.fixture(scope="module")
def python_of(client_wheel):
    pythons = {}

    def python_of(name):
        if name not in pythons:
            requirements = client_wheel, "pytest", "pytest-asyncio", *FRAMEWORKS[name]["install"]
            pythons[name] = python_environment(CACHE / "sandboxes" / name, *requirements)
        return pythons[name]

    return python_of


def run_tests(python, file, site, folder):
    """Returns how many tests passed, and the names of those that failed or were skipped."""
    shutil.copy(HERE / "sandboxes" / file, folder)
    # Pydantic AI's suite is marked for anyio's plugin, which pytest-asyncio would get ahead of.
    plugin = "-pno:asyncio" if file == "pydantic_ai_suite.py" else "--asyncio-mode=auto"
    command = [python, "-m", "pytest", file, plugin, "--tb=short", "--junitxml=report.xml"]
    subprocess.run(command, cwd=folder, env=os.environ | {"TOOLCELL_ADDRESS": site.address})
    cases = list(ElementTree.parse(folder / "report.xml").iter("testcase"))
    bad = [case for case in cases if {"failure", "error", "skipped"} & {part.tag for part in case}]
    return len(cases) - len(bad), {case.get("name") for case in bad}


def assert_no_workspace_is_left(site):
    with site.client() as client:
        assert not client.list_workspaces()


@pytest.mark.parametrize("name", SCORES)
def test_the_published_suite(name, python_of, default_site, tmp_path):
    assert run_tests(python_of(name), f"{name}_suite.py", default_site, tmp_path) == SCORES[name]
    assert_no_workspace_is_left(default_site)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_what_no_suite_covers(name, python_of, site, tmp_path):
    passed, failed = run_tests(python_of(name), f"{name}_checks.py", site, tmp_path)
    assert passed and not failed


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_example_runs_an_agent_in_a_workspace(name, python_of, default_site, tmp_path):
    framework = FRAMEWORKS[name]
    script = [*framework["turns"], lambda request: request.results[-1]]
    # The scripted model's checks would refuse the SDK's own tools, one of which has no `strict`.
    with ScriptedModel(script, checked=name != "openai_agents") as model:
        variables = variables_for(default_site, model) | {"HOME": str(tmp_path)}
        app = Application(PAGE, framework["section"], python_of(name), tmp_path, variables)
        assert "42" in app.run(app.examples[0]).splitlines()
    assert_no_workspace_is_left(default_site)
